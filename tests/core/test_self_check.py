"""The self-check never stops a sound step, however ill-conditioned, and still sees a fault in an ordinary one."""

import contextlib
import random
from dataclasses import replace

import pytest
import torch

from mindspeed_muon import MuonConfig
from mindspeed_muon.config.settings import CHOICES
from mindspeed_muon.core.engine import Engine
from mindspeed_muon.core.memory import IN_BF16
from mindspeed_muon.core.orthogonalize.newton_schulz import NewtonSchulz
from mindspeed_muon.core.plan.specs import whole_matrix
from mindspeed_muon.core.rules import Rates, matrix_rule
from mindspeed_muon.core.self_check import StepCheck, Stepped
from mindspeed_muon.core.state import State, StateFormat
from tests.support.ascend import UnfusedProducts

SIDES = [1, 2, 3, 8, 16, 33, 64]


def _gradient(kind, rows, columns, choice):
    gaussian = torch.randn(rows, columns)
    u, _, vh = torch.linalg.svd(gaussian, full_matrices=False)
    places = torch.arange(len(vh))
    return {
        "ordinary": lambda: gaussian,
        "low rank": lambda: u * (torch.rand(len(vh)) * (places < choice.randint(1, 3))) @ vh,
        "decaying": lambda: u * (1.0 + places) ** -choice.uniform(0.5, 4) @ vh,
        "dead neurons": lambda: gaussian * 10 ** (-9 * torch.rand(rows, 1)),
        "sparse": lambda: gaussian * (torch.rand(rows, columns) < 0.02),
        "constant": lambda: torch.ones(rows, columns),
        "zero": lambda: 0 * gaussian,
    }[kind]()


def findings_of_a_random_run(seed, kinds, spoil=None, sides=SIDES, variants=CHOICES["variant"]):
    choice = random.Random(seed)
    torch.manual_seed(seed)
    settings = {"variant": choice.choice(variants), "cautious_wd": choice.random() < 0.3}
    settings["cautious_wd"] &= settings["variant"] != "hyperball"
    if settings["variant"] != "adamuon":
        settings |= {"coefficient_type": choice.choice(CHOICES["coefficient_type"]), "nesterov": choice.random() < 0.5}
        settings |= {"num_ns_steps": choice.randint(1, 12)} if choice.random() < 0.3 else {}
    device = choice.choice(["cpu", "cuda", "npu"])
    rule = matrix_rule(MuonConfig(**settings), device)
    if choice.random() < 0.15:  # as the stand-alone classes may ask for
        iteration = NewtonSchulz.for_device(device, rule.batcher.iteration.coefficients, dtype=torch.bfloat16)
        rule = replace(rule, batcher=replace(rule.batcher, iteration=iteration))
    spec = whole_matrix("weight", choice.choice(sides), choice.choice(sides))
    format = StateFormat(choice.random() < 0.5, IN_BF16[choice.choice(["fp32", "fp32", "bf16"])])
    state = State((0.02 * torch.randn(spec.shape)).bfloat16(), {}, format=format)
    state.new_master()
    state.prepare(rule.moment_shapes(spec, spec.shape))
    size, kind = 10 ** choice.uniform(-9, 3), choice.choice(kinds)
    floor = 0 if spoil else choice.choice([0, 1e-7])
    rates = Rates(10 ** choice.uniform(-5 if spoil else -9, -1), choice.choice([0, 0.1]), floor=floor)
    check, engine = StepCheck(1), Engine(rule, [spec])
    for state.steps in range(2):
        gradient = size * _gradient(kind, *spec.shape, choice)
        check._seen.clear()
        check.watch([Stepped("weight", spec, rule, rates, state, gradient, bool(format.in_bf16))], engine)
        spoilt = spoil and (lambda result, *_: result.copy_(spoil(result)))
        with UnfusedProducts() if device == "npu" else contextlib.nullcontext():
            engine.step([state], [gradient], rates, spoilt)
        check.compare()
    return check.findings


KINDS = ["ordinary", "low rank", "decaying", "dead neurons", "sparse", "constant", "zero"]


@pytest.mark.parametrize("kind", KINDS)
def test_no_sound_step_is_stopped(kind):
    found = {seed: findings_of_a_random_run(seed, [kind]) for seed in range(80)}
    assert {seed: each.faults for seed, each in found.items() if each.faults} == {}
    assert sum(each.matrices for each in found.values()) > 150


@pytest.mark.parametrize("spoil", [torch.neg, torch.zeros_like, lambda update: update.roll(1, 2)])
def test_under_the_same_settings_a_wrong_update_is_found(spoil):
    found = [findings_of_a_random_run(seed, ["ordinary"], spoil, SIDES[3:]) for seed in range(40)]
    assert [seed for seed, each in enumerate(found) if not each.faults] == []


def test_a_long_table_in_bf16_stays_finite_under_ascends_rounding():
    """This seed gives that case when it draws from these variants."""
    findings = findings_of_a_random_run(3202, ["sparse"], variants=["muon", "normuon", "adamuon"])
    assert (findings.faults, findings.matrices) == ([], 2)
