"""A resume keeps its update: what is not typed comes from the checkpoint."""

import contextlib
import io
from unittest import mock

import megatron.core.optimizer
import pytest
import torch
from megatron.core import dist_checkpointing
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig

from mindspeed_muon.cli.train import checkpoints
from mindspeed_muon.config import recipes
from mindspeed_muon.config.settings import SETTINGS, UPDATE_SETTINGS
from mindspeed_muon.mcore.checkpoint.header import CheckpointError
from tests.support import formulas, runs, whole
from tests.support.runs import FORMATS, LAYER_WISE, LLAMA, LR, WD, run, saving, sync, tp

MODEL = f"{LLAMA} --bf16 {LAYER_WISE}"
TUNED = "--muon-match-adamw-rms --muon-nesterov --muon-variant normuon --muon-tp-mode duplicated"
# Between them, these move every setting that shapes the update and that this model can take.
RECIPES = {
    "tuned": TUNED,
    "scales": """--muon-momentum 0.8 --muon-scale-mode shape_scaling --muon-extra-scale-factor 0.5 --muon-lr 0.02
        --muon-weight-decay 0.3 --muon-cautious-wd --muon-coefficient-type polar_express --muon-num-ns-steps 6""",
    "splits": """--muon-no-split-qkv --muon-split-glu --muon-exclude *.1.mlp.linear_fc2.weight
        --muon-include *.word_embeddings.weight --muon-blocks *.linear_proj.weight=16,16""",
    "rules": """--muon-variant adamuon --muon-beta2 0.9 --muon-split-per-head --muon-scalar-optimizer lion
        --lion-beta1 0.8 --lion-beta2 0.9""",
    "clip": "--qk-clip --qk-clip-threshold 0.01 --qk-clip-alpha 0.3 --qk-clip-interval 2 --adam-beta2 0.9",
    "the host's": "--decoupled-lr 0.03 --clip-grad 0.3",
}
PROJECTION = "decoder.layers.self_attention.linear_proj.weight"


def _printed_by_a_load(flags):
    trainer = runs.make_trainer(flags)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        checkpoints.load(trainer)
    return printed.getvalue()


def printed_by_a_load(ranks, flags):
    first, second = ranks(2, _printed_by_a_load, flags)
    assert not second
    return first


def uninterrupted(ranks, directory, flags, form):
    """Four steps, with the tracker left at the second."""
    result = run(ranks, 2, f"{flags} {saving(directory, form, 2)}", 4)
    (directory / "latest_checkpointed_iteration.txt").write_text("2")
    return result


def test_the_recipes_leave_out_only_what_the_model_has_no_use_for():
    typed = " ".join(RECIPES.values()).replace("-no-", "-").replace("-", "_")
    assert [name for name in UPDATE_SETTINGS if f"_{name} " not in typed] == [
        "mup_rate",
        "split_mla",
        "split_in_proj",
        "apply_wd_to_qk_layernorm",
    ]


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(
    ("layout", "recipe"),
    [*(("", name) for name in RECIPES), (sync("reduce"), "splits"), ("--tensor-model-parallel-size 2", "tuned")],
)
def test_a_resume_without_the_flags_is_bit_identical(ranks, tmp_path, form, layout, recipe):
    expected = uninterrupted(ranks, tmp_path, f"{MODEL} {layout} {RECIPES[recipe]}", form)
    resumed = run(ranks, 2, f"{MODEL} {layout} --load {tmp_path}", 2)
    assert resumed.losses == expected.losses[2:]
    runs.assert_identical(resumed, expected)


@pytest.fixture(scope="module")
def saved(ranks, tmp_path_factory):
    """A checkpoint after two steps on given gradients, and the run that wrote it."""
    known = {}

    def get(flags, form="torch_dist"):
        if (flags, form) not in known:
            directory = tmp_path_factory.mktemp("saved")
            written = run(ranks, 2, f"{MODEL} --clip-grad 0 {flags} {saving(directory, form, 2)}", 2, runs.gradient)
            known[flags, form] = f"{MODEL} --clip-grad 0 --load {directory}", written
        return known[flags, form]

    return get


def _settings(flags):
    trainer = runs.make_trainer(flags)
    checkpoints.load(trainer)
    return {name: getattr(trainer.optimizer.owned.config, name) for name in SETTINGS}


