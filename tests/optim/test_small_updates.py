"""With no option, 16-bit weights move as far as fp32 ones, although each update is below their last digit."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_tensor

from mindspeed_muon.optim import DistMuonAdamW, Muon
from tests.optim.problems import FORMULAS, MAKERS, history, mesh_of, needs_fully_shard, start, whole
from tests.support import formulas

SHAPES, STEPS, LR = [(16, 40), (40, 16)], 40, 2e-5
each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
DIST_MAKERS = {
    **MAKERS,
    "Muon shard=state": lambda params, **options: Muon(params, shard="state", **options),
    "DistMuonAdamW muon": lambda params, **options: DistMuonAdamW([{"kind": "muon", "params": params, **options}]),
    "DistMuonAdamW adamw": lambda params, **options: DistMuonAdamW([{"kind": "adamw", "params": params, **options}]),
}


def _gradient(shape, index, dtype):
    return history(shape, index, 1)[0].to(dtype)


def _model(dtype, is_sharded=False):
    model = nn.Sequential(*(nn.Linear(*shape[::-1], bias=False) for shape in SHAPES))
    for index, layer in enumerate(model):
        layer.weight.data = 0.02 * start(SHAPES[index], index, dtype)
    return fully_shard(model, mesh=mesh_of((2,))) if is_sharded else model


def _steps(optimizer, model, count):
    for index, parameter in enumerate(model.parameters()):
        gradient = _gradient(tuple(parameter.shape), index, parameter.dtype)
        if hasattr(parameter, "placements"):
            gradient = distribute_tensor(gradient, parameter.device_mesh, parameter.placements)
        parameter.grad = gradient
    for _ in range(count):
        optimizer.step()
    return list(map(whole, model.parameters()))


def _trained(name, dtype, is_sharded=False):
    model = _model(dtype, is_sharded)
    return _steps(DIST_MAKERS[name](list(model.parameters()), lr=LR, weight_decay=0), model, STEPS)


def assert_are_the_rounded_formula(weights, name):
    """A weight that lies within the arithmetic's error of a tie may round the other way."""
    formula = FORMULAS[name.removeprefix("Dist").removesuffix(" shard=state")]
    for index, (weight, first) in enumerate(zip(weights, _model(weights[0].dtype).parameters(), strict=True)):
        exact = formula(first.detach(), [_gradient(SHAPES[index], index, weight.dtype)] * STEPS, LR)
        assert (weight != exact.to(weight.dtype)).float().mean() < 0.01
        formulas.assert_moved_to(weight, exact.to(weight.dtype), first.detach(), 0.1)


@each_dtype
@pytest.mark.parametrize("name", MAKERS)
def test_in_one_process(name, dtype):
    assert_are_the_rounded_formula(_trained(name, dtype), name)


@each_dtype
@pytest.mark.parametrize("name", ["Muon", "Muon shard=state", "DistMuonAdamW muon", "DistMuonAdamW adamw"])
def test_on_replicas_that_share_the_work(ranks, name, dtype):
    for weights in ranks(2, _trained, name, dtype):
        assert_are_the_rounded_formula(weights, name)


@needs_fully_shard
@each_dtype
@pytest.mark.parametrize("name", MAKERS)
def test_under_fully_shard(ranks, name, dtype):
    for weights in ranks(2, _trained, name, dtype, True):
        assert_are_the_rounded_formula(weights, name)


def _resumed_from_a_whole_state(way, dtype):
    model, other = _model(dtype, True), _model(dtype, True)
    optimizer, resumed = (Muon(each.parameters(), lr=LR) for each in (model, other))
    _steps(optimizer, model, STEPS // 2)
    other.load_state_dict(model.state_dict())
    if way == "consolidate_state_dict":
        optimizer.consolidate_state_dict(to=None)
        resumed.load_state_dict(optimizer.state_dict())
    else:
        saved = get_optimizer_state_dict(model, optimizer, options=StateDictOptions(full_state_dict=True))
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_optimizer_state_dict(other, resumed, saved if dist.get_rank() == 0 else {}, options=options)
    return _steps(resumed, other, STEPS // 2), _steps(optimizer, model, STEPS // 2)


@needs_fully_shard
@each_dtype
@pytest.mark.parametrize("way", ["consolidate_state_dict", "full_state_dict"])
def test_the_whole_state_of_a_sharded_model_passes_through_collectives(ranks, way, dtype):
    for resumed, through in ranks(2, _resumed_from_a_whole_state, way, dtype):
        torch.testing.assert_close(resumed, through, rtol=0, atol=0)
        assert_are_the_rounded_formula(resumed, "Muon")


@each_dtype
def test_a_weight_that_is_written_between_steps_goes_on_from_what_was_written(dtype):
    model = _model(dtype)
    optimizer = Muon(model.parameters(), lr=LR)
    _steps(optimizer, model, 3)
    written = [start(shape, 7, dtype) * (start(shape, 8) > 0) for shape in SHAPES]
    torch._foreach_copy_([parameter.data for parameter in model.parameters()], written)
    optimizer.param_groups[0]["lr"] = 0
    torch.testing.assert_close(_steps(optimizer, model, 1), written, rtol=0, atol=0)
