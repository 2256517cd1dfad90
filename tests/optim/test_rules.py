"""Each optimizer against a formula in fp64, or against torch's own."""

import math

import pytest
import torch
from torch.optim import lr_scheduler

from mindspeed_muon.optim import (
    AdaMuon,
    CosineAnnealingWarmup,
    Muon,
    MuonAdamW,
    adamw_step_fused,
    muon_step_fused,
    parameter_groups,
)
from tests.optim.problems import history, parameters, start, train
from tests.support import formulas

SHAPES = [(16, 40), (40, 16), (16, 40), (12, 12), (3, 8, 20)]


def assert_follow(weights, formula, tolerance=1e-3):
    for index, weight in enumerate(weights):
        initial = start(weight.shape, index, weight.dtype)
        gradients = [gradient.to(weight.dtype) for gradient in history(weight.shape, index)]
        formulas.assert_moved_to(weight, formula(initial, gradients), initial, tolerance, weight.shape)


def muon_formula(lr=0.02, **settings):
    settings = {"nesterov": True, "mode": "shape_scaling", "table": "simple", **settings}
    return lambda weight, gradients: formulas.muon(weight, gradients, lr, **settings)


@pytest.mark.parametrize(
    ("arguments", "formula"),
    [
        ({}, {}),
        ({"lr": torch.tensor([0.1]), "weight_decay": 0.5}, {"lr": 0.1, "wd": 0.5}),
        ({"momentum": 0.5, "nesterov": False, "backend_steps": 3}, {"momentum": 0.5, "nesterov": False, "steps": 3}),
        ({"scale_mode": "spectral", "coefficients": "cans"}, {"mode": "spectral", "table": "cans"}),
        ({"coefficients": [[1.5, -0.5, 0]] * 5}, {"table": [(1.5, -0.5, 0)] * 5}),
        ({"coefficients": [[1.5, -0.5, 0]] * 7}, {"table": [(1.5, -0.5, 0)] * 7, "steps": 7}),
        ({"coefficients": "deepseekv4"}, {"table": "deepseekv4", "steps": 10}),
        ({"coefficients": "polar_express"}, {"table": "polar_express", "steps": 8}),
        ({"coefficients": "deepseekv4", "backend_steps": 5}, {}),
    ],
)
def test_muon(arguments, formula):
    params = parameters(SHAPES)
    assert_follow(train(Muon(params, **arguments), params), muon_formula(**formula))


def test_a_table_that_a_group_names_alone_runs_to_its_end():
    params = parameters(SHAPES)
    optimizer = Muon([{"params": params, "coefficients": "deepseekv4"}])
    assert_follow(train(optimizer, params), muon_formula(table="deepseekv4", steps=10))


def test_muon_is_exact_in_fp64():
    params = parameters(SHAPES, torch.float64)
    assert_follow(train(Muon(params), params), muon_formula(), 1e-10)


@pytest.mark.parametrize(
    ("shape", "options", "as_matrix"),
    [
        ((20, 3, 2, 2), {}, lambda tensor: tensor.flatten(1)),
        ((20, 3, 2), {"flatten": True}, lambda tensor: tensor.flatten(1)),
        ((8, 32), {"input_first": True}, lambda tensor: tensor.mT),
    ],
)
def test_muon_reads_convolutions_and_transposed_weights(shape, options, as_matrix):
    (parameter,) = parameters([shape])
    if parameter.ndim == 4:
        parameter.data = parameter.data.to(memory_format=torch.channels_last)
    (weight,) = train(Muon([{"params": [parameter], **options}]), [parameter])
    expected = muon_formula()(as_matrix(start(shape)), map(as_matrix, history(shape)))
    formulas.assert_moved_to(as_matrix(weight), expected, as_matrix(start(shape)))


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="torch.optim.Muon came with torch 2.9")
@pytest.mark.parametrize("ns_dtype", [torch.bfloat16, torch.float32])
def test_muon_agrees_with_torchs_to_within_its_bf16_rounding(ns_dtype):
    ours, theirs = parameters(SHAPES[:4]), parameters(SHAPES[:4])
    train(Muon(ours, lr=0.05, weight_decay=0.1, ns_dtype=ns_dtype), ours)
    train(torch.optim.Muon(theirs, lr=0.05, weight_decay=0.1), theirs)
    for index, (actual, expected) in enumerate(zip(ours, theirs, strict=True)):
        formulas.assert_moved_to(actual.detach(), expected.detach(), start(actual.shape, index), 0.05)


def test_a_compiled_muon_is_one_graph_that_a_changing_lr_does_not_recompile():
    torch._dynamo.reset()
    counters, results = torch._dynamo.utils.counters, []
    counters.clear()
    for compiled in (True, False):
        params = parameters([(8, 20), (8, 20), (2, 12, 4)])
        optimizer = Muon(params, backend_steps=2, weight_decay=0.1, compile=compiled)
        results.append(train(optimizer, params, scheduler=lr_scheduler.ExponentialLR(optimizer, 0.5)))
    assert counters["stats"]["unique_graphs"] == 1 and not counters["graph_break"]
    torch.testing.assert_close(*results)


