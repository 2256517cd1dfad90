"""State dicts that earlier releases wrote, after two steps. DistMuonAdamW's are from two ranks."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.tensor import Shard, distribute_tensor

from mindspeed_muon import optim
from tests.optim import released
from tests.optim.problems import mesh_of, train, whole
from tests.support.released import RELEASED, stand_alone


def assert_holds_all_of(state_dict, saved):
    """Today's may have more keys, and wider integers."""
    for entry, old in zip(state_dict["state"].values(), saved["state"].values(), strict=True):
        found = {name: whole(entry[name]) if torch.is_tensor(entry[name]) else entry[name] for name in old}
        torch.testing.assert_close(found, old, rtol=0, atol=0, check_dtype=False)
    for group, old in zip(state_dict["param_groups"], saved["param_groups"], strict=True):
        assert {name: group[name] for name in old} == old


def _resume(version, name):
    saved = torch.load(RELEASED / version / f"optim/{name}.pt", weights_only=True)
    optimizer, params = stand_alone(name, optim)
    torch._foreach_copy_([parameter.data for parameter in params], saved["weights"])
    optimizer.load_state_dict(saved["state_dict"])
    optimizer.consolidate_state_dict(to=None)
    assert_holds_all_of(optimizer.state_dict(), saved["state_dict"])
    return train(optimizer, params, range(2, 3)), saved["weights_after_step_3"]


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("name", ["Muon", "AdaMuon", "MuonAdamW", "DistMuonAdamW"])
def test_a_released_state_dict_opens_whole_and_trains_on(ranks, name, size):
    for actual, expected in ranks(size, _resume, "v1", name):
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-6)


def _second_release(name, storage):
    dtype, options = released.STORAGES[storage]
    saved = torch.load(RELEASED / f"v2/optim/{name}-{storage}.pt", weights_only=True)
    # Only the moments' dtype is repeated: remainders need no option.
    return saved, dtype, {"state_dtype": options.get("state_dtype")}


def _resume_second_release(name, storage):
    saved, dtype, options = _second_release(name, storage)
    model, optimizer = released.model_and_optimizer(name, dtype, **options)
    torch._foreach_copy_([parameter.data for parameter in model], saved["weights"])
    optimizer.load_state_dict(saved["state_dict"])
    optimizer.consolidate_state_dict(to=None)
    assert_holds_all_of(optimizer.state_dict(), saved["state_dict"])
    torch.testing.assert_close(train(optimizer, list(model), [2]), saved["weights_after_step_3"])


@pytest.mark.parametrize("storage", released.STORAGES)
@pytest.mark.parametrize("name", released.NAMES)
def test_so_does_one_of_any_dtype_and_storage(ranks, name, storage):
    ranks(2, _resume_second_release, name, storage)


def _resume_through_dcp(name, storage, is_sharded=False):
    saved, dtype, options = _second_release(name, storage)
    model, optimizer = released.model_and_optimizer(name, dtype, shard=_sharded if is_sharded else None, **options)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=RELEASED / f"v2/optim/{name}-{storage}")
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    assert_holds_all_of(optimizer.state_dict(), saved["state_dict"])
    torch.testing.assert_close(list(map(whole, model)), saved["weights"], rtol=0, atol=0)
    if not is_sharded:
        torch.testing.assert_close(train(optimizer, list(model), [2]), saved["weights_after_step_3"])


def _sharded(tensor):
    return distribute_tensor(tensor, mesh_of((2,)), [Shard(0)])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(("name", "storage"), released.THROUGH_DCP)
def test_so_does_a_distributed_checkpoint_into_whole_parameters_or_shards(ranks, name, storage):
    _resume_through_dcp(name, storage)
    ranks(2, _resume_through_dcp, name, storage, True)


@pytest.mark.parametrize("name", released.NAMES[:3])
def test_so_does_a_flattened_state_dict(name):
    saved, dtype, _ = _second_release(name, "bf16")
    model, optimizer = released.model_and_optimizer(name, dtype)
    state, groups = saved["state_dict"]["state"], saved["state_dict"]["param_groups"]
    flat = {f"state.{index}.{key}": value for index, entry in state.items() for key, value in entry.items()}
    for group in groups:
        flat |= {
            f"param_groups.{index}.{key}": group[key] for index in group["params"] for key in group.keys() - {"params"}
        }
    set_optimizer_state_dict(model, optimizer, flat, options=StateDictOptions(flatten_optimizer_state_dict=True))
    assert_holds_all_of(optimizer.state_dict(), saved["state_dict"])


def test_a_released_schedule_goes_on():
    optimizer, _ = stand_alone("AdaMuon", optim)
    schedule = optim.CosineAnnealingWarmup(optimizer, 0, 1, 0, 0, 0)
    schedule.load_state_dict(torch.load(RELEASED / "v1/optim/CosineAnnealingWarmup.pt")["state_dict"])
    schedule.step()
    assert schedule.get_last_lr() == pytest.approx([1e-5 + 0.75 * (1e-3 - 1e-5)])  # a third of the way down the cosine