@pytest.mark.parametrize(
    ("recipe", "typed"),
    [
        ("tuned", "--muon-no-match-adamw-rms --muon-no-nesterov --muon-variant muon --muon-tp-mode blockwise"),
        (
            "scales",
            """--muon-momentum 0.95 --muon-scale-mode spectral --muon-extra-scale-factor 1 --muon-lr default
            --muon-weight-decay default --muon-no-cautious-wd --muon-coefficient-type quintic""",
        ),
        ("splits", "--muon-split-qkv --muon-no-split-glu --muon-no-exclude --muon-no-include --muon-no-blocks"),
        ("rules", "--muon-variant muon --muon-no-split-per-head --muon-scalar-optimizer adam"),
        ("clip", "--no-qk-clip"),
        *(("tuned", flag) for flag in ("--finetune", "--no-load-optim")),
    ],
)
def test_every_setting_can_be_typed_back_to_its_default_and_a_fresh_start_inherits_none(ranks, saved, recipe, typed):
    defaults = ranks(2, _settings, saved("")[0])
    assert ranks(2, _settings, f"{saved(RECIPES[recipe])[0]} {typed}") == defaults


def test_how_the_state_is_stored_is_not_inherited(ranks, saved):
    storage = f"--muon-state-dtype bf16 --muon-master-remainders --muon-offload {sync('reduce')}"
    assert ranks(2, _settings, saved(storage)[0]) == ranks(2, _settings, saved("")[0])


@pytest.mark.parametrize(
    ("written", "typed", "lines"),
    [
        (TUNED, TUNED, []),
        (TUNED, f"{TUNED} --muon-ns-algorithm gram", []),
        (
            TUNED,
            "--muon-no-nesterov --muon-tp-mode duplicated",
            [
                "from the checkpoint: --muon-variant normuon --muon-match-adamw-rms",
                "this resume changes the update rule: --muon-no-nesterov in place of --muon-nesterov",
            ],
        ),
        (
            "--muon-match-adamw-rms",
            "--muon-extra-scale-factor 0.3 --muon-no-match-adamw-rms",
            [
                "this resume changes the update rule: --muon-extra-scale-factor 0.3 in place of "
                "--muon-extra-scale-factor 1.0; --muon-no-match-adamw-rms in place of --muon-match-adamw-rms"
            ],
        ),
        (
            TUNED,
            "--muon-beta2 0.99",
            [
                "from the checkpoint: --muon-variant normuon --muon-nesterov --muon-match-adamw-rms "
                "--muon-tp-mode duplicated",
                "this resume changes the update rule: --muon-beta2 0.99 in place of --muon-beta2 0.95",
            ],
        ),
        (
            "--decoupled-lr 0.03",
            "--decoupled-lr default",
            ["this resume changes the update rule: --decoupled-lr default in place of --decoupled-lr 0.03"],
        ),
        (tp(2), tp(2, "distributed"), []),
        ("", "--tensor-model-parallel-size 2", ["from the checkpoint: --muon-tp-mode duplicated"]),
        (
            tp(2, "blockwise"),
            "",
            [
                "this resume changes the update rule: --muon-tp-mode blockwise at TP=1 and expert-TP=1 in place of "
                "blockwise at TP=2 and expert-TP=2"
            ],
        ),
    ],
)
def test_one_rank_prints_what_is_inherited_and_what_is_changed(ranks, saved, written, typed, lines):
    printed = printed_by_a_load(ranks, f"{saved(written)[0]} {typed}")
    assert printed.splitlines() == [f"mindspeed_muon: {line}" for line in lines]


def _refusal(flags):
    with pytest.raises((CheckpointError, ValueError)) as error:
        checkpoints.load(runs.make_trainer(flags))
    return str(error.value)


@pytest.mark.parametrize(
    ("written", "typed", "named"),
    [
        (TUNED, "--muon-extra-scale-factor 0.5", "--muon-no-match-adamw-rms"),
        ("", "--qk-clip-threshold 50", "--qk-clip-threshold has no effect without --qk-clip"),
        (RECIPES["clip"], "--optimizer adam --muon-to-adam", "the run had --adam-beta2 0.9, which Adam does not take"),
    ],
)
def test_what_cannot_stand_beside_the_saved_settings_is_refused(ranks, saved, written, typed, named):
    flags = f"{saved(written)[0].replace(LAYER_WISE, '')} {typed}"  # `train` keeps no state of the distributed Adam
    assert all(named in message for message in ranks(2, _refusal, flags))


