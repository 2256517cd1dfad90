"""A caller may replace any tensor between two steps. The optimizer follows it, or stops on every rank."""

import gc
import weakref
from collections import defaultdict

import numpy
import pytest
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

from mindspeed_muon import MuonConfig
from mindspeed_muon.cli.train import checkpoints
from tests.support import runs
from tests.support.runs import LAYER_WISE, OVERLAP


def moments(trainer):
    for state in trainer.optimizer.state.values():
        for name in state:
            state[name] = state[name].clone()


def moments_cast(trainer):
    optimizer = trainer.optimizer
    cast = {master: {name: t.double() for name, t in state.items()} for master, state in optimizer.state.items()}
    optimizer.state = defaultdict(dict, cast)


def master_data(trainer):
    for master in trainer.optimizer.get_parameters():
        master.data = master.data.clone()


def masters(trainer):
    for group in trainer.optimizer.param_groups:
        group["params"] = [master.clone() for master in group["params"]]


def weights(trainer):
    for parameter in trainer.models[0].parameters():
        parameter.data = parameter.data.clone()


def buckets(trainer):
    for bucket in (bucket for buffer in trainer.chunks[0].buffers for bucket in buffer.buckets):
        bucket.param_data = bucket.param_data.clone()
    for parameter in trainer.models[0].parameters():
        parameter.main_grad = parameter.main_grad.clone()
    trainer.chunks[0].buffers[0].reset = lambda: [p.main_grad.zero_() for p in trainer.models[0].parameters()]


def _replace_train_save_and_resume(flags, replace):
    trainer = runs.make_trainer(flags)
    trainer.step()
    old = [weakref.ref(tensor) for state in trainer.optimizer.state.values() for tensor in state.values()]
    if replace:
        replace(trainer)
    gc.collect()
    assert replace not in (moments, moments_cast) or not any(reference() is not None for reference in old)
    trainer.step()
    checkpoints.save(trainer)
    resumed = runs.make_trainer(flags)
    checkpoints.load(resumed)
    trainer.step(), resumed.step()
    return runs.snapshot(trainer), runs.snapshot(resumed)


@pytest.mark.parametrize("replace", [moments, moments_cast, master_data, masters, weights, buckets])
@pytest.mark.parametrize("flags", [f"{OVERLAP} --bf16 --ckpt-format torch", f"{LAYER_WISE} --muon-variant normuon"])
def test_replaced_tensors_are_stepped_and_saved_and_the_old_ones_freed(ranks, tmp_path, flags, replace):
    flags = f"{flags} --num-layers 1 --save {tmp_path} --load {tmp_path}"
    expected, _ = zip(*ranks(2, _replace_train_save_and_resume, flags, None), strict=True)
    for actual in zip(*ranks(2, _replace_train_save_and_resume, flags, replace), strict=True):
        torch.testing.assert_close(runs.merge(actual), runs.merge(expected), rtol=0, atol=0)


def _step_after_new_values(flags):
    trainer = runs.make_trainer(f"{flags} --lr 0")
    trainer.step()
    for parameter in trainer.models[0].parameters():
        parameter.data = torch.full_like(parameter, 0.5)
    trainer.step()
    return {value for parameter in trainer.models[0].parameters() for value in parameter.unique().tolist()}


@pytest.mark.parametrize("flags", ["--bf16", f"--bf16 {LAYER_WISE}", LAYER_WISE])
def test_weights_that_were_given_new_values_in_new_memory_are_not_overwritten(ranks, flags):
    assert ranks(2, _step_after_new_values, flags) == [{0.5}, {0.5}]


def another_parameter(trainer):
    layer = trainer.models[0].decoder.layers[0].mlp.linear_fc1
    layer.weight = torch.nn.Parameter(layer.weight.detach().clone())


def another_module(trainer):
    mlp = trainer.models[0].decoder.layers[0].mlp
    mlp.linear_fc1 = torch.nn.Linear(2, 2)


