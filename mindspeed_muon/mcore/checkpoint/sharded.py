"""The `torch_dist` format. Each entry is derived from the model's own, so whatever reshards a weight reshards it.

No entry is flat: Megatron's resharding of flat entries leaves rows unread when the vocabulary's padding changes.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedTensor, ShardedTensorFactory
from torch import Tensor

from mindspeed_muon.core.agreement import failing_together, gather
from mindspeed_muon.core.ownership import Share, row_fragments
from mindspeed_muon.core.rule import MOMENTUM
from mindspeed_muon.mcore.checkpoint.header import KEY, START_AFRESH, CheckpointError, make_header, read_header
from mindspeed_muon.mcore.checkpoint.local import Piece, checksum
from mindspeed_muon.mcore.holdings import MASTER, Holding, RankState
from mindspeed_muon.torch_compatibility import mend_distributed_save


class DamagedState(CheckpointError):
    def __init__(self, key: str) -> None:
        super().__init__(f"{key} does not match the checksum that it was saved with")
        self.key = key


class _Loaded(NamedTuple):
    """What `to_local` must know of a parameter once only its tensors are left."""

    key: str
    is_matrix: bool
    shape: list[int]
    global_shape: list[int] | None
    main: bool


def state_key(name: str, model_key: str) -> str:
    return f"optimizer.state.{name}.{model_key}"


def to_save(owned: RankState, model_state: Any) -> dict[str, Any]:
    mend_distributed_save()
    entries = _entries(owned, model_state)
    names = _names_by_key(entries)
    shards, described, checksums = {}, {}, Counter[tuple[str, str]]()
    for holding, entry in entries:
        if _is_main(holding, entry):
            tensors, keys = holding.tensors(), {name: state_key(name, entry.key) for name in names[entry.key]}
            # Megatron wants a key covered whole, even where some of its layers follow another rule.
            tensors |= {name: torch.zeros_like(holding.master, device="cpu") for name in keys if name not in tensors}
            shards[holding.record.name] = _fragments(owned, holding, entry, tensors, keys)
            checksums.update({(entry.key, name): checksum(tensor) for name, tensor in tensors.items()})
            described[entry.key, holding.steps] = {"steps": holding.steps, "shape": _global_shape(entry)}
    everyone = gather((described, checksums))
    # Frozen layers stand at step 0, so the highest count under a key is that of the layers in training.
    merged = {key: value for described, _ in everyone for key, value in described.items()}
    catalog: dict[str, Any] = {key: {**merged[key, steps], "checksums": {}} for key, steps in sorted(merged)}
    for (key, name), total in sorted(_sum([checksums for _, checksums in everyone]).items()):
        catalog[key]["checksums"][name] = total
    return {KEY: {**make_header(owned), "parameters": catalog}, **({"shards": shards} if shards else {})}


def to_load(
    owned: RankState, model_state: Any, stored: Mapping[str, Mapping[str, str]] | None = None
) -> dict[str, Any]:
    """`stored` gives, for each key of the model, the checkpoint's key of each kind of state, where that is known."""
    shards, loaded = {}, {}
    entries = _entries(owned, model_state)
    if stored is None:
        stored = {key: {name: state_key(name, key) for name in names} for key, names in _names_by_key(entries).items()}
    with failing_together(CheckpointError):
        for holding, entry in entries:
            tensors = holding.tensors()
            if entry.key not in stored:
                raise CheckpointError(f"the checkpoint has no state for {entry.key}; {START_AFRESH}")
            keys = stored[entry.key]
            if not holding.has_own_master:  # the model's own entry is loaded into that memory
                del tensors[MASTER]
            spare = partial(torch.empty_like, holding.master, device="cpu")
            targets = {name: tensors[name] if name in tensors else spare() for name in keys}
            record = holding.record
            shards[record.name] = _fragments(owned, holding, entry, targets, keys)
            shapes = list(record.shape), _global_shape(entry)
            loaded[record.name] = _Loaded(entry.key, bool(record.blocks), *shapes, _is_main(holding, entry))
    return {"loaded": LocalNonpersistentObject(loaded), **({"shards": shards} if shards else {})}


def is_sharded(state: object) -> bool:
    return isinstance(state, dict) and "loaded" in state


def to_local(state: dict[str, Any]) -> dict[str, Any]:
    """Check what was loaded against the saved checksums, and name it as `local.restore` wants it."""
    header = read_header(state, "the checkpoint")
    parameters, checksums = {}, Counter[tuple[str, str]]()
    for name, loaded in state["loaded"].items():
        saved, pieces = header["parameters"][loaded.key], []
        for start, tensors in state["shards"][name].items():
            stop = int(start) + next(iter(tensors.values())).numel()
            own = _without_filling(tensors, loaded.is_matrix)
            pieces.append(Piece(shape=loaded.shape, start=int(start), stop=stop, steps=saved["steps"], tensors=own))
            # A vocabulary that is padded differently has other rows, and so another sum.
            if loaded.main and saved["checksums"] and saved["shape"] == loaded.global_shape:
                checksums.update({(loaded.key, kind): checksum(tensor) for kind, tensor in tensors.items()})
        parameters[name] = pieces
    for (key, kind), total in _sum(gather(checksums)).items():
        if total != header["parameters"][key]["checksums"][kind]:
            raise DamagedState(state_key(kind, key))
    return {KEY: header, "parameters": parameters}