def _first_step(flags):
    with pytest.raises(ValueError, match="--muon-beta2 has no effect without --muon-variant"):
        runs.make_trainer(flags).step()
    return True


def test_a_flag_that_waits_for_a_checkpoint_is_refused_if_there_is_none(ranks, tmp_path):
    assert all(ranks(2, _first_step, f"--muon-beta2 0.99 --load {tmp_path} --save {tmp_path}"))


@pytest.mark.parametrize("form", FORMATS)
def test_a_typed_change_of_variant_keeps_the_momentum_and_the_other_settings(ranks, saved, form):
    flags, written = saved(TUNED, form)
    start, gradients = written.tensors["fp32_param"][PROJECTION], []
    for step in range(3):
        gradients.append(runs.gradient(PROJECTION, start.shape, step))
    two, three = (formulas.muon(0 * start, gradients[:count], LR, nesterov=True, extra=0.2) for count in (2, 3))
    stepped = run(ranks, 2, f"{flags} --muon-variant muon", 1, runs.gradient).tensors["fp32_param"][PROJECTION]
    formulas.assert_moved_to(stepped, (1 - LR * WD) * start + three - two, start)


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(
    ("written", "typed", "kept", "fresh"),
    [
        ("", "--muon-variant normuon", {"momentum_buffer": "momentum_buffer"}, "neuron_moment"),
        ("--muon-exclude *.linear_proj.*", "--muon-no-exclude", {"momentum_buffer": "exp_avg"}, None),
        (
            "--muon-variant adamuon",
            "--muon-exclude *.linear_proj.*",
            {"exp_avg": "momentum_buffer", "exp_avg_sq": "second_moment"},
            None,
        ),
        ("", "--muon-exclude *.linear_proj.*", {}, "exp_avg"),  # AdamW's first moment is of no use without its second
    ],
)
def test_a_changed_rule_keeps_each_moment_that_still_applies(ranks, saved, form, written, typed, kept, fresh):
    flags, before = saved(written, form)
    after = run(ranks, 2, f"{flags} {typed}", 0).tensors
    for name, source in {"fp32_param": "fp32_param", **kept}.items():
        assert torch.equal(after[name][PROJECTION], before.tensors[source][PROJECTION])
    printed = printed_by_a_load(ranks, f"{flags} {typed}")
    assert f"{fresh} starts as fresh state" in printed if fresh else "fresh state" not in printed
    assert not fresh or not after[fresh][PROJECTION].any()


@pytest.mark.parametrize("form", FORMATS)
def test_a_layer_that_joins_adamw_late_keeps_its_own_count_of_steps(ranks, tmp_path, form):
    flags = f"{MODEL} --clip-grad 0 --load {tmp_path}"
    start = run(ranks, 2, f"{flags} --muon-exclude *.1.* {saving(tmp_path, form, 4)}", 4, runs.gradient)
    run(ranks, 2, f"{flags} --muon-exclude *.1.* *.0.* {saving(tmp_path, form, 1)}", 1, runs.gradient)
    resumed = run(ranks, 2, flags, 1, runs.gradient).tensors["fp32_param"][PROJECTION]
    gradients = torch.stack([runs.gradient(PROJECTION, resumed.shape, step) for step in range(6)])
    late, early = start.tensors["fp32_param"][PROJECTION][0], runs.initial_weight(PROJECTION, resumed.shape)[1]
    formulas.assert_moved_to(resumed[0], formulas.adamw(late, gradients[4:, 0], LR, WD), late)
    formulas.assert_moved_to(resumed[1], formulas.adamw(early, gradients[:, 1], LR, WD), early)


