"""Parameters with a fixed history of gradients, and optimizers for them."""

import io

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

from mindspeed_muon.optim import AdaMuon, Muon, MuonAdamW
from tests.support import formulas
from tests.support.whole import seeded

SHAPES = [(16, 40), (40, 16), (6, 6)]
MAKERS = {
    "Muon": lambda params, **options: Muon([{"params": params, **options}]),
    "AdaMuon": lambda params, **options: AdaMuon([{"params": params, **options}]),
    "MuonAdamW muon": lambda params, **options: MuonAdamW([{"kind": "muon", "params": params, **options}]),
    "MuonAdamW adamw": lambda params, **options: MuonAdamW([{"kind": "adamw", "params": params, **options}]),
}
each_optimizer = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
needs_fully_shard = pytest.mark.skipif(
    torch.__version__ < "2.8" or not hasattr(torch.cpu.Stream, "record_event"),
    reason="this torch's fully_shard lacks CPU support, or uneven shards under tensor parallelism",
)
FORMULAS = formulas.STAND_ALONE
_meshes = {}


def mesh_of(shape):
    if shape not in _meshes:
        _meshes[shape] = init_device_mesh("cpu", shape, mesh_dim_names=("a", "b", "c")[: len(shape)])
    return _meshes[shape]


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def start(shape, index=0, dtype=torch.float32):
    return seeded(index, shape, "weight").to(dtype)


def history(shape, index=0, steps=3, rank=None):
    return [seeded(index, shape, (step, rank)) for step in range(steps)]


def parameters(shapes, dtype=torch.float32):
    return [torch.nn.Parameter(start(shape, index, dtype)) for index, shape in enumerate(shapes)]


def train(optimizer, params, steps=range(3), rank=None, scheduler=None):
    for step in steps:
        given = [history(p.shape, index, step + 1, rank)[step].to(p.dtype) for index, p in enumerate(params)]
        for parameter, gradient in zip(params, given, strict=True):
            parameter.grad = gradient.clone()
        optimizer.step()
        assert all(torch.equal(p.grad, gradient) for p, gradient in zip(params, given, strict=True))
        if scheduler:
            scheduler.step()
    return [parameter.detach().clone() for parameter in params]
