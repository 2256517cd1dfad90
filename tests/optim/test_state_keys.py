"""A state dict's keys depend on the model alone, so any optimizer of that model is a template for any checkpoint."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

from mindspeed_muon.optim import AdaMuon, DistMuonAdamW, Muon, MuonAdamW
from tests.optim.problems import history, mesh_of, needs_fully_shard, parameters, whole

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
NAMES = ["Muon", "AdaMuon", "MuonAdamW"]
STORAGES = [{}, {"master_remainders": False}, {"state_dtype": torch.bfloat16}]


class Model(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.used, self.late, self.other = parameters([(6, 8), (4, 8), (2, 8)], dtype)

    def forward(self, x, uses_all):
        weights = [self.used, self.other, *[self.late] * uses_all]
        return sum((x.to(weight.dtype) @ weight.T).float().square().mean() for weight in weights)


def _set_up(name, dtype=torch.bfloat16, is_sharded=False, **storage):
    model = fully_shard(Model(dtype), mesh=mesh_of((2,))) if is_sharded else Model(dtype)
    params = list(model.parameters())
    groups = [{"kind": "muon", "params": params[:2]}, {"kind": "adamw", "params": params[2:]}]
    make = {"Muon": Muon, "AdaMuon": AdaMuon, "MuonAdamW": MuonAdamW, "DistMuonAdamW": DistMuonAdamW}[name]
    return model, make(groups if name.endswith("AdamW") else params, **storage)


def _train(model, optimizer, uses_all):
    for batch in history((5, 8)):
        model(batch, uses_all).backward()
        optimizer.step(), optimizer.zero_grad()
    return list(map(whole, model.parameters()))


def _keys(optimizer):
    saved = optimizer.state_dict()
    return {key: set(entry) for key, entry in saved["state"].items()}, list(map(set, saved["param_groups"]))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_keys_are_the_same_at_any_time_and_with_any_storage(name, dtype):
    seen = []
    for storage in STORAGES:
        model, optimizer = _set_up(name, dtype, **storage)
        seen.append(_keys(optimizer))
        for uses_all in (False, True):
            _train(model, optimizer, uses_all)
            seen.append(_keys(optimizer))
    assert seen == [seen[0]] * 9 and seen[0][0].keys() == {0, 1, 2}


def _state(model, optimizer, way):
    if way == "state_dict":
        optimizer.consolidate_state_dict(to=None) if isinstance(optimizer, DistMuonAdamW) else None
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    if way == "stateful":
        return {"model": model, "optimizer": optimizer}
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer, options=_options(way)), strict=True))


def _options(way):
    return StateDictOptions(flatten_optimizer_state_dict=way == "flattened")


def _load(model, optimizer, way, folder):
    dcp.load(state := _state(model, optimizer, way), checkpoint_id=folder)
    if way == "state_dict":
        model.load_state_dict(state["model"]), optimizer.load_state_dict(state["optimizer"])
    elif way != "stateful":
        saved = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(model, optimizer, **saved, options=_options(way))


def _resume_before_a_matrix_has_had_a_gradient(name, way, folder, is_sharded=False):
    first, second = (_set_up(name, is_sharded=is_sharded) for _ in range(2))
    _train(*first, uses_all=False)
    first[1].param_groups[0]["lr"] = 0.003
    dcp.save(_state(*first, way), checkpoint_id=folder)
    _load(*second, way, folder)
    torch.testing.assert_close(_train(*second, uses_all=True), _train(*first, uses_all=True), rtol=0, atol=0)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("way", ["state_dict", "stateful", "get_state_dict", "flattened"])
def test_a_fresh_optimizer_is_the_template_of_an_exact_resume(tmp_path, name, way):
    _resume_before_a_matrix_has_had_a_gradient(name, way, tmp_path)


@needs_fully_shard
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("way", ["state_dict", "get_state_dict"])
def test_so_it_is_under_fully_shard(ranks, tmp_path, name, way):
    ranks(2, _resume_before_a_matrix_has_had_a_gradient, name, way, tmp_path, True)


@pytest.mark.parametrize(
    ("name", "way"), [("Muon", "state_dict"), ("Muon", "flattened"), ("DistMuonAdamW", "state_dict")]
)
def test_so_it_is_on_replicas(ranks, tmp_path, name, way):
    ranks(2, _resume_before_a_matrix_has_had_a_gradient, name, way, tmp_path)


@pytest.mark.parametrize("saving", STORAGES)
@pytest.mark.parametrize("loading", STORAGES)
def test_a_checkpoint_loads_under_any_storage(tmp_path, saving, loading):
    first, second = _set_up("MuonAdamW", **saving), _set_up("MuonAdamW", **loading)
    _train(*first, uses_all=True)
    dcp.save(_state(*first, "get_state_dict"), checkpoint_id=tmp_path)
    _load(*second, "get_state_dict", tmp_path)
    for saved, loaded in zip(first[1].state.values(), second[1].state.values(), strict=True):
        for name in saved.keys() & loaded.keys():
            torch.testing.assert_close(loaded[name], saved[name], rtol=2**-8, atol=0, check_dtype=False)


def test_a_checkpoint_that_lacks_a_moment_or_is_another_optimizers_is_still_refused(tmp_path):
    model, optimizer = _set_up("Muon")
    _train(model, optimizer, uses_all=True)
    dcp.save(_state(model, optimizer, "state_dict"), checkpoint_id=tmp_path)
    adamw = torch.optim.AdamW(model.parameters())
    with pytest.raises(ValueError, match="another optimizer has written it"):
        optimizer.load_state_dict(adamw.state_dict())
    for other, way in [(_set_up("AdaMuon")[1], "state_dict"), (adamw, "get_state_dict")]:
        with pytest.raises(dcp.CheckpointException, match="Missing key"):
            _load(model, other, way, tmp_path)


def _edited_after_consolidating():
    model, optimizer = _set_up("DistMuonAdamW")
    _train(model, optimizer, uses_all=True)
    optimizer.consolidate_state_dict(to=None)
    optimizer.state_dict(), optimizer.state_dict()
    for entry in optimizer.state.values():
        for value in filter(torch.is_tensor, entry.values()):
            value.zero_()
    with pytest.raises(RuntimeError, match="has changed since consolidate_state_dict"):
        optimizer.state_dict()


def test_a_consolidated_state_that_has_gone_stale_is_refused(ranks):
    ranks(2, _edited_after_consolidating)


@pytest.mark.parametrize(("writer", "cause"), [("AdamW", "another optimizer's"), ("by index", "the same names")])
def test_a_checkpoint_with_none_of_this_state_is_refused_with_the_cause(tmp_path, writer, cause):
    model, optimizer = _set_up("MuonAdamW", torch.float32)
    saving = torch.optim.AdamW(model.parameters()) if writer == "AdamW" else optimizer
    _train(model, saving, uses_all=True)
    dcp.save({"optimizer": saving.state_dict()}, checkpoint_id=tmp_path)
    with pytest.raises(dcp.CheckpointException, match=cause):
        dcp.load({"optimizer": get_state_dict(*_set_up("MuonAdamW", torch.float32))[1]}, checkpoint_id=tmp_path)
