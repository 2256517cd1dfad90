"""`--fp8-param-gather` and `--fp4-param-gather` through real training loops, on a stand-in for Transformer Engine."""

import pytest

from tests.host.launching import MEGATRON_LM, MOE, OURS, OVERLAP, RELEASES, ROPE, TINY, release_of, resuming, start
from tests.support import cuda_graphs

STAND_IN = "import tests.support.fp8; tests.support.fp8.install()\n"
MODEL = f"{TINY} {ROPE} --swiglu --ffn-hidden-size 256 --bf16 --use-distributed-optimizer"
COMPUTE = {
    "delayed": "--fp8-format hybrid",
    "current": "--fp8-format e4m3 --fp8-recipe tensorwise",
    "blockwise": "--fp8-format e4m3 --fp8-recipe blockwise",
    "mxfp8": "--fp8-format e4m3 --fp8-recipe mxfp8",
    "nvfp4": "--fp4-format e2m1",
}
GATHER = dict.fromkeys(COMPUTE, "--fp8-param-gather") | {
    "mxfp8": "--fp8-param-gather --reuse-grad-buf-for-mxfp8-param-ag",
    "nvfp4": "--fp4-param-gather",
}
RECIPES = {name: f"{COMPUTE[name]} {GATHER[name]}" for name in COMPUTE}
MUON = "--optimizer muon --muon-match-adamw-rms --muon-tp-mode duplicated"
CLIP_AND_OFFLOAD = "--qk-clip --qk-clip-threshold 0.05 --muon-offload --muon-offload-fraction 0.7 --muon-scratch-mb 0.1"
HOSTS = [path for path in (MEGATRON_LM, *RELEASES) if path]


def cases(*rows, quick):
    """Each row, which starts with a recipe, on each host that has the recipe. CI's wheels take only `quick` rows."""
    found = [
        pytest.param(host, *row, id="-".join([f"0.{release_of(host)}", row[0], str(index)]))
        for host in HOSTS
        for index, row in enumerate(rows)
        if row[0] in ("delayed", "current") or release_of(host) >= 17
        if MEGATRON_LM or (release_of(host), index) in quick
    ]
    return found or [pytest.param(None, *rows[0], marks=pytest.mark.skip(reason="no such Megatron is named"))]


def attempt(host, flags, ranks=2, after=""):
    return start(host, ranks, f"{MODEL} {flags}", STAND_IN + OURS + after)


def train(host, flags, ranks=2, after=""):
    log = attempt(host, flags, ranks, after)
    assert log.status == 0 and log.losses, log.text[-4000:]
    return log


def ending(log):
    """Some releases log a run's second loss as a mean with its first."""
    return [log.losses[-1], log.values("lm loss value")[-1]]


WITH_AND_WITHOUT_OVERLAP = [(recipe, overlap) for recipe in RECIPES for overlap in (OVERLAP, "")]


@pytest.mark.parametrize(("host", "recipe", "overlap"), cases(*WITH_AND_WITHOUT_OVERLAP, quick={(21, 6), (17, 0)}))
def test_the_hosts_adam_trains_and_resumes_and_with_every_matrix_excluded_we_give_its_run(
    host, recipe, overlap, tmp_path
):
    flags = f"{RECIPES[recipe]} {overlap} --clip-grad 0 --eval-iters 0"
    whole, ours = train(host, flags), train(host, f"{flags} --optimizer muon --muon-exclude *")
    assert whole.losses[-1] < whole.losses[0] - 0.05
    assert "8 weights are quantised" in ours.text and ours.losses == whole.losses
    if release_of(host) == 17 and (recipe == "nvfp4" or (recipe == "mxfp8" and overlap)):
        pytest.xfail("0.17's own Adam cannot save NVFP4 weights, and drifts when it resumes MXFP8 with overlap")
    # Before 0.19, the gather that a save forces leaves Adam's quantised weights incomplete.
    adam = train(host, f"{flags} --save {tmp_path} --exit-interval 3")
    resumed = train(host, f"{flags} --load {tmp_path}")
    assert adam.losses == whole.losses[:3] and resumed.losses[-1] == pytest.approx(whole.losses[-1], abs=5e-3)


