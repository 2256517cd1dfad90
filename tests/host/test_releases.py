"""What must hold on every release, through its real training loop.

The yardstick is a run that pretrain_gpt.py of 0.12.1 logged and saved under the first release of this package.
EMERGING_OPTIMIZERS names, for the tests beside a host's own Muon, the folders that have its library: `16=path:17=...`.
"""

import math
import os
import re
import shutil

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.host.launching import (
    FAKE_NPU,
    MEGATRON_LM,
    MINDSPEED,
    ON_CPU,
    OURS,
    RELEASES,
    TINY,
    needs_megatron,
    release_of,
    start,
)
from tests.host.start import FORK
from tests.support.pool import ROOT
from tests.support.released import PRETRAINED, RELEASED, expected_log

HOSTS = [pytest.param((path, OURS), id=f"0.{release_of(path)}") for path in filter(None, [MEGATRON_LM, *RELEASES])]
if MEGATRON_LM and MINDSPEED:
    mended = FAKE_NPU + "tests.host.fake_npu.mend_mindspeed()\n" * (release_of(MEGATRON_LM) > 12)
    HOSTS.append(pytest.param((MEGATRON_LM, mended + OURS), id="MindSpeed"))
LIBRARIES = dict(item.split("=") for item in os.environ.get("EMERGING_OPTIMIZERS", "").split(":") if item)
OVERLAP = "--overlap-grad-reduce --overlap-param-gather --ddp-bucket-size 200"
FORMATS = {"tp": "torch_dist", "ep": "torch"}

# Rank 0 dies as it puts the tracker of the second save in place.
KILL = """
import os, signal, sys
def kill(event, arguments, seen=[]):
    if event == "os.rename" and "latest_" in str(arguments[1]):
        seen.append(str(arguments[1]))
        if seen.count(seen[-1]) == 2:
            os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(kill)
"""
NEWER = "import megatron.core.package_info as info; info.__version__ = '0.99.0'\n"


@pytest.fixture(params=HOSTS or [pytest.param(None, marks=pytest.mark.skip(reason="no Megatron is named"))])
def run(request, tmp_path):
    def run(flags, ranks=2, before="", after="", native=False):
        common = (
            f"{ON_CPU.partition('--tokenizer-type')[0]} --data-path {RELEASED}/tokens --data-cache-path {tmp_path}/c"
        )
        paths = [LIBRARIES[str(run.release)]] if native else []
        return start(megatron, ranks, f"{common} {flags}", "" if native else before + set_up + after, paths)

    megatron, set_up = request.param
    run.release, run.is_plain = release_of(megatron), set_up == OURS
    return run


def assert_ends_as(log, expected, tolerance):
    assert log.status == 0, log.text[-4000:]
    for label, values in expected.items():
        last = -1 if label == "lm loss" else -2  # some releases log a run's second loss as a mean with its first
        assert log.values(label)[last:] == pytest.approx(values[last:], abs=tolerance, rel=0)


def tolerance(name):
    return 2e-2 if "--bf16" in PRETRAINED[name] else 2e-3


@pytest.mark.parametrize("name", PRETRAINED)
def test_a_run_that_is_killed_in_a_save_resumes_and_ends_as_on_every_release(run, tmp_path, name):
    flags = f"{PRETRAINED[name]} {OVERLAP} --ckpt-format {FORMATS[name]} --save {tmp_path}/runs --save-interval 1"
    # A fresh bf16 model depends on the release, so that run starts from the yardstick's weights.
    begin = f"--load {RELEASED}/v1/pretrain_gpt/tp-torch_dist --no-load-rng" if name == "tp" else "--save-interval 2"
    killed = run(f"{flags} {begin}", before=FORK, after=KILL)
    assert killed.status != 0 and "iteration        4/" in killed.text, killed.text[-4000:]
    assert killed.text.count("taking the place of Megatron's built-in Muon") == (run.release >= 16)
    assert "gradients by reduce-scatter" in killed.text
    assert re.search(r"^  optimizer \.+ muon$", killed.text, re.MULTILINE)
    assert ("--muon-momentum is 0.95, not its default of 0.9" in killed.text) == (run.release >= 16)
    resumed = run(f"{flags} --load {tmp_path}/runs")
    assert_ends_as(resumed, {k: v for k, v in expected_log("v1", name).items() if "norm" in k}, tolerance(name))
    repeated = 1 if name == "tp" else 2
    assert len(resumed.losses) == repeated + 1
    for label in ("grad norm", "params norm"):
        assert resumed.values(label)[:repeated] == killed.values(label)[-repeated:]