def test_adamuon_on_a_group_of_mixed_shapes_and_dtypes():
    params = parameters([*SHAPES, (7,), (), (2, 3, 4, 5)])
    params[1].data = params[1].data.double()
    assert_follow(train(AdaMuon(params), params), lambda w, g: formulas.adamuon(w, g, 1e-3, 1e-2))


@pytest.mark.parametrize("options", [{}, {"beta2": None, "momentum": 0.9, "ns_steps": 2, "weight_decay": 0.5}])
def test_muon_adamw_follows_nanochats_rule_on_matrices(options):
    params = parameters(SHAPES)
    weights = train(MuonAdamW([{"kind": "muon", "params": params, **options}]), params)
    settings = {"wd": 0.5, "momentum": 0.9, "beta2": 0, "steps": 2} if options else {}
    assert_follow(weights, lambda weight, gradients: formulas.nanochat(weight, gradients, 0.02, **settings))


def test_muon_adamw_equals_torchs_adamw_on_the_rest():
    ours, theirs = parameters([(5,), (4, 6)]), parameters([(5,), (4, 6)])
    options = {"lr": 0.1, "betas": (0.7, 0.8), "eps": 1e-3, "weight_decay": 0.3}
    weights = train(MuonAdamW([{"kind": "adamw", "params": ours, **options}]), ours)
    torch.testing.assert_close(weights, train(torch.optim.AdamW(theirs, **options), theirs))


@pytest.mark.parametrize("unwrap", [False, True])
def test_adamw_step_fused(unwrap):
    step = adamw_step_fused.__wrapped__ if unwrap else adamw_step_fused
    weight, first, second = start((4, 6)), torch.zeros(4, 6), torch.zeros(4, 6)
    for number, gradient in enumerate(history((4, 6)), start=1):
        step(weight, gradient, first, second, *map(torch.tensor, (float(number), 0.01, 0.9, 0.99, 1e-8, 0.1)))
    assert_follow([weight], lambda w, g: formulas.adamw(w, g, 0.01, 0.1, (0.9, 0.99)))


@pytest.mark.parametrize(("shape", "red_dim", "moment"), [((2, 16, 4), -1, (2, 16, 1)), ((2, 4, 16), -2, (2, 1, 16))])
def test_muon_step_fused(shape, red_dim, moment):
    weight, momentum, second, gradients = start(shape), torch.zeros(shape), torch.zeros(moment), history(shape)
    rates = [torch.tensor(rate) for rate in (0.9, 0.01 * (2 if red_dim == -1 else 1), 0.3, 0.8)]
    for gradient in gradients:
        muon_step_fused.__wrapped__(gradient, weight, momentum, second, *rates, 4, red_dim)
    torch.testing.assert_close(gradients, history(shape), rtol=0, atol=0)
    assert_follow([weight], lambda w, g: formulas.nanochat(w, g, 0.01, 0.3, 0.9, 0.8, 4))
    with pytest.raises(ValueError, match="second_momentum_buffer"):
        muon_step_fused(gradient, weight, momentum, second.mT, *rates, 4, red_dim)


def test_the_schedule_equals_torchs_three_schedulers_in_sequence():
    def rates(make):
        optimizer = torch.optim.SGD(parameters([(1,)]), lr=0.1)
        scheduler, seen = make(optimizer), []
        for _ in range(20):
            seen += [group["lr"] for group in optimizer.param_groups]
            optimizer.step()
            scheduler.step()
        return seen

    def in_sequence(optimizer):
        phases = [
            lr_scheduler.LinearLR(optimizer, 0.1, 1, 4),
            lr_scheduler.CosineAnnealingLR(optimizer, 10, 0.02),
            lr_scheduler.ConstantLR(optimizer, 0.2, 1000),
        ]
        return lr_scheduler.SequentialLR(optimizer, phases, [4, 14])

    ours = rates(lambda optimizer: CosineAnnealingWarmup(optimizer, 0.01, 0.1, 0.02, 4, 10))
    assert ours == pytest.approx(rates(in_sequence))


def test_the_schedule_scales_every_group_alike_and_jumps_in_none():
    optimizer = MuonAdamW(parameter_groups(torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3)))))
    peaks = [group["lr"] for group in optimizer.param_groups]
    assert set(peaks) == {0.02, 3e-4}
    scheduler = CosineAnnealingWarmup(optimizer, 0, 3e-4, 1e-5, 10, 20)
    for step in range(40):
        cosine = (1 + math.cos(math.pi * min(step - 10, 20) / 20)) / 2
        share = step / 10 if step < 10 else cosine + (1 - cosine) / 30
        assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([share * peak for peak in peaks])
        optimizer.step(), scheduler.step()