@pytest.mark.parametrize(
    ("host", "recipe", "flags"),
    cases(
        ("current", f"{OVERLAP} {CLIP_AND_OFFLOAD}"),
        ("blockwise", f"{OVERLAP} {MOE} --expert-model-parallel-size 2 --muon-variant normuon"),
        ("blockwise", "--muon-state-dtype bf16 --muon-master-remainders --first-last-layers-bf16 --num-layers 3"),
        ("mxfp8", f"{OVERLAP} {CLIP_AND_OFFLOAD}"),
        ("mxfp8", f"{OVERLAP} --grad-reduce-in-bf16 --muon-check-interval 0"),
        ("mxfp8", "--muon-check-interval 1"),
        ("nvfp4", f"{OVERLAP} {CLIP_AND_OFFLOAD} --muon-check-interval 1"),
        quick={(17, 3), (21, 1)},
    ),
)
def test_gathering_quantized_weights_gives_the_run_that_quantizes_bf16_weights_in_each_layer(host, recipe, flags):
    expected = train(host, f"{MUON} {COMPUTE[recipe]} {flags.replace('--muon-master-remainders', '')}")
    log = train(host, f"{MUON} {RECIPES[recipe]} {flags}")
    assert "weights are quantised" in log.text and "weights are quantised" not in expected.text
    # The buckets differ, and with them the order in which the gradient's norm is summed.
    for label in ("lm loss", "lm loss value"):
        assert log.values(label) == pytest.approx(expected.values(label), abs=1e-3)
    assert log.values("grad norm") == pytest.approx(expected.values("grad norm"), rel=5e-3)


@pytest.mark.parametrize(
    ("host", "recipe", "flags"),
    cases(
        ("delayed", f"{OVERLAP} --ckpt-format torch_dist"),
        ("current", "--ckpt-format torch --muon-offload"),
        ("blockwise", f"{OVERLAP} --ckpt-format torch"),
        ("mxfp8", f"{OVERLAP} --ckpt-format torch_dist --muon-offload"),
        ("nvfp4", "--ckpt-format torch_dist"),
        ("blockwise", "--ckpt-format torch --muon-no-match-adamw-rms --muon-variant hyperball --muon-lr 0.01"),
        quick={(21, 0)},
    ),
)
def test_a_resume_is_exact(host, recipe, flags, tmp_path):
    whole = train(host, f"{MUON} {RECIPES[recipe]} {flags} --save {tmp_path}")
    resumed = train(host, f"{MUON} {RECIPES[recipe]} {flags} {resuming(tmp_path)}")
    assert ending(resumed) == ending(whole) and resumed.losses[0] == whole.losses[3]
    assert "the self-check of step 4 passed" in resumed.text


@pytest.mark.parametrize(("host", "recipe"), cases(("current",), ("mxfp8",), quick={(21, 1)}))
def test_a_checkpoint_moves_to_bf16_weights_and_back_and_to_another_layout(host, recipe, tmp_path):
    saves = f"{MUON} {COMPUTE[recipe]} --load {tmp_path} --save {tmp_path} --exit-interval 2 --no-load-rng"
    whole = train(host, f"{MUON} {RECIPES[recipe]} {OVERLAP}")
    parts = [
        train(host, f"{saves} {GATHER[recipe]} {OVERLAP}"),
        train(host, saves, ranks=1),
        train(host, f"{saves} {GATHER[recipe]} --pipeline-model-parallel-size 2"),
    ]
    assert ["weights are quantised" in part.text for part in parts] == [True, False, True]
    for label, tolerance in (("grad norm", 1e-2), ("params norm", 2e-3)):
        assert [v for part in parts for v in part.values(label)] == pytest.approx(whole.values(label), abs=tolerance)


@pytest.mark.parametrize(("host", "recipe"), cases(("current",), quick=()))
def test_fine_tuning_starts_its_masters_from_the_loaded_weights(host, recipe, tmp_path):
    flags = f"{MUON} {RECIPES[recipe]} --lr 1e-2"
    saved = train(host, f"{flags} --save {tmp_path}")
    tuned = train(host, f"{flags} --load {tmp_path} --finetune --lr 0 --seed 5")
    assert abs(saved.values("params norm")[-1] - saved.values("params norm")[0]) > 0.5
    assert tuned.values("params norm")[0] == pytest.approx(saved.values("params norm")[-1], abs=0.05)


@pytest.mark.parametrize(
    ("host", "recipe", "flags"), cases(("mxfp8", "--muon-offload"), ("mxfp8", ""), ("blockwise", ""), quick=())
)
def test_a_graph_of_the_whole_iteration_gathers_and_quantizes_each_steps_weights(host, recipe, flags):
    flags = f"{MUON} {RECIPES[recipe]} {OVERLAP} {flags}"
    graphs = "import tests.support.cuda_graphs; tests.support.cuda_graphs.install()\n"
    replayed = train(host, f"{flags} {cuda_graphs.flags(cuda_graphs.FULL, release_of(host))}", after=graphs)
    assert "graph replayed" in replayed.text and ending(replayed) == ending(train(host, flags))


IN_THE_LIBRARY = "from tests.support.fp8 import tensors\nreal = tensors.quantize_master_weights\n"
FAULTS = {
    "skipped": "lambda *args, **kwargs: None",
    "shifted": "lambda w, masters, *args, **k: real(w, [m if m is None else m.roll(2) for m in masters], *args, **k)",
    "scales of each rank's own": "lambda w, m, s, _, **k: real(w, m, s, alone()[0], **k)",
}
ALONE = "import functools, torch; alone = functools.cache(lambda: torch.distributed.new_subgroups(1))\n"


