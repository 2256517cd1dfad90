"""Reading the state that MindSpeed's own Muon saved, in either format."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.dict_utils import nested_items_iter

from mindspeed_muon.config import destination
from mindspeed_muon.core.balance import deal_back_and_forth
from mindspeed_muon.mcore.checkpoint.header import FORMAT_VERSION, KEY, RULE_FIELDS, START_AFRESH, CheckpointError
from mindspeed_muon.mcore.checkpoint.local import Piece
from mindspeed_muon.mcore.checkpoint.rank_files import load_tensors
from mindspeed_muon.mcore.holdings import MASTER, RankState
from mindspeed_muon.mcore.routing import Routed

_STATE_KEY = re.compile(r"(?:chained_\d+\.)?optimizer\.state\.(fp32_param|momentum_buffer|exp_avg|exp_avg_sq)\.(.+)")
_STEP_KEYS = ("step", "common_step")


def wrote(checkpoint: dict[str, Any]) -> bool:
    state = checkpoint.get("optimizer")
    ours = isinstance(state, dict) and KEY in state
    return not ours and getattr(checkpoint.get("args"), "optimizer", None) in ("muon", "dist_muon")


def _header(checkpoint: dict[str, Any]) -> dict[str, Any]:
    args = checkpoint["args"]
    settings = {name: getattr(args, destination(name)) for name in RULE_FIELDS if hasattr(args, destination(name))}
    settings.update(
        scalar_optimizer="adam",  # whatever its flag said
        tp_mode=getattr(args, "muon_tp_mode", "blockwise"),
        tp_size=args.tensor_model_parallel_size,
        expert_tp_size=args.expert_tensor_parallel_size or args.tensor_model_parallel_size,
    )
    return {"version": FORMAT_VERSION, "steps": checkpoint["iteration"], "settings": settings}


def stored_keys(keys: Iterable[str]) -> dict[str, dict[str, str]]:
    """`torch_dist`: for each key of the model, the checkpoint's key of each kind of state."""
    stored: dict[str, dict[str, str]] = defaultdict(dict)
    for match in filter(None, map(_STATE_KEY.fullmatch, keys)):
        stored[match[2]][match[1]] = match[0]
    return dict(stored)


def sharded_header(checkpoint: dict[str, Any], model_keys: Iterable[str]) -> dict[str, Any]:
    counts = [int(value) for _, key, value in nested_items_iter(checkpoint["optimizer"]) if key in _STEP_KEYS]
    described: dict[str, Any] = {"steps": max(counts, default=checkpoint["iteration"]), "shape": None, "checksums": {}}
    return {**_header(checkpoint), "parameters": dict.fromkeys(model_keys, described)}


class _Place(NamedTuple):
    """Where a parameter's state lies: in whose file, in which group of all its optimizers, and how far into it."""

    owner: int
    group: int
    position: int