def _framework(directory, load, **settings):
    """As verl does: configs alone, and megatron.core's own save and load. Returns the weights two steps later."""
    _, config, (model,) = runs.make_models("--num-layers 1")
    chunk = DistributedDataParallel(config, DistributedDataParallelConfig(use_distributed_optimizer=True), model)
    usual = {"optimizer": "muon", "lr": LR, "use_distributed_optimizer": True}
    optimizer = megatron.core.optimizer.get_megatron_optimizer(OptimizerConfig(**usual | settings), [chunk])

    def train(steps):
        for step in steps:
            for name, parameter in model.named_parameters():
                parameter.main_grad.copy_(whole.seeded(name, parameter.shape, step))
            chunk.finish_grad_sync()
            optimizer.step()

    train([] if load else [0, 1])
    state = {"model": model.sharded_state_dict()}
    state["optimizer"] = optimizer.sharded_state_dict(state, is_loading=load)
    if load:
        state = dist_checkpointing.load(state, str(directory))
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
    else:
        dist_checkpointing.save(state, str(directory))
    train([2, 3])
    return {name: parameter.detach() for name, parameter in model.named_parameters()}


def test_a_framework_that_loads_by_itself_inherits_too(ranks, tmp_path):
    settings = {"muon_variant": "normuon", "muon_nesterov": True, "muon_exclude": ["*fc1*"], "adam_beta2": 0.9}
    expected = ranks(2, _framework, tmp_path, False, **settings)
    torch.testing.assert_close(ranks(2, _framework, tmp_path, True), expected, rtol=0, atol=0)


def _framework_refusal(directory, **settings):
    with pytest.raises(CheckpointError) as error:
        _framework(directory, True, **settings)
    return str(error.value)


@pytest.mark.parametrize(
    ("writer", "reader", "way_out"), [("muon", "adam", "--muon-to-adam"), ("adam", "muon", "--muon-from-adam")]
)
def test_in_a_framework_a_checkpoint_of_the_other_optimizer_names_the_way_out(ranks, tmp_path, writer, reader, way_out):
    ranks(2, _framework, tmp_path, False, optimizer=writer, use_distributed_optimizer=True)
    assert all(way_out in message for message in ranks(2, _framework_refusal, tmp_path, optimizer=reader))


def _settings_after_a_release_has_changed_the_recipe(flags):
    with mock.patch.dict(recipes.RECIPES, standard=recipes.RECIPES["deepseek-v4"]):
        return _settings(flags)


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("typed", ["--muon-recipe standard", ""])
def test_a_running_job_keeps_what_its_recipe_was(ranks, saved, form, typed):
    loading, _ = saved("--muon-recipe standard", form)
    kept, _ = ranks(2, _settings_after_a_release_has_changed_the_recipe, f"{loading} {typed}")
    assert kept == ranks(2, _settings, f"{loading} --muon-recipe standard")[0]
    assert (kept["recipe"], kept["coefficient_type"], kept["num_ns_steps"]) == ("standard", "simple", 5)


@pytest.mark.parametrize("written", ["--muon-exclude *proj*", "--muon-exclude *proj* --muon-recipe standard"])
def test_another_recipe_takes_effect_at_a_resume_and_leaves_the_settings_that_it_does_not_name(ranks, saved, written):
    flags = f"{saved(written)[0]} --muon-recipe deepseek-v4"
    now, _ = ranks(2, _settings, flags)
    names = ("variant", "match_adamw_rms", "extra_scale_factor", "num_ns_steps", "exclude")
    assert [now[name] for name in names] == ["muon", False, 0.18, 10, ("*proj*",)]
    assert "this resume changes the update rule" in printed_by_a_load(ranks, flags)


@pytest.mark.parametrize(
    ("written", "typed", "expected"),
    [
        (RECIPES["scales"], "--muon-recipe standard", {"lr": None, "weight_decay": None, "match_adamw_rms": True}),
        (
            "--muon-recipe standard",
            "--muon-recipe standard --muon-extra-scale-factor 0.3",
            {"extra_scale_factor": 0.3, "match_adamw_rms": False},
        ),
        (f"--muon-recipe standard {runs.HYPERBALL}", "--muon-variant muon", {"lr": None, "match_adamw_rms": True}),
    ],
)
def test_a_resume_under_a_recipe_has_the_steps_of_a_new_run_under_it(ranks, saved, written, typed, expected):
    assert expected.items() <= ranks(2, _settings, f"{saved(written)[0]} {typed}")[0].items()