@pytest.mark.parametrize(
    ("host", "recipe", "fault"),
    cases(
        ("delayed", "skipped"),
        ("blockwise", "skipped"),
        ("current", "scales of each rank's own"),
        ("nvfp4", "shifted"),
        quick={(17, 1)},
    ),
)
def test_a_wrong_cast_stops_the_run_in_its_first_step(host, recipe, fault):
    planted = f"tensors.quantize_master_weights = tensors.cast_master_weights_to_fp8 = {FAULTS[fault]}\n"
    log = attempt(host, f"{MUON} {RECIPES[recipe]} {OVERLAP}", after=IN_THE_LIBRARY + ALONE + planted)
    assert log.status != 0 and not log.losses and "the self-check of step 1 failed" in log.text, log.text[-3000:]


@pytest.mark.parametrize(("host", "recipe"), cases(("mxfp8",), quick=()))
def test_weights_that_are_not_staged_for_their_gather_stop_the_run_in_its_first_step(host, recipe):
    planted = "from mindspeed_muon.mcore.quantized import QuantizedWeights as Q; Q._stage = lambda *args: None\n"
    log = attempt(host, f"{MUON} {RECIPES[recipe]} {OVERLAP}", after=planted)
    assert not log.losses and "went wrong in quantising the master into the weight" in log.text, log.text[-3000:]


@pytest.mark.parametrize(("host", "recipe"), cases(("nvfp4",), quick=()))
def test_padding_under_which_the_hosts_adam_loses_updates_of_packed_weights_is_refused(host, recipe):
    flags = f"{RECIPES[recipe]} --lr 1e-2 --eval-iters 0 --num-layers 3"  # two layers happen to be padded alike
    padded = "--ddp-pad-buckets-for-high-nccl-busbw"
    assert train(host, f"{flags} {padded}").losses[-1] != pytest.approx(train(host, flags).losses[-1], abs=1e-3)
    refused = attempt(host, f"{MUON} {flags} {padded}")
    assert not refused.losses and "pads the packed weights and their gradients differently" in refused.text


PRECISION_AWARE = "--use-precision-aware-optimizer --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16"


@pytest.mark.parametrize(
    ("host", "recipe", "flags"),
    cases(
        ("delayed", "--ckpt-format torch_dist"),  # the default recipe, under which Adam keeps remainders
        ("delayed", "--ckpt-format torch --main-grads-dtype bf16"),
        ("delayed", "--ckpt-format torch_dist --main-params-dtype fp16 --lr 1e-2"),  # a step that fp16 can hold
        ("mxfp8", f"{RECIPES['mxfp8']} {OVERLAP} --ckpt-format torch_dist"),
        quick={(21, 0), (21, 3)},
    ),
)
def test_a_switch_from_a_precision_aware_adam_keeps_its_masters_and_moments(host, recipe, flags, tmp_path):
    # At this rate a step is less than half of a bf16 weight's last digit, so it lives in the master alone.
    flags = f"{PRECISION_AWARE} --eval-iters 0 --lr 2e-5 --lr-decay-style constant {flags}"
    flags = flags.replace("-dtype bf16", "-dtype fp16", 2) if release_of(host) < 13 else flags  # it has no bf16 ones
    whole = train(host, flags, after=PRINT_MASTERS)
    train(host, f"{flags} --save {tmp_path} --exit-interval 3")
    # With another spread, no weight starts near its saved value.
    switch = f"--load {tmp_path} --optimizer muon --muon-from-adam --muon-exclude * --init-method-std 0.1"
    ours = train(host, f"{flags} {switch}", after=PRINT_MASTERS)
    first, *_, last = whole.values("masters")
    assert ours.values("masters")[-1] == pytest.approx(last, abs=0.02 * abs(last - first))


# After each step: how far the masters of the norms' weights have moved from 1, in all.
PRINT_MASTERS = """
import torch
from megatron.training import training
def masters(optimizer):
    if hasattr(optimizer, "owned"):
        return [(shard.parameter.tensor, shard.state().read("fp32_param")) for shard in optimizer.owned.shards]
    link = getattr(optimizer, "chained_optimizers", [optimizer])[0]
    adam, places = link.optimizer, link.model_param_group_index_map
    return [(weight, adam._read_master(adam.param_groups[g]["params"][i])) for weight, (g, i) in places.items()]
def train_step(*args, real=training.train_step, **kwargs):
    result, norms = real(*args, **kwargs), {p for name, p in args[2][0].named_parameters() if "layernorm.w" in name}
    moved = sum(((master - 1).abs().sum() for weight, master in masters(args[3]) if weight in norms), torch.zeros(()))
    torch.distributed.all_reduce(moved)
    if torch.distributed.get_rank() == 0:
        print(f"masters: {moved.item()} ", flush=True)
    return result
training.train_step = train_step
"""