def read_torch(owned: RankState, model_file: Path, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """`torch`: the files hold no names, so we work out which parameter MindSpeed dealt to which place."""
    args = checkpoint["args"]
    layer_wise = getattr(args, "use_layer_wise_distributed_optimizer", False)
    if layer_wise and args.context_parallel_size > 1:
        raise CheckpointError(
            f"{model_file}: under context parallelism MindSpeed's ranks overwrite each other's "
            f"layer_wise_optimizer files, so part of the state was never saved; {START_AFRESH}"
        )
    saved_groups = _groups(checkpoint["optimizer"])
    places = _places(owned, [group for group, _, _ in saved_groups], args, layer_wise)
    files = {} if layer_wise else {model_file: saved_groups}
    parameters = {}
    for holding in owned.holdings:
        place, record = places[holding.routed], holding.record
        path = _owner_file(owned, model_file, record.expert, place.owner) if layer_wise else model_file
        if path not in files:
            files[path] = _groups(load_tensors(path))
        try:
            group, state, masters = files[path][place.group]
            tensors = dict(state[group["params"][place.position]])
        except (IndexError, KeyError) as error:
            raise CheckpointError(f"{path} has no state for {record.name}; {START_AFRESH}") from error
        steps = int(tensors.pop("step", group.get("step", checkpoint["iteration"])))
        if masters and len(masters) == len(group["params"]):
            tensors[MASTER] = masters[place.position].detach()
        _verify(holding.routed, tensors, path)
        piece = Piece(shape=list(record.shape), start=0, stop=record.numel, steps=steps, tensors=tensors)
        parameters[record.name] = [piece]
    return {KEY: _header(checkpoint), "parameters": parameters}


def _groups(saved: Any) -> list[tuple[dict[str, Any], dict[int, Any], list[torch.Tensor]]]:
    """Each group of each chained optimizer, with that optimizer's state and the group's masters."""
    groups = []
    for chained in saved if isinstance(saved, list) else [saved]:
        inner, masters = chained.get("optimizer", chained), chained.get("fp32_from_fp16_params")
        for index, group in enumerate(inner["param_groups"]):
            groups.append((group, inner["state"], masters[index] if masters else []))
    return groups


def _places(owned: RankState, groups: list[dict[str, Any]], args: Any, layer_wise: bool) -> dict[Routed, _Place]:
    numbers = {}
    for number, group in enumerate(groups):
        decoupled = not group["default_config"] and group["max_lr"] == args.decoupled_lr
        is_scalar = "optimizer" in group
        numbers[is_scalar, group["is_expert_parallel"], decoupled, group["wd_mult"], group["lr_mult"]] = number
    group_of = {}
    for routed, key in owned.trainable.items():
        tagged = getattr(routed.parameter, "is_embedding_or_output_parameter", False)
        decoupled = tagged and args.decoupled_lr is not None
        signature = (tagged or routed.parameter.ndim != 2, key.is_expert_parallel, decoupled, key.wd_mult, key.lr_mult)
        if signature not in numbers:
            raise CheckpointError(
                f"MindSpeed's checkpoint has no group for {routed.record.name}; resume with the weight decay and "
                f"learning rate conditions that it was saved with, or {START_AFRESH}"
            )
        group_of[routed] = numbers[signature]

    places = {}
    for expert in (False, True):
        members = sorted((routed for routed in group_of if routed.record.expert == expert), key=group_of.__getitem__)
        sizes = [routed.record.numel for routed in members]
        ranks = _replicas(owned, args, expert) if layer_wise else 1
        dealt = list(zip(members, deal_back_and_forth(sizes, ranks), strict=True))
        if layer_wise and max(_replicas(owned, args, False), _replicas(owned, args, True)) > 1:
            dealt.sort(key=lambda pair: pair[0].record.numel)  # dealing also reorders each group
        taken: dict[tuple[int, int], int] = defaultdict(int)
        for routed, owner in dealt:
            places[routed] = _Place(owner, group_of[routed], taken[owner, group_of[routed]])
            taken[owner, group_of[routed]] += 1
    return places


def _replicas(owned: RankState, args: Any, expert: bool) -> int:
    per_replica = owned.topology.expert_tp.size() * parallel_state.get_expert_model_parallel_world_size()
    return int(args.data_parallel_size * owned.topology.tp.size() // per_replica if expert else args.data_parallel_size)


def _owner_file(owned: RankState, model_file: Path, expert: bool, owner: int) -> Path:
    """Each rank wrote into the folder of its own model shard, under its dense data-parallel rank."""
    tp, expert_tp = owned.topology.tp, owned.topology.expert_tp
    ep = parallel_state.get_expert_model_parallel_group()
    if expert:
        rank_in_stage = expert_tp.rank() + expert_tp.size() * (ep.rank() + ep.size() * owner)
    else:
        rank_in_stage = tp.rank() + tp.size() * owner
    dp_rank, tp_rank = divmod(rank_in_stage, tp.size())
    folder = model_file.parent.name.split("_")  # mp_rank_TP[_PP][_EP]
    folder[2] = f"{tp_rank:02d}"
    if ep.size() > 1:
        folder[-1] = f"{rank_in_stage // expert_tp.size() % ep.size():03d}"
    return model_file.parent.parent / "_".join(folder) / f"layer_wise_optimizer_{dp_rank}.pt"


def _verify(routed: Routed, tensors: dict[str, torch.Tensor], path: Path) -> None:
    """With no names to go by, a master that rounds to the loaded weight is our proof of the right parameter."""
    name, weight = routed.record.name, routed.parameter.detach()
    for tensor in tensors.values():
        if tensor.shape != weight.shape:
            raise CheckpointError(f"{path} holds shape {tuple(tensor.shape)} where {name} has {tuple(weight.shape)}")
    if MASTER in tensors and not torch.equal(tensors[MASTER].bfloat16(), weight.bfloat16().cpu()):
        raise CheckpointError(f"{path} holds a master weight that does not belong to {name}; {START_AFRESH}")