def _without_filling(tensors: dict[str, Tensor], is_matrix: bool) -> dict[str, Tensor]:
    """Under a key that has the state of both rules, the rule that this layer did not follow is all zeros."""
    if MOMENTUM not in tensors or "exp_avg" not in tensors:
        return tensors
    if tensors[MOMENTUM].any() or tensors["exp_avg"].any():
        is_matrix = bool(tensors[MOMENTUM].any())
    return {name: data for name, data in tensors.items() if name == MASTER or name.startswith("exp_avg") != is_matrix}


def _names_by_key(entries: list[tuple[Holding, Any]]) -> dict[str, list[str]]:
    names = defaultdict(list)
    for key, name in sorted(set().union(*gather({(e.key, name) for h, e in entries for name in (MASTER, *h.state)}))):
        names[key].append(name)
    return names


def _entries(owned: RankState, model_state: Any) -> list[tuple[Holding, Any]]:
    """Each holding, with the model's entry for its parameter."""
    kinds = (ShardedTensor, ShardedTensorFactory)
    by_parameter = {id(entry.data): entry for entry in nested_values(model_state) if isinstance(entry, kinds)}
    with failing_together(CheckpointError):
        for holding in owned.holdings:
            if id(holding.routed.parameter) not in by_parameter:
                raise CheckpointError(
                    f"{holding.record.name} is missing from the model's sharded state dict; use --ckpt-format torch"
                )
    entries = [(holding, by_parameter[id(holding.routed.parameter)]) for holding in owned.holdings]
    return entries + list(_frozen_entries(owned, by_parameter, {entry.key for _, entry in entries}))


def _frozen_entries(owned: RankState, by_parameter: dict[int, Any], keys: set[str]) -> Iterator[tuple[Holding, Any]]:
    """Fresh state for a frozen layer that shares a key with a trainable one: Megatron wants a key covered whole."""
    trained = set().union(*gather(keys))
    for index, routed in enumerate(owned.frozen):
        entry, group = by_parameter.get(id(routed.parameter)), owned.topology.dp_group(routed.record)
        if entry is not None and entry.key in trained and index % group.size() == group.rank():
            holding = Holding(
                routed, Share(group.rank(), 0, routed.record.numel), True, owned.rules[routed.record.expert]
            )
            holding.master = holding.master.to("cpu", copy=True)
            yield holding.allocate_state(owned.config), entry


def _is_main(holding: Holding, entry: Any) -> bool:
    """A replica id is (pipeline, tensor, data)."""
    return holding.speaks and not any(entry.replica_id[:2])


def _fragments(
    owned: RankState, holding: Holding, entry: Any, tensors: Mapping[str, Tensor], keys: Mapping[str, str]
) -> dict[str, dict[str, Any]]:
    """The entries of one holding, by the element at which each starts."""
    record, (_, start, stop) = holding.record, holding.share
    changes: dict[str, Any] = {"replica_id": (*entry.replica_id[:2], int(not holding.speaks))}
    if isinstance(entry, ShardedTensor):
        changes["dtype"] = torch.float32
    if stop - start == record.numel:
        return {"0": {name: replace(entry, key=keys[name], data=data, **changes) for name, data in tensors.items()}}

    parts = row_fragments(record.shape[0], owned.topology.dp_group(record).size())
    rows, width, axis = record.shape[0] // parts, record.numel // record.shape[0], entry.prepend_axis_num
    changes["local_shape"] = (rows, *record.shape[1:])
    changes["axis_fragmentations"] = _with(entry.axis_fragmentations, axis, entry.axis_fragmentations[axis] * parts)
    fragments = {}
    for index, element in enumerate(range(start, stop, rows * width)):
        changes["global_offset"] = _with(entry.global_offset, axis, entry.global_offset[axis] + element // width)
        fragments[str(element)] = {
            name: replace(entry, key=keys[name], data=data.narrow(0, index * rows, rows), **changes)
            for name, data in tensors.items()
        }
    return fragments


def _with(values: tuple[int, ...], index: int, value: int) -> tuple[int, ...]:
    return (*values[:index], value, *values[index + 1 :])


def _global_shape(entry: Any) -> list[int] | None:
    """Only of a tensor whose shape may change between save and load."""
    return list(entry.global_shape) if getattr(entry, "allow_shape_mismatch", False) else None


def _sum(counters: list[Counter[tuple[str, str]]]) -> Counter[tuple[str, str]]:
    total: Counter[tuple[str, str]] = Counter()
    for counter in counters:
        total.update(counter)  # `+` would drop sums that are zero or negative
    return total
