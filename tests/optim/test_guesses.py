"""Where an optimizer cannot know what a rank, a weight or a key is, it stops and names the way out."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

from mindspeed_muon.optim import AdaMuon, DistMuonAdamW, Muon, MuonAdamW
from tests.optim.problems import (
    FORMULAS,
    MAKERS,
    SHAPES,
    each_optimizer,
    history,
    mesh_of,
    needs_fully_shard,
    parameters,
    start,
    train,
    whole,
)
from tests.support import formulas

MATRIX_MAKERS = ["Muon", "MuonAdamW muon"]
ON_RANK_1 = {
    "another gradient": lambda gradient: history(gradient.shape, rank=1)[0],
    "its rows in another order": lambda gradient: gradient.flip(0),
    "the opposite": lambda gradient: -gradient,
    "a multiple": lambda gradient: 1.1 * gradient,
    "zeros": torch.zeros_like,
    "NaN": lambda gradient: gradient * torch.nan,
    "none": lambda gradient: None,
}


def _gradients_that_part(change, after, shard, dtype):
    params = parameters(SHAPES, dtype)
    optimizer = Muon(zip("abc", params, strict=True), shard=shard)
    before = train(optimizer, params, range(after))
    for parameter in params:
        parameter.grad = history(parameter.shape)[0].to(dtype)
    if dist.get_rank() == 1:
        params[1].grad = ON_RANK_1[change](params[1].grad)
    with pytest.raises(ValueError, match=r"^b has different gradients.*shard=False"):
        optimizer.step()
    assert all(map(torch.equal, params, before))


@pytest.mark.parametrize("change", ON_RANK_1)
@pytest.mark.parametrize(("after", "shard"), [(0, True), (6, True), (1, "state")])
def test_ranks_with_one_seed_and_different_gradients_all_stop_before_any_update(ranks, change, after, shard):
    ranks(2, _gradients_that_part, change, after, shard, torch.float32)


def test_so_do_ranks_with_bf16_gradients(ranks):
    ranks(2, _gradients_that_part, "the opposite", 1, True, torch.bfloat16)


def _own_updates(name):
    params = parameters(SHAPES)
    optimizer = Muon(params, shard=False) if name == "Muon" else MAKERS[name](params, lr=0.02, weight_decay=0)
    return train(optimizer, params, rank=dist.get_rank())


@pytest.mark.parametrize("name", MAKERS)
def test_where_no_work_is_shared_each_rank_takes_its_own_update(ranks, name):
    for rank, weights in enumerate(ranks(2, _own_updates, name)):
        for index, (shape, weight) in enumerate(zip(SHAPES, weights, strict=True)):
            expected = FORMULAS[name](start(shape, index), history(shape, index, rank=rank), 0.02)
            formulas.assert_moved_to(weight, expected, start(shape, index))


def _almost_replicas():
    params = parameters(SHAPES)
    with pytest.raises(ValueError, match="different options, such as lr"):
        train(Muon(params, lr=0.01 * (1 + dist.get_rank())), params)
    params[0].data[-1] += dist.get_rank()
    with pytest.raises(ValueError, match="hold different parameters"):
        train(Muon(params), params)
    params = parameters(SHAPES)
    for parameter in params:
        parameter.grad = history(parameter.shape)[0] * (1 + 1e-7 * dist.get_rank())
    Muon(params).step()


def test_other_options_or_other_last_rows_make_no_replicas_but_other_rounding_does(ranks):
    ranks(2, _almost_replicas)


def _a_dropped_gradient(name):
    params = [nn.Parameter(distribute_tensor(start(shape), mesh_of((2,)), [Shard(0)])) for shape in SHAPES]
    optimizer = MAKERS[name](params, names=["a", "b", "c"])
    for parameter in params:
        parameter.grad = parameter.detach().clone()
    optimizer.step(), optimizer.step()
    for dropped in (params[1:2], params):
        for parameter in dropped if dist.get_rank() == 1 else ():
            parameter.grad = None
        with pytest.raises(ValueError, match=r"^[ab] has a gradient on only some ranks"):
            optimizer.step()
    before = list(map(whole, params))
    for parameter in params:
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    assert not any(map(torch.equal, map(whole, params), before))


@pytest.mark.parametrize("name", MAKERS)
def test_a_shard_that_loses_its_gradient_after_the_first_step_stops_every_rank(ranks, name):
    ranks(2, _a_dropped_gradient, name)


@pytest.mark.parametrize("name", ["Muon", "AdaMuon", "MuonAdamW muon"])
@pytest.mark.parametrize("way", ["a flat partition", "flat data", "emptied"])
def test_matrices_that_a_framework_flattens_later_stop_the_step(name, way):
    optimizer = MAKERS[name](params := parameters(SHAPES))
    if way == "a flat partition":  # ZeRO 1 and 2
        optimizer.param_groups[0]["params"] = params = [nn.Parameter(torch.cat([p.data.flatten() for p in params]))]
    for parameter in params:
        parameter.data = parameter.data.flatten()[: 0 if way == "emptied" else None]  # ZeRO 3 empties them
        parameter.grad = torch.ones_like(parameter)
    with pytest.raises(ValueError, match="a framework has flattened the parameters, as DeepSpeed's ZeRO"):
        optimizer.step()


@pytest.mark.parametrize("name", MAKERS)
def test_fp32_copies_that_a_framework_swaps_in_are_trained(name):
    optimizer = MAKERS[name](parameters(SHAPES[:1], torch.float16), lr=0.02, weight_decay=0)
    optimizer.param_groups[0]["params"] = copies = parameters(SHAPES[:1])
    expected = FORMULAS[name](start(SHAPES[0]), history(SHAPES[0]), 0.02)
    formulas.assert_moved_to(train(optimizer, copies)[0], expected, start(SHAPES[0]))


def _sharded_too_late(way):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 6), nn.Linear(6, 4))
    optimizer = AdaMuon(model.parameters())
    if way == "FSDP1":
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
    for layer in {"every layer": model, "one layer": [*model.children()][:1], "FSDP1": []}[way]:
        fully_shard(layer, mesh=mesh_of((2,)))
    model(torch.ones(8)).sum().backward()
    with pytest.raises(ValueError, match="build it after fully_shard"):
        optimizer.step()


@needs_fully_shard
@pytest.mark.parametrize("way", ["every layer", "one layer", "FSDP1"])
def test_an_optimizer_that_was_built_before_the_model_was_sharded_stops(ranks, way):
    ranks(2, _sharded_too_late, way)


def test_an_optimizer_that_was_built_before_to_empty_stops():
    layer = nn.Linear(4, 4, bias=False, device="meta")
    optimizer = Muon(layer.parameters())
    layer.to_empty(device="cpu")(torch.ones(4)).sum().backward()
    with pytest.raises(ValueError, match="build it after to_empty"):
        optimizer.step()


@pytest.mark.parametrize("name", MATRIX_MAKERS)
@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Conv1d(16, 32, 3),
        lambda: nn.Conv1d(8, 8, 31, groups=8),
        lambda: nn.ConvTranspose1d(4, 8, 16),
        lambda: nn.ParameterDict({"weight": start((32, 16, 3))}),
    ],
)
def test_a_conv1d_weight_needs_flatten(name, layer):
    module = layer()
    with pytest.raises(ValueError, match=r"the weight of a Conv1d.*flatten=True"):
        MAKERS[name]([module.weight])


@pytest.mark.parametrize("name", MATRIX_MAKERS)
def test_with_flatten_it_takes_the_step_of_the_same_conv2d_and_with_false_that_of_a_stack(name):
    shape = (32, 16, 3)
    for flatten, read in [(True, (32, 48)), (False, shape)]:
        params = parameters([shape])
        (weight,) = train(MAKERS[name](params, flatten=flatten), params)
        expected = FORMULAS[name](start(shape).view(read), [each.view(read) for each in history(shape)], 0.02)
        formulas.assert_moved_to(weight.view(read), expected, start(shape).view(read))


@each_optimizer
@pytest.mark.parametrize(
    ("key", "meant"),
    [
        *((key, "lr") for key in ("learning_rate", "muon_lr", "LR", "lr_muon", "adamw_lr", "learningRate")),
        *((key, "weight_decay") for key in ("wd", "weight_decy", "weight-decay", "muon_weight_decay")),
        ("epsilon", "eps"),
    ],
)
def test_another_name_for_an_option_is_refused(make, key, meant):
    with pytest.raises(ValueError, match=rf"^{key}: got 0.1.*did you mean {meant}\?"):
        make(parameters(SHAPES), **{key: 0.1})


@pytest.mark.parametrize("name", MATRIX_MAKERS)
@pytest.mark.parametrize(
    "other", [{"match_adamw_rms": True}, {"adjust_lr_fn": "match_rms_adamw"}, {"muon_extra_scale_factor": 0.2}]
)
def test_a_second_switch_for_the_steps_size_is_an_error_that_names_both(name, other):
    with pytest.raises(ValueError, match=f"^{min(other)}: .*scale_mode scales the same step"):
        MAKERS[name](parameters(SHAPES), scale_mode="spectral", **other)


@each_optimizer
def test_labels_and_the_keys_of_schedulers_pass(make):
    labels = {"name": "a", "initial_lr": 1, "lr_scale": 2, "lr_mult": 1, "wd_mult": 1, "max_lr": 1, "decay": True}
    train(make(params := parameters(SHAPES), **labels), params)


@pytest.mark.parametrize("given", ["dp", [0, 1], 0])
def test_a_process_group_must_be_one(given):
    groups = [{"kind": "muon", "params": parameters(SHAPES)}]
    for make in (Muon, DistMuonAdamW):
        with pytest.raises(ValueError, match=r"^process_group: got .*give a ProcessGroup"):
            make(groups, process_group=given)
    with pytest.raises(ValueError, match=r"^process_group: "):
        MuonAdamW([{**groups[0], "process_group": given}])