def test_the_readmes_run_is_killed_and_resumes_exactly_without_its_flags(run, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONWARNINGS", "ignore")
    (readme,) = set(re.findall(r"^\+torchrun .*(--muon-.*)", (ROOT / "README.md").read_text(), re.MULTILINE))
    model = f"{SWITCHING} --tensor-model-parallel-size 2 --swiglu --save {tmp_path}/runs --save-interval 3"
    killed = run(f"{model} {readme} --decoupled-lr 1e-2", after=KILL)
    assert killed.status != 0 and len(killed.losses) == 6, killed.text[-4000:]
    resumed = run(f"{model} --load {tmp_path}/runs --optimizer muon --use-distributed-optimizer")
    assert resumed.status == 0 and "recipe standard, which here is" in resumed.text, resumed.text[-4000:]
    assert resumed.losses[-1] == killed.losses[-1]
    for label in ("grad norm", "params norm"):
        assert resumed.values(label) == killed.values(label)[3:]


# As a user does for a converter, which reads the checkpoint that the tracker names.
POINT_BACK = """
import pathlib, torch
from mindspeed_muon.mcore.optimizer import MuonOptimizer
def step(self, real=MuonOptimizer.step):
    if self.owned.steps == 2 and torch.distributed.get_rank() == 0:
        pathlib.Path("{}/latest_checkpointed_iteration.txt").write_text("1")
    return real(self)
MuonOptimizer.step = step
"""


def test_a_run_goes_on_when_its_tracker_is_pointed_at_an_older_checkpoint(run, tmp_path):
    flags = f"{PRETRAINED['ep']} --save {tmp_path}/runs --save-interval 1 --train-iters 3"
    log = run(flags, ranks=2, after=POINT_BACK.format(tmp_path / "runs"))
    assert log.status == 0, log.text[-4000:]
    assert (tmp_path / "runs/latest_checkpointed_iteration.txt").read_text() == "3"


UPLOAD_HOOK = """
from megatron.training import checkpointing, training
training.save_checkpoint = lambda *args, **kwargs: checkpointing.save_checkpoint(*args, **kwargs)
"""


def test_a_save_that_goes_through_a_users_function_is_whole(run, tmp_path):
    log = run(f"{PRETRAINED['ep']} --ckpt-format torch --save {tmp_path}/runs --save-interval 5", after=UPLOAD_HOOK)
    assert log.status == 0 and len(list(tmp_path.glob("runs/*/*/muon_rank_*"))) == 2, log.text[-2000:]


CANNOT_BE_SAVED = """
from megatron.core.models.gpt import GPTModel
def sharded_state_dict(self, *args, real=GPTModel.sharded_state_dict, **kwargs):
    return {name: entry for name, entry in real(self, *args, **kwargs).items() if "final_layernorm" not in name}
GPTModel.sharded_state_dict = sharded_state_dict
"""


def test_a_model_that_could_not_be_saved_stops_before_its_first_step(run, tmp_path):
    log = run(f"{PRETRAINED['tp']} --save {tmp_path}/runs --save-interval 5", after=CANNOT_BE_SAVED)
    assert log.status != 0 and not log.losses, log.text[-4000:]
    assert re.search("CheckpointError: .*final_layernorm.*use --ckpt-format torch", log.text), log.text[-4000:]


@pytest.mark.parametrize("typed", ["", "--muon-tp-mode blockwise"])
def test_the_tp_mode_is_the_typed_one_or_else_that_of_the_hosts_own_muon(run, typed):
    if run.release < 20:
        pytest.skip("earlier releases have the feature gate's default")
    log = run(f"{PRETRAINED['tp'].replace('--muon-tp-mode duplicated', typed)} --train-iters 1")
    assert f"{'blockwise' if typed else 'duplicated'} over TP=2" in log.text, log.text[-4000:]


OWN_CONFIG = """
from megatron.core.optimizer import OptimizerConfig
from megatron.training import training
def setup(*args, real=training.setup_model_and_optimizer, **kwargs):
    factory = training.get_megatron_optimizer
    own = OptimizerConfig(optimizer="muon", lr=0.01)
    training.get_megatron_optimizer = lambda _, *rest, **named: factory(own, *rest, **named)
    return real(*args, **kwargs)
training.setup_model_and_optimizer = setup
"""


def test_a_typed_flag_wins_over_the_untouched_default_of_a_scripts_own_config(run):
    if run.release < 20:
        pytest.skip("on earlier releases the config's default is the feature gate's")
    flags = f"{PRETRAINED['tp'].replace('--bf16', '')} --muon-tp-mode blockwise --train-iters 1"
    log = run(flags, after=OWN_CONFIG)
    assert "blockwise over TP=2" in log.text, log.text[-4000:]


MUP_SET_UP = """
from megatron.core.models.gpt import GPTModel
GPTModel._scale_logits = lambda self, logits: logits  # on the dev branch it fails under muP, with any optimizer
"""
ROUTERS_STEP = """
from mindspeed_muon.mcore.optimizer import MuonOptimizer
def step(self, real=MuonOptimizer.step):
    (router,) = (weight for name, weight in self.model_chunks[0].named_parameters() if "router" in name)
    before, result = router.detach().clone(), real(self)
    print(f"router moved: {(router.detach() - before).abs().median().item()} ", flush=True)
    return result
MuonOptimizer.step = step
"""


def test_under_mup_an_excluded_router_takes_the_rate_of_adams_hidden_weights(run):
    if run.release < 17:
        pytest.skip("Megatron has muP from 0.17")
    flags = f"{PRETRAINED['ep']} --expert-model-parallel-size 1 --use-mup --mup-base-hidden-size 2 --train-iters 1"
    log = run(
        f"{flags} --lr 4e-3 --weight-decay 0 --muon-exclude *.router.weight", ranks=1, after=MUP_SET_UP + ROUTERS_STEP
    )
    # AdamW's first step is its rate.
    assert log.values("router moved") == [pytest.approx(1e-3, rel=0.01)], log.text[-4000:]


PRINT_RATE = """
from mindspeed_muon.mcore.optimizer import MuonOptimizer
def step(self, real=MuonOptimizer.step):
    print(f"matrices' rate: {next(group['lr'] for group in self.param_groups if group['is_matrix'])} ", flush=True)
    return real(self)
MuonOptimizer.step = step
"""


EXPERTS = "--expert-model-parallel-size 2"
SWITCH = "--muon-from-adam"
REPLICATED = "--ckpt-format torch --decoupled-lr 1e-3 --decoupled-min-lr 0"


@pytest.mark.parametrize(
    ("layout", "chosen", "rate", "at_resume", "resumed_rate"),
    [
        ("", "--muon-recipe standard --muon-match-adamw-rms", 4e-3 / 4, "", 2e-3 / 4),
        ("", "--muon-match-adamw-rms", 4e-3, "", 2e-3),
        (EXPERTS, f"{SWITCH} --muon-extra-scale-factor 0.4", 4e-3 / 4, "", 2e-3 / 4),
        (REPLICATED, SWITCH, 4e-3 / 4, f"{SWITCH} --muon-lr 3e-4", 3e-4),
        ("", f"{SWITCH} --muon-variant hyperball --muon-lr 0.01", 0.01, f"{SWITCH} --muon-variant muon", 2e-3 / 4),
    ],
)
def test_the_matrices_rate_under_mup(run, tmp_path, layout, chosen, rate, at_resume, resumed_rate):
    if run.release < 17:
        pytest.skip("Megatron has muP from 0.17")
    if not (MEGATRON_LM or layout == EXPERTS):
        pytest.skip("the other cases run with the host tests")
    flags = f"{PRETRAINED['ep']} --expert-model-parallel-size 1 --use-mup --mup-base-hidden-size 2 {layout}"
    flags += f" --lr-decay-style constant --exit-interval 1 --save-interval 1 --save {tmp_path} --load {tmp_path}"
    flags = flags.replace("--use-distributed-optimizer", "") if layout == REPLICATED else flags
    ranks = 2 if layout == EXPERTS else 1
    if SWITCH in chosen:
        adam = run(f"{flags} --lr 4e-3 --optimizer adam", ranks, after=MUP_SET_UP)
        assert adam.status == 0, adam.text[-4000:]
    first = run(f"{flags} --lr 4e-3 {chosen}", ranks, after=MUP_SET_UP + PRINT_RATE)
    assert first.values("matrices' rate") == [pytest.approx(rate)] * ranks, first.text[-4000:]
    flags += f" --optimizer muon --lr 2e-3 --override-opt_param-scheduler {at_resume}"
    resumed = run(flags, ranks, after=MUP_SET_UP + PRINT_RATE)
    assert resumed.values("matrices' rate") == [pytest.approx(resumed_rate)] * ranks, resumed.text[-4000:]


@needs_megatron
@pytest.mark.parametrize("form", ["replicated, torch", "replicated, torch_dist", "distributed, torch_dist"])
def test_under_mup_a_run_from_adam_with_every_matrix_excluded_is_adams_own(run, tmp_path, form):
    if run.release < 17:
        pytest.skip("Megatron has muP from 0.17")
    flags = f"{SWITCHING} {FROM_ADAM[form]} --use-mup --mup-base-hidden-size 16"
    whole = run(flags, after=MUP_SET_UP)
    assert run(f"{flags} --save {tmp_path} --exit-interval 3", after=MUP_SET_UP).status == 0
    ours = run(f"{flags} --load {tmp_path} --optimizer muon --muon-from-adam --muon-exclude *", after=MUP_SET_UP)
    assert_ends_as(ours, {name: whole.values(name) for name in ("lm loss", "grad norm", "params norm")}, 1.1e-3)


@pytest.mark.parametrize("form", ["torch", "torch_dist"])
@pytest.mark.parametrize("name", PRETRAINED)
def test_a_released_checkpoint_from_0_12_goes_on_as_its_run_did(run, tmp_path, name, form):
    source = shutil.copytree(RELEASED / f"v1/pretrain_gpt/{name}-{form}", tmp_path / "runs")
    flags = re.sub(r"--muon-(variant|tp-mode) \w+", "", PRETRAINED[name])  # the checkpoint has them
    log = run(f"{flags} --ckpt-format {form} --load {source} --no-load-rng")
    assert_ends_as(log, expected_log("v1", name), tolerance(name))
    assert len(log.losses) == 3 and "fresh state" not in log.text


def test_qk_clip_runs_once_under_pipelining_and_its_checkpoint_loads_at_another_layout(run, tmp_path):
    flags = f"{PRETRAINED['tp'].replace('--bf16', '')} --num-layers 2 --qk-clip --qk-clip-threshold 0.5 --train-iters 3"
    flags += " --muon-tp-mode distributed --lr 1e-3"
    whole = run(
        f"{flags} --save {tmp_path}/runs --save-interval 1 --muon-log-interval 1 --tensorboard-dir {tmp_path}/b"
    )
    layout = f"--tensor-model-parallel-size 1 --pipeline-model-parallel-size 2 --load {tmp_path}/runs --ckpt-step 1"
    piped = run(f"{flags} {layout} --no-load-rng {OVERLAP}")
    assert_ends_as(piped, {label: whole.values(label) for label in ("grad norm", "params norm")}, 2e-3)
    events = EventAccumulator(str(tmp_path / "b")).Reload().Scalars("muon/max-attention-logit")
    assert [event.step for event in events] == [1, 2, 3]
    assert events[0].value > 2 and 0.35 < events[1].value < 1  # a second clip would take it far below 0.5


def test_a_newer_release_runs_only_if_it_behaves_as_the_last_that_we_know(run):
    if run.release < 21:
        pytest.skip("the newest release stands for a newer one")
    flags = f"{PRETRAINED['ep']} {OVERLAP}"
    log = run(flags, before=FORK + NEWER)
    assert_ends_as(log, expected_log("v1", "ep"), tolerance("ep"))
    assert log.text.count("this Megatron is newer than 0.21") == 1
    changed = "from megatron.core.distributed import DistributedDataParallel as DDP\n"
    log = run(flags, before=NEWER + changed + "DDP.start_param_sync = lambda *args, **kwargs: None\n")
    assert log.status != 0 and not log.losses and "taking the hooks off completes the weights" in log.text


@pytest.mark.parametrize("name", PRETRAINED)
def test_the_hosts_own_muon_gives_the_same_losses_and_its_checkpoints_load_or_are_refused(run, tmp_path, name):
    if not run.is_plain or str(run.release) not in LIBRARIES:
        pytest.skip("EMERGING_OPTIMIZERS has no library for this release")
    flags = PRETRAINED[name].replace("--bf16 --muon-variant normuon", "").replace("--use-distributed-optimizer", "")
    flags += f" --muon-momentum 0.8 --muon-{'use-' * (run.release < 18)}nesterov"
    flags += " --muon-split-qkv-per-head --muon-tp-mode auto" * (run.release >= 21 and name == "ep")
    theirs = run(f"{flags} --save {tmp_path}/runs --save-interval 2", native=True)
    assert theirs.status == 0 and "mindspeed_muon:" not in theirs.text, theirs.text[-4000:]
    expected = {"lm loss": theirs.losses, "params norm": theirs.values("params norm")}
    assert_ends_as(run(flags), expected, 1e-3)
    resumed = run(f"{flags} --use-distributed-optimizer --load {tmp_path}/runs --ckpt-step 2")
    assert_ends_as(resumed, {"params norm": expected["params norm"]}, 1e-3)
    assert "fresh state" not in resumed.text and "update rule" not in resumed.text


def test_the_masters_of_the_hosts_layer_wise_muon_load_once_it_saves_them_by_parameter(run, tmp_path):
    if not run.is_plain or str(run.release) not in LIBRARIES or run.release < 21:
        pytest.skip("needs a release whose layer-wise Muon uses the distributed Adam, and its library")
    flags = PRETRAINED["tp"].replace("--muon-variant normuon", "--muon-momentum 0.8 --tensor-model-parallel-size 1")
    theirs = run(f"{flags} --save {tmp_path}/runs --save-interval 2 --dist-ckpt-optim-fully-reshardable", native=True)
    resumed = run(f"{flags} --load {tmp_path}/runs --ckpt-step 2 --optimizer dist_muon --disable-gloo-process-groups")
    assert_ends_as(resumed, {"params norm": theirs.values("params norm")}, 3e-3)
    run(f"{flags} --save {tmp_path}/buckets --save-interval 9", native=True)
    assert "--dist-ckpt-optim-fully-reshardable, or" in run(f"{flags} --load {tmp_path}/buckets").text


def test_a_resume_may_take_the_models_flags_from_the_checkpoint(run, tmp_path):
    source = shutil.copytree(RELEASED / "v1/pretrain_gpt/tp-torch_dist", tmp_path / "runs")
    log = run(f"{PRETRAINED['tp']} --load {source} --no-load-rng --use-checkpoint-args")
    assert_ends_as(log, {k: v for k, v in expected_log("v1", "tp").items() if "norm" in k}, tolerance("tp"))


def test_megatrons_memory_flags_become_ours_and_resume_the_yardstick(run, tmp_path):
    theirs = """--use-precision-aware-optimizer --exp-avg-dtype fp16 --exp-avg-sq-dtype fp16 --main-params-dtype fp16
        --optimizer-cpu-offload --optimizer-offload-fraction 0.5 --overlap-cpu-optimizer-d2h-h2d"""
    begin = f"--load {RELEASED}/v1/pretrain_gpt/tp-torch_dist --no-load-rng --save {tmp_path}/runs --save-interval 2"
    log = run(f"{PRETRAINED['tp']} {OVERLAP} {theirs} {begin}", before=FORK)
    assert_ends_as(log, {k: v for k, v in expected_log("v1", "tp").items() if "norm" in k}, tolerance("tp"))
    (line,) = re.findall("mindspeed_muon: --optimizer-cpu-offload becomes (.*)", log.text)
    assert line.startswith("--muon-offload --muon-offload-fraction 0.5; --use-precision-aware-optimizer becomes")
    assert "--muon-master-remainders --muon-state-dtype bf16;" in line and "in CPU memory" in log.text


FROM_ADAM = {
    "distributed, torch_dist": "--use-distributed-optimizer --ckpt-format torch_dist",
    "distributed, torch": f"--use-distributed-optimizer {OVERLAP} --ckpt-format torch",
    "replicated, torch_dist": "--ckpt-format torch_dist",
    "replicated, torch": "--ckpt-format torch",
}
SWITCHING = TINY.replace(ON_CPU, "--tokenizer-type NullTokenizer --vocab-size 4095 --bf16 --lr-warmup-iters 2")


@pytest.mark.parametrize("form", FROM_ADAM)
def test_with_every_matrix_excluded_a_run_from_adam_is_adams_own(run, tmp_path, form):
    if not (MEGATRON_LM or form == "distributed, torch_dist"):
        pytest.skip("the other forms run with the host tests")
    flags = f"{SWITCHING} {FROM_ADAM[form]}"
    adam = run(f"{flags} --save {tmp_path}/adam")
    assert adam.status == 0, adam.text[-4000:]
    for tracker in (tmp_path / "adam").glob("latest_*"):  # under --ckpt-step, 0.12 reads the last save's moments
        tracker.write_text("3") if tracker.suffix == ".txt" else tracker.unlink()
    ours = run(f"{flags} --load {tmp_path}/adam --optimizer muon --muon-from-adam --muon-exclude *")
    assert_ends_as(ours, {name: adam.values(name) for name in ("lm loss", "grad norm", "params norm")}, 1.1e-3)
    assert ours.values("learning rate") == adam.values("learning rate")[3:]


FINAL_NORM_IN_FP32 = """
from megatron.core.transformer.module import Float16Module
def narrow(self, config, module, real=Float16Module.__init__):
    real(self, config, module)
    module.decoder.final_layernorm.float()
Float16Module.__init__ = narrow
"""


@pytest.mark.parametrize("form", ["distributed, torch_dist", "distributed, torch"])
@pytest.mark.parametrize("in_fp32", ["all", "the final norm"])
def test_weights_in_fp32_go_from_the_distributed_adam_and_back(run, tmp_path, form, in_fp32):
    if not (MEGATRON_LM or (form, in_fp32) == ("distributed, torch_dist", "all")):
        pytest.skip("the other cases run with the host tests")
    if in_fp32 != "all" and run.release < 19:
        pytest.skip("this release's distributed Adam cannot save a model of two dtypes")
    model, after = (SWITCHING.replace("--bf16", ""), "") if in_fp32 == "all" else (SWITCHING, FINAL_NORM_IN_FP32)
    flags = f"{model} {FROM_ADAM[form]}"
    whole = run(flags, after=after)
    flags += f" --save {tmp_path} --load {tmp_path}"
    assert run(f"{flags} --exit-interval 3", after=after).status == 0
    ours = run(f"{flags} --exit-interval 5 --optimizer muon --muon-from-adam --muon-exclude *", after=after)
    back = run(f"{flags} --muon-to-adam", after=after)
    assert (ours.status, back.status) == (0, 0), ours.text[-3000:] + back.text[-3000:]
    norms = ours.values("grad norm") + back.values("grad norm")
    assert norms == pytest.approx(whole.values("grad norm")[3:], rel=2e-3)
    assert back.losses == pytest.approx(whole.losses[5:], rel=1e-4)


def test_adam_fine_tunes_from_a_muon_checkpoint_and_a_switch_needs_a_resume(run, tmp_path):
    flags = re.sub(r"--optimizer muon.*", "--tensor-model-parallel-size 2 --bf16", PRETRAINED["tp"])
    flags += f" --load {tmp_path}/empty --pretrained-checkpoint {RELEASED}/v1/pretrain_gpt/tp-torch_dist"
    assert len(run(flags).losses) == 5
    refused = run(f"{flags} --muon-to-adam")
    assert not refused.losses and "empty has no checkpoint" in refused.text, refused.text[-2000:]


def test_a_switch_from_adam_with_a_mistyped_load_is_refused(run, tmp_path):
    log = run(f"{SWITCHING} --optimizer muon --muon-from-adam --load {tmp_path}/adma", ranks=1)
    assert log.status != 0 and not log.losses and f"--load {tmp_path}/adma has no checkpoint" in log.text


@needs_megatron
@pytest.mark.parametrize("form", ["distributed, torch_dist", "replicated, torch"])
def test_an_fp16_job_goes_on_in_bf16(run, tmp_path, form):
    flags = f"{SWITCHING.replace('--bf16', '')} {FROM_ADAM[form]} --save {tmp_path}/run --load {tmp_path}/run"
    whole = run(f"{flags} --fp16 --loss-scale 128 --save {tmp_path}/whole")
    assert run(f"{flags} --fp16 --loss-scale 128 --exit-interval 3").status == 0
    ours = run(f"{flags} --bf16 --optimizer muon --muon-from-adam --muon-exclude *")
    assert_ends_as(ours, {name: whole.values(name) for name in ("lm loss", "params norm")}, 2e-2)


@needs_megatron
@pytest.mark.parametrize("form", ["torch", "torch_dist"])
def test_to_muon_at_another_size_and_back_with_the_flags_left_in_the_script(run, tmp_path, form):
    flags = f"{SWITCHING} --use-distributed-optimizer --ckpt-format {form} --load {tmp_path}/run --save {tmp_path}/run"
    flags += " --train-iters 8 --exit-interval 2"
    muon = "--optimizer muon --muon-from-adam --muon-master-remainders"
    logs = [run(flags)]
    refused = run(f"{flags} --optimizer muon")
    assert refused.status != 0 and "add --muon-from-adam" in refused.text, refused.text[-2000:]
    logs += [run(f"{flags} {muon}", ranks=1), run(f"{flags} {muon}")]
    refused = run(flags)
    assert refused.status != 0 and "add --muon-to-adam" in refused.text, refused.text[-2000:]
    logs.append(run(f"{flags} --muon-to-adam"))
    assert all(log.status == 0 for log in logs), [log.text[-2000:] for log in logs if log.status]
    assert "Adam goes on from Muon's checkpoint" in logs[-1].text
    again = run(f"{flags} --muon-to-adam --train-iters 9 --override-opt_param-scheduler")
    assert again.status == 0 and again.losses and "Adam goes on" not in again.text, again.text[-2000:]
    cosine = [1.5e-3 * (1 + math.cos(math.pi * step / 6)) for step in range(7)]
    assert [rate for log in logs for rate in log.values("learning rate")] == pytest.approx([1.5e-3, *cosine], abs=1e-8)
