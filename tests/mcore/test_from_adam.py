"""From a checkpoint of Megatron's replicated Adam, and back. The host tests have the distributed one."""

from types import SimpleNamespace

import pytest
import torch

from mindspeed_muon.cli.train import arguments, checkpoints
from mindspeed_muon.mcore.checkpoint.cpu_adam import build_on_cpu
from mindspeed_muon.mcore.checkpoint.header import CheckpointError
from tests.support import formulas, runs
from tests.support.runs import FORMATS, LAYER_WISE, LLAMA, LR, WD, run, saving

MODEL = f"{LLAMA} --clip-grad 0"
FROM_ADAM = "--muon-from-adam"
WARM_UP = "--lr-warmup-iters 5"


@pytest.mark.parametrize(
    ("form", "flags"), [("torch", "--bf16"), ("torch_dist", ""), ("torch_dist", "--bf16 --grad-reduce-in-bf16")]
)
def test_adams_state_carries_over_and_its_first_moment_becomes_the_momentum(ranks, tmp_path, form, flags):
    def gradients(key, shape, steps):
        exact = [runs.gradient(key, shape, step) for step in range(steps)]
        return [each.bfloat16().float() for each in exact] if "reduce" in flags else exact

    run(ranks, 1, f"{MODEL} {flags} --optimizer adam {saving(tmp_path, form)}", gradients=runs.gradient)
    switched = f"{MODEL} {flags} {LAYER_WISE} --load {tmp_path} {FROM_ADAM}"
    loaded, stepped = (run(ranks, 2, switched, steps, runs.gradient) for steps in (0, 1))
    assert loaded.iteration == 3
    for key, master in loaded.tensors["fp32_param"].items():
        start, decay = runs.initial_weight(key, master.shape), WD * ("norm" not in key)
        formulas.assert_moved_to(master, formulas.adamw(start, gradients(key, master.shape, 3), LR, decay), start)
        if key in loaded.tensors["momentum_buffer"]:
            average = sum(0.1 * 0.9 ** (2 - step) * each for step, each in enumerate(gradients(key, master.shape, 3)))
            torch.testing.assert_close(loaded.tensors["momentum_buffer"][key], average)
        else:
            expected = formulas.adamw(start, gradients(key, master.shape, 4), LR, decay)
            formulas.assert_moved_to(stepped.tensors["fp32_param"][key], expected, start)


@pytest.mark.parametrize(
    "rule", ["--muon-variant normuon --muon-scalar-optimizer lion", "--muon-variant adamuon", runs.HYPERBALL]
)
def test_every_rule_goes_on_and_the_flag_leaves_our_own_resume_as_it_is(ranks, tmp_path, rule):
    run(ranks, 1, f"--bf16 --optimizer adam {saving(tmp_path, 'torch', 1)}", 1)
    flags = f"--bf16 {LAYER_WISE} {rule} --muon-offload --load {tmp_path} {FROM_ADAM}"
    whole = run(ranks, 2, f"{flags} {saving(tmp_path, 'torch', 2)}", 2)
    runs.assert_identical(run(ranks, 2, flags, 1), whole)


@pytest.mark.parametrize(
    ("typed", "extra"),
    [("", 0.2), ("--muon-extra-scale-factor 0.5", 0.5), ("--muon-no-match-adamw-rms", 1), ("--muon-lr 0.02", 2)],
)
def test_the_steps_are_of_adamws_size_unless_a_scale_is_typed_and_stay_so_after_a_resume(ranks, tmp_path, typed, extra):
    flags, key = f"{MODEL} --weight-decay 0 {saving(tmp_path, 'torch', 1)}", "decoder.layers.mlp.linear_fc2.weight"
    before = run(ranks, 1, f"{flags} --optimizer adam", 1, runs.gradient).weights[key]
    for resuming in (f"{FROM_ADAM} {typed}", FROM_ADAM, ""):
        after = run(ranks, 1, f"{flags} --load {tmp_path} {resuming}", 1, runs.gradient).weights[key]
        assert (after - before).square().mean().sqrt() == pytest.approx(extra * LR, rel=0.1)
        before = after


def _refusal(flags):
    with pytest.raises(CheckpointError) as error:
        checkpoints.load(runs.make_trainer(flags))
    return str(error.value)


def test_a_switch_with_nothing_to_load_is_refused(ranks, tmp_path):
    (message,) = ranks(1, _refusal, f"{FROM_ADAM} --load {tmp_path} --save {tmp_path}")
    assert f"--muon-from-adam: --load {tmp_path} has no checkpoint" in message


def test_adams_moments_are_not_dealt_out_to_groups_of_other_sizes():
    a, b, c = (torch.nn.Parameter(torch.ones(2)) for _ in range(3))
    saved = torch.optim.AdamW([{"params": [a, c]}, {"params": [b]}])
    (a + b + c).sum().backward()
    saved.step()
    link = SimpleNamespace(optimizer=torch.optim.AdamW([{"params": [a]}, {"params": [b, c]}]))
    with pytest.raises(CheckpointError, match="other parameters in its groups"):
        build_on_cpu(lambda: link, []).optimizer.load_state_dict(saved.state_dict())


def _rate_after_loading(flags):
    trainer = runs.make_trainer(flags)
    checkpoints.load(trainer)
    return trainer.iteration, trainer.optimizer.param_groups[0]["lr"]


@pytest.mark.parametrize("form", FORMATS)
def test_the_schedule_is_kept_both_ways(ranks, tmp_path, form):
    run(ranks, 1, f"{WARM_UP} --optimizer adam {saving(tmp_path, form, 1)}", 1)
    run(ranks, 1, f"{WARM_UP} --load {tmp_path} {FROM_ADAM} {saving(tmp_path, form, 1)}", 2)
    back = f"{WARM_UP} --load {tmp_path} --optimizer adam --muon-to-adam"
    assert ranks(1, _rate_after_loading, back) == [(3, pytest.approx(LR * 3 / 5))]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{FROM_ADAM} --load a --no-load-optim", "no effect with --no-load-optim"),
        (f"{FROM_ADAM} --load a --optimizer adam", "without --optimizer muon"),
        ("--muon-to-adam --load a", "without --optimizer adam"),
        (FROM_ADAM, "without --load"),
    ],
)
def test_a_switch_that_could_not_act_is_refused(flags, message):
    with pytest.raises(ValueError, match=message):
        arguments.parse(flags, 1)