def another_order(trainer):
    max((group["params"] for group in trainer.optimizer.param_groups), key=len).reverse()


def an_unread_option(trainer):
    trainer.optimizer.param_groups[0]["maximize"] = True


def another_shape(trainer):
    state = next(iter(trainer.optimizer.state.values()))
    state.update({name: tensor.flatten()[:1] for name, tensor in state.items()})


def another_fp32_master(trainer):
    master = trainer.optimizer.get_parameters()[0]
    master.data = master.data + 1


def _refusal(change):
    trainer = runs.make_trainer(LAYER_WISE)
    trainer.step()
    if dist.get_rank() == 1:
        change(trainer)
    with pytest.raises(ValueError) as error:
        trainer.optimizer.step()
    return str(error.value)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (another_parameter, "linear_fc1.weight was replaced"),
        (another_module, "linear_fc1.weight was replaced"),
        (another_order, "moved within param_groups"),
        (an_unread_option, "sets maximize"),
        (another_shape, "must be a tensor of shape"),
        (another_fp32_master, "its own master"),
    ],
)
def test_what_cannot_be_followed_on_one_rank_stops_all(ranks, change, named):
    assert all(named in message for message in ranks(2, _refusal, change))


def _step_with_group_options(flags, options):
    trainer = runs.make_trainer(flags)
    for group in trainer.optimizer.param_groups:
        group.update(options)
    trainer.step(), trainer.step()
    return runs.snapshot(trainer)


def test_a_groups_own_momentum_and_betas_mean_what_the_flags_do(ranks):
    by_flags = ranks(1, _step_with_group_options, "--muon-momentum 0.5 --adam-beta1 0.6 --adam-beta2 0.7", {})
    by_groups = ranks(1, _step_with_group_options, "", {"momentum": 0.5, "betas": (0.6, 0.7)})
    torch.testing.assert_close(runs.merge(by_groups), runs.merge(by_flags), rtol=0, atol=0)


def _matrix_rates_on_a_checkpoints_schedule():
    def schedule(optimizer, lr):
        return OptimizerParamScheduler(optimizer, 0, lr, 1e-3, 0, 4, "linear", 0, 0, 4, "constant", True)

    saved = schedule(runs.make_trainer("--lr 4e-3 --min-lr 1e-3 --muon-lr 2e-2").optimizer, 4e-3)
    saved.step(2)
    optimizer = runs.make_trainer("--lr 1e-3 --min-lr 1e-3 --muon-lr 2e-2").optimizer
    resumed, rates = schedule(optimizer, 1e-3), []
    resumed.load_state_dict(saved.state_dict())
    for _ in range(2):
        rates += {group["lr"] for group in optimizer.param_groups if group["is_matrix"]}
        resumed.step(1)
    return rates


def test_the_matrices_own_rate_follows_the_schedule_of_a_checkpoint(ranks):
    assert ranks(1, _matrix_rates_on_a_checkpoints_schedule) == [pytest.approx([0.0125, 0.00875])]


def _load_without_saying_so(directory):
    trainer = runs.make_trainer(LAYER_WISE)

    def state():
        model = {"model": trainer.models[0].sharded_state_dict()}
        return {**model, "optimizer": trainer.optimizer.sharded_state_dict(model)}

    dist_checkpointing.save(state(), directory)
    with pytest.raises(RuntimeError) as error:
        trainer.optimizer.load_state_dict(dist_checkpointing.load(state(), directory)["optimizer"])
    return str(error.value)


def test_a_load_into_a_state_dict_for_saving_names_the_argument(ranks, tmp_path):
    assert all("is_loading=True" in message for message in ranks(2, _load_without_saying_so, str(tmp_path)))


def test_numpy_numbers_in_the_settings_become_pythons_own():
    config = MuonConfig(lr=numpy.float32(0.5), momentum=numpy.float64(0.9), num_ns_steps=numpy.int64(4))
    assert [type(value) for value in (config.lr, config.momentum, config.num_ns_steps)] == [float, float, int]
