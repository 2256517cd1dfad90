"""Random layouts, rules and gradients. The self-check passes every step of each, and the result is one rank's."""

import contextlib
import io
import os
import random
from functools import partial

import pytest

from mindspeed_muon.config.settings import CHOICES
from tests.support import formulas, runs
from tests.support.runs import IN_16_BITS, LAYER_WISE, LLAMA, MODES, MOE, OVERLAP, ep, pp, run, sync, tp

STEPS = 3


def gradient(rank, key, shape, step):
    """Of that rank. Some are zero."""
    whole = runs.gradient(key, shape, step)
    if rank is None or whole.ndim < 2:
        return whole
    rank = min(rank, *whole.shape[-2:]) * (len(key) % 5 != step)
    return whole[..., :rank] @ whole[..., :rank, :]


def draw(seed):
    """The flags that decide the update, those that must not, and the gradients' rank."""
    choice = random.Random(seed)

    def maybe(flags):
        return choice.choice(["", flags])

    has_experts, variant = choice.random() < 0.5, choice.choice(CHOICES["variant"])
    update = [MOE if has_experts else LLAMA, "--bf16", f"--muon-variant {variant}", maybe("--lr-warmup-iters 2")]
    update += [maybe("--muon-split-glu"), maybe("--muon-split-per-head"), maybe("--muon-state-dtype bf16")]
    update += [f"--muon-lr {runs.LR}"] * (variant == "hyperball")
    if variant != "adamuon":
        update += [f"--muon-coefficient-type {choice.choice(CHOICES['coefficient_type'])}", maybe("--muon-nesterov")]
    tp_size, stages = choice.choice([(1, 1), (1, 1), (2, 1), (2, 1), (4, 1), (1, 2), (2, 2)])
    layout = [tp(tp_size, choice.choice(["duplicated", "distributed"])), pp(stages)]
    layout += [choice.choice(["", LAYER_WISE, OVERLAP, OVERLAP]), maybe("--muon-scratch-mb 0.02")]
    layout += [sync(choice.choice([*MODES, "reduce-scatter"]))] * bool(layout[2])
    layout += [maybe("--muon-master-remainders"), maybe("--muon-offload")]
    if has_experts:
        layout += [choice.choice([ep(1), ep(2, 1), ep(2, 2 // stages)]), "--sequence-parallel" * (tp_size > 1)]
    return " ".join(update), " ".join(layout), choice.choice([None, None, 1, 3])


def _checked_run(flags, rank):
    trainer = runs.make_trainer(f"{flags} {IN_16_BITS} --muon-check-interval 1")
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        for step in range(STEPS):
            runs.step_on(trainer, partial(gradient, rank, step=step))
    return printed.getvalue(), runs.snapshot(trainer)


@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_LAYOUTS", 2))))
def test_no_sound_run_is_stopped(device_ranks, ranks, seed):
    update, layout, rank = draw(f"{device_ranks.device_type} {seed}")
    printed, snapshots = zip(*device_ranks(4, _checked_run, f"{update} {layout}", rank), strict=True)
    assert f"the self-check of step {STEPS} passed" in printed[0]
    masters = runs.merge(snapshots)["fp32_param"]
    assert all(master.isfinite().all() for master in masters.values())
    if rank is None:  # otherwise rounding decides much of the update
        for key, master in run(ranks, 1, update, STEPS, runs.gradient).tensors["fp32_param"].items():
            formulas.assert_moved_to(masters[key], master, runs.initial_weight(key, master.shape), 0.1, key)
