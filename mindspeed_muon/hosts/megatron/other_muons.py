"""Reading the state that another Muon saved: MindSpeed's in either format, and Megatron's from `torch_dist`."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mindspeed_muon.config.settings import UPDATE_SETTINGS
from mindspeed_muon.core.plan.balance import deal_back_and_forth
from mindspeed_muon.core.state import MASTER
from mindspeed_muon.hosts.megatron.settings import settings_in
from mindspeed_muon.hosts.megatron.sharded_loads import dictionaries
from mindspeed_muon.mcore.checkpoint.header import FORMAT_VERSION, KEY, START_AFRESH, CheckpointError, host_settings
from mindspeed_muon.mcore.checkpoint.rank_files import load_tensors
from mindspeed_muon.mcore.checkpoint.saved_shards import SavedShard
from mindspeed_muon.mcore.routing.router import ModelParameter
from mindspeed_muon.mcore.shards import RankState

_STATE_KEY = re.compile(
    r"(?:chained_\d+\.)*optimizer\.state\.(fp32_param|param|momentum_buffer|exp_avg|exp_avg_sq)\.(.+)"
)
_RESAVE = (
    f"save it once more under that Muon, as torch_dist and with --dist-ckpt-optim-fully-reshardable, or {START_AFRESH}"
)
_STEP_KEYS = ("step", "common_step")


class MegatronsMuon:
    name = "Megatron"

    def __init__(self, checkpoint: dict[str, Any]) -> None:
        self._checkpoint, self._args = checkpoint, checkpoint["args"]

    def refusal(self, cause: str) -> str:
        return f"{self.name}'s own Muon saved this in a form that we cannot read: {cause}"

    def sharded(self, keys: Sequence[str]) -> tuple[dict[str, Any], dict[str, dict[str, str]]]:
        stored: dict[str, dict[str, str]] = defaultdict(dict)
        if any("optimizer.distributed." in key and ".bucket_idx_" in key for key in keys):
            raise CheckpointError(f"{self.refusal('its Adam state lies in buckets that name no parameter')}; {_RESAVE}")
        for match in filter(None, map(_STATE_KEY.fullmatch, keys)):
            stored[match[2]][MASTER if match[1] == "param" else match[1]] = match[0]
        saved = self._checkpoint.get("optimizer", {})
        counts = [int(each[key]) for _, each in dictionaries(saved) for key in _STEP_KEYS if key in each]
        described: dict[str, Any] = {
            "steps": max(counts, default=self._checkpoint["iteration"]),
            "shape": None,
            "checksums": {},
        }
        return {**self.header(), "parameters": dict.fromkeys(stored, described)}, dict(stored)

    def by_name(self, owned: RankState, model_file: Path) -> dict[str, Any]:
        raise CheckpointError(f"{model_file}: {self.refusal('its torch format names no parameter')}; {_RESAVE}")

    def header(self) -> dict[str, Any]:
        args = self._args
        settings = {name: value for name, value in settings_in(args) if name in UPDATE_SETTINGS}
        settings.update(
            host_settings(args),
            tp_size=args.tensor_model_parallel_size,
            expert_tp_size=args.expert_tensor_parallel_size or args.tensor_model_parallel_size,
        )
        return {"version": FORMAT_VERSION, "steps": self._checkpoint["iteration"], "settings": settings}


class MindSpeedsMuon(MegatronsMuon):
    name = "MindSpeed"

    def by_name(self, owned: RankState, model_file: Path) -> dict[str, Any]:
        return {KEY: self.header(), "parameters": _read_torch(owned, model_file, self._checkpoint)}

    def header(self) -> dict[str, Any]:
        header = super().header()
        header["settings"]["scalar_optimizer"] = "adam"  # whatever its flag said
        return header


class _Place(NamedTuple):
    """Where a parameter's state lies: in whose file, in which group of all its optimizers, and how far into it."""

    owner: int
    group: int
    position: int


