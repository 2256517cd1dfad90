"""The stand-alone classes on an accelerator: alone, as replicas, and under FSDP2."""

import copy
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from mindspeed_muon.optim import AdaMuon, DistMuonAdamW, Muon, MuonAdamW
from tests.support import formulas, pool, strict
from tests.support.whole import seeded

LR = 1e-5  # each update is far below a bf16 weight's last digit
SHAPES = [(16, 40), (40, 16), (24, 24)]
MAKERS = {
    "Muon": lambda params, **options: Muon(params, LR, **options),
    "AdaMuon": lambda params, **options: AdaMuon(params, LR, weight_decay=0, **options),
    "MuonAdamW muon": lambda params, **options: MuonAdamW([{"kind": "muon", "params": params, "lr": LR}], **options),
    "MuonAdamW adamw": lambda params, **options: MuonAdamW([{"kind": "adamw", "params": params, "lr": LR}], **options),
    "DistMuonAdamW": lambda params, **options: DistMuonAdamW([{"kind": "muon", "params": params, "lr": LR}], **options),
}


def first_weight(shape, index):
    return (0.02 * seeded(index, shape, "weight")).bfloat16()


def model_on(devices):
    model = nn.Sequential(*(nn.Linear(inputs, outputs, bias=False) for outputs, inputs in SHAPES))
    for index, (layer, device) in enumerate(zip(model, devices, strict=True)):
        layer.weight = nn.Parameter(first_weight(layer.weight.shape, index).to(device))
    return model


def train(model, optimizer, steps):
    for step in steps:
        for index, parameter in enumerate(model.parameters()):
            gradient = seeded(index, parameter.shape, step).to(parameter.device, parameter.dtype)
            if hasattr(parameter, "device_mesh"):
                own = gradient.chunk(dist.get_world_size())[dist.get_rank()].contiguous()
                gradient = type(parameter).from_local(own, parameter.device_mesh, parameter.placements)
            parameter.grad = gradient
        with strict.waits_during() as waits:
            optimizer.step()
    return waits


def masters(model, state):
    """From the documented format: a remainder is the low half of its master's bits, signed."""
    weights = (each.full_tensor() if hasattr(each, "device_mesh") else each for each in model.parameters())
    pairs = zip(weights, state.values(), strict=True)
    high_and_low = ((weight.detach().cpu().float(), entry["master_remainder"].cpu()) for weight, entry in pairs)
    return [(high.view(torch.int32) + low).view(torch.float32) for high, low in high_and_low]


def _resumed_run(name, options, sharded=False, on_cpu=()):
    model = model_on(["cpu" if index in on_cpu else pool.DEVICE for index in range(len(SHAPES))])
    if sharded:
        fully_shard(model, mesh=init_device_mesh(pool.DEVICE, (dist.get_world_size(),)))
    optimizer, resumed = (MAKERS[name](list(model.parameters()), **options) for _ in range(2))
    train(model, optimizer, [0])
    optimizer.consolidate_state_dict(to=None)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    waits = train(model, resumed, [1, 2])
    if sharded:
        state = get_optimizer_state_dict(model, resumed, options=StateDictOptions(full_state_dict=True))
    else:
        resumed.consolidate_state_dict(to=None)
        state = resumed.state_dict()
    return masters(model, state["state"]), waits


def assert_follow_the_formula(results, name):
    formula = formulas.STAND_ALONE["MuonAdamW muon" if name == "DistMuonAdamW" else name]
    for index, (shape, master) in enumerate(zip(SHAPES, results[0][0], strict=True)):
        first, gradients = first_weight(shape, index), [seeded(index, shape, step).bfloat16() for step in range(3)]
        formulas.assert_moved_to(master, formula(first, gradients, LR), first, 0.05)
    torch.testing.assert_close([each for each, _ in results], [results[0][0]] * len(results), rtol=0, atol=0)


def replicas_follow_the_formula_across_a_resume(name, options, waits, device_ranks, *_):
    results = device_ranks(4, _resumed_run, name, options)
    assert_follow_the_formula(results, name)
    assert all(found.total() <= waits for _, found in results), results[0][1]


def fsdp2_follows_the_formula_and_gives_its_whole_state(name, device_ranks, *_):
    results = device_ranks(4, _resumed_run, name, {}, sharded=True)
    assert_follow_the_formula(results, name)
    assert all(found.total() <= 1 for _, found in results), results[0][1]


def a_parameter_on_the_cpu_takes_a_local_step(shard, on_cpu, device_ranks, *_):
    assert_follow_the_formula(device_ranks(4, _resumed_run, "Muon", {"shard": shard}, on_cpu=on_cpu), "Muon")


def _refusal():
    try:
        _resumed_run("DistMuonAdamW", {}, on_cpu=[1])
    except ValueError as error:
        return str(error)
    return ""


def a_gradient_on_the_cpu_cannot_be_averaged(device_ranks, *_):
    assert all("cpu:gloo,cuda:nccl" in message for message in device_ranks(4, _refusal))


def _momentum_after_a_nan():
    weight = nn.Parameter(torch.ones(8, 8, device=pool.DEVICE))
    optimizer = Muon([weight], state_dtype=torch.bfloat16, shard=False, check_interval=1)
    for value in (1, torch.nan):
        weight.grad = torch.full_like(weight, value)
        optimizer.step()
    return optimizer.state[weight]["momentum_buffer"].cpu()


def a_nan_stays_one_in_a_bf16_moment(device_ranks, *_):
    assert device_ranks(4, _momentum_after_a_nan)[0].isnan().all()


_REPLICAS = [  # with the waits of a step
    ("Muon", {"shard": False}, 0),
    ("Muon", {}, 1),  # to see that the ranks have the same gradients
    ("Muon", {"shard": "state", "state_dtype": torch.bfloat16}, 1),
    ("AdaMuon", {}, 0),
    ("MuonAdamW muon", {"state_dtype": torch.bfloat16}, 0),
    ("MuonAdamW adamw", {}, 0),
    ("DistMuonAdamW", {}, 1),  # to see which parameters have one
]
CASES = [
    *(partial(replicas_follow_the_formula_across_a_resume, *each) for each in _REPLICAS),
    *(partial(fsdp2_follows_the_formula_and_gives_its_whole_state, name) for name in formulas.STAND_ALONE),
    *(partial(a_parameter_on_the_cpu_takes_a_local_step, *each) for each in [(True, [0, 1, 2]), ("state", [0])]),
    partial(a_gradient_on_the_cpu_cannot_be_averaged),
    partial(a_nan_stays_one_in_a_bf16_moment),
]