def _read_torch(owned: RankState, model_file: Path, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """`torch`: the files hold no names, so we work out which parameter MindSpeed dealt to which place."""
    args = checkpoint["args"]
    layer_wise = getattr(args, "use_layer_wise_distributed_optimizer", False)
    if layer_wise and args.context_parallel_size > 1:
        raise CheckpointError(
            f"{model_file}: under context parallelism MindSpeed's ranks overwrite each other's "
            f"layer_wise_optimizer files, so part of the state was never saved; {START_AFRESH}"
        )
    if layer_wise and not any(model_file.parent.parent.glob("*/layer_wise_optimizer_*.pt")):
        raise CheckpointError(
            f"{model_file.parent.parent} has no layer_wise_optimizer files. MindSpeed-LLM's own layer-wise Muon writes "
            f"none in the torch format, so its state was never saved; {START_AFRESH}"
        )
    saved_groups = _groups(checkpoint["optimizer"])
    places = _places(owned, [group for group, _, _ in saved_groups], args, layer_wise)
    files = {} if layer_wise else {model_file: saved_groups}
    parameters = {}
    for shard in owned.shards:
        place, spec = places[shard.parameter], shard.spec
        path = _owner_file(owned, model_file, spec.expert, place.owner) if layer_wise else model_file
        if path not in files:
            files[path] = _groups(load_tensors(path))
        try:
            group, state, masters = files[path][place.group]
            tensors = dict(state[group["params"][place.position]])
        except (IndexError, KeyError) as error:
            raise CheckpointError(f"{path} has no state for {spec.name}; {START_AFRESH}") from error
        steps = int(tensors.pop("step", group.get("step", checkpoint["iteration"])))
        if masters and len(masters) == len(group["params"]):
            tensors[MASTER] = masters[place.position].detach()
        _verify(shard.parameter, tensors, path)
        saved = SavedShard(shape=list(spec.shape), start=0, stop=spec.numel, steps=steps, tensors=tensors)
        parameters[spec.name] = [saved]
    return parameters


def _groups(saved: Any) -> list[tuple[dict[str, Any], dict[int, Any], list[torch.Tensor]]]:
    """Each group of each chained optimizer, with that optimizer's state and the group's masters."""
    groups = []
    for chained in saved if isinstance(saved, list) else [saved]:
        inner, masters = chained.get("optimizer", chained), chained.get("fp32_from_fp16_params")
        for index, group in enumerate(inner["param_groups"]):
            groups.append((group, inner["state"], masters[index] if masters else []))
    return groups


def _places(
    owned: RankState, groups: list[dict[str, Any]], args: Any, layer_wise: bool
) -> dict[ModelParameter, _Place]:
    numbers = {}
    for number, group in enumerate(groups):
        decoupled = not group["default_config"] and group["max_lr"] == args.decoupled_lr
        is_scalar = "optimizer" in group
        numbers[is_scalar, group["is_expert_parallel"], decoupled, group["wd_mult"], group["lr_mult"]] = number
    group_of = {}
    for parameter, key in owned.trainable.items():
        tagged = getattr(parameter.tensor, "is_embedding_or_output_parameter", False)
        decoupled = tagged and args.decoupled_lr is not None
        signature = (tagged or parameter.tensor.ndim != 2, key.is_expert_parallel, decoupled, key.wd_mult, key.lr_mult)
        if signature not in numbers:
            raise CheckpointError(
                f"MindSpeed's checkpoint has no group for {parameter.spec.name}; resume with the weight decay and "
                f"learning rate conditions that it was saved with, or {START_AFRESH}"
            )
        group_of[parameter] = numbers[signature]

    places = {}
    for expert in (False, True):
        members = sorted(
            (parameter for parameter in group_of if parameter.spec.expert == expert), key=group_of.__getitem__
        )
        sizes = [parameter.spec.numel for parameter in members]
        ranks = _replicas(owned, args, expert) if layer_wise else 1
        dealt = list(zip(members, deal_back_and_forth(sizes, ranks), strict=True))
        if layer_wise and max(_replicas(owned, args, False), _replicas(owned, args, True)) > 1:
            dealt.sort(key=lambda pair: pair[0].spec.numel)  # dealing also reorders each group
        taken: dict[tuple[int, int], int] = defaultdict(int)
        for parameter, owner in dealt:
            places[parameter] = _Place(owner, group_of[parameter], taken[owner, group_of[parameter]])
            taken[owner, group_of[parameter]] += 1
    return places


def _replicas(owned: RankState, args: Any, expert: bool) -> int:
    per_replica = owned.topology.expert_tp.size() * owned.topology.ep.size()
    return int(args.data_parallel_size * owned.topology.tp.size() // per_replica if expert else args.data_parallel_size)


def _owner_file(owned: RankState, model_file: Path, expert: bool, owner: int) -> Path:
    """Each rank wrote into the folder of its own model shard, under its dense data-parallel rank."""
    tp, expert_tp = owned.topology.tp, owned.topology.expert_tp
    ep = owned.topology.ep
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


def _verify(parameter: ModelParameter, tensors: dict[str, torch.Tensor], path: Path) -> None:
    """The files have no names, so we check that each master rounds to the loaded weight."""
    name, weight = parameter.spec.name, parameter.tensor.detach()
    for tensor in tensors.values():
        if tensor.shape != weight.shape:
            raise CheckpointError(f"{path} holds shape {tuple(tensor.shape)} where {name} has {tuple(weight.shape)}")
    if MASTER in tensors and not torch.equal(tensors[MASTER].bfloat16(), weight.bfloat16().cpu()):
        raise CheckpointError(f"{path} holds a master weight that does not belong to {name}; {START_AFRESH}")
