"""Putting the optimizer together: route, plan, take over the buckets, allocate."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from megatron.core.config_logger import has_config_logger_enabled, log_config_to_disk
from megatron.core.distributed import DistributedDataParallel

from mindspeed_muon.config import MuonConfig
from mindspeed_muon.core.agreement import failing_together, gather
from mindspeed_muon.core.balance import Replicas
from mindspeed_muon.core.device import require_syrk
from mindspeed_muon.core.ownership import Share, plan_ownership
from mindspeed_muon.core.rule import Rule
from mindspeed_muon.host_options import refuse_unsupported
from mindspeed_muon.mcore.buckets import WeightSync
from mindspeed_muon.mcore.holdings import Holding, RankState
from mindspeed_muon.mcore.optimizer import MuonOptimizer
from mindspeed_muon.mcore.parameter_groups import Condition, Grouping, GroupKey
from mindspeed_muon.mcore.qk_clip import LogitProbe, attention_layers, check_clippable, why_unmeasurable
from mindspeed_muon.mcore.report import print_report
from mindspeed_muon.mcore.routing import Routed, requests, route
from mindspeed_muon.mcore.topology import Topology
from mindspeed_muon.mcore.update import OwnedUpdate

_ATTRIBUTE = "muon_optimizer"


def build_optimizer(
    config: Any,
    model_chunks: Sequence[Any],
    muon: MuonConfig | None = None,
    *,
    no_weight_decay_cond: Condition | None = None,
    scale_lr_cond: Condition | None = None,
    lr_mult: float = 1.0,
) -> MuonOptimizer:
    """Muon in place of `get_megatron_optimizer`, for an `OptimizerConfig` and chunks wrapped in Megatron's DDP.

    Call it on all ranks. It is layer-wise if `muon.layer_wise` or Megatron's `use_distributed_optimizer` is set.
    """
    muon = muon or MuonConfig()
    with failing_together(ValueError):
        _check_chunks(model_chunks)
        ddp_config = model_chunks[0].ddp_config
        if config.use_distributed_optimizer or ddp_config.use_distributed_optimizer:
            muon = replace(muon, layer_wise=True)
        refuse_unsupported(muon, config, ddp_config)
    if has_config_logger_enabled(config):
        log_config_to_disk(config, {"config": config, "muon": muon}, prefix="MuonOptimizer")

    topology = Topology.current()
    device_type = torch.empty(0, device=torch.cuda.current_device()).device.type
    grouping = Grouping(config, muon, no_weight_decay_cond, scale_lr_cond, lr_mult)
    attention = attention_layers(model_chunks)
    with failing_together(ValueError):
        if muon.use_syrk:
            require_syrk(device_type)
        routed, used = route(model_chunks, muon, topology)
        trainable = {item: grouping.key(item) for item in routed if item.parameter.requires_grad}
        _check_parameters(list(trainable), model_chunks)
        if muon.qk_clip:
            check_clippable(attention)
    _check_requests(muon, used | ({"--qk-clip"} if attention else set()))
    _check_partners(list(trainable), topology)

    rules = [Rule.configured(muon, device_type, group.size()) for group in (topology.tp, topology.expert_tp)]
    replicas = topology.replicas if muon.layer_wise else Replicas.dense(1)
    plan = plan_ownership([item.record for item in trainable], lambda r: rules[r.expert].batcher.cost(r), replicas)
    syncs = []
    if muon.layer_wise:
        by_parameter = {item.parameter: shares for item, shares in zip(trainable, plan, strict=True)}
        syncs = [WeightSync(chunk, by_parameter, topology, muon.grad_sync == "reduce") for chunk in model_chunks]
    owned = RankState(muon, topology, trainable, [item for item in routed if item not in trainable], [], rules)
    owned.holdings = _hold(owned, plan)

    measured = (muon.qk_clip or muon.log_interval) and not why_unmeasurable(attention)
    probe = LogitProbe(attention if measured else {}, muon, topology.dp)
    update = OwnedUpdate(_groups(owned, grouping), muon, config, topology)
    optimizer = MuonOptimizer(update, config, owned, syncs, probe, model_chunks)
    for chunk in model_chunks:
        setattr(chunk, _ATTRIBUTE, optimizer)
    print_report(owned)
    return optimizer


def optimizer_of(chunk: object) -> MuonOptimizer | None:
    return getattr(chunk, _ATTRIBUTE, None)


def _check_chunks(chunks: Sequence[Any]) -> None:
    for chunk in chunks:
        if not isinstance(chunk, DistributedDataParallel):
            raise ValueError(
                f"Muon needs each model chunk wrapped in megatron.core's DistributedDataParallel, got {type(chunk)}"
            )
        if optimizer_of(chunk) is not None:
            raise ValueError("this model chunk already has a Muon optimizer; wrap the model in a new DDP for another")


def _check_parameters(trainable: Sequence[Routed], chunks: Sequence[Any]) -> None:
    in_buckets = {parameter for chunk in chunks for parameter in chunk.param_to_bucket_group}
    if changed := in_buckets ^ {item.parameter for item in trainable}:
        names = [name for chunk in chunks for name, parameter in chunk.named_parameters() if parameter in changed]
        raise ValueError(f"requires_grad changed after DDP wrapped the model: {names}; freeze before wrapping")
    for item in trainable:
        if item.parameter.dtype not in (torch.float32, torch.bfloat16):
            raise ValueError(f"{item.record.name} is {item.parameter.dtype}; Muon trains fp32 and bf16 parameters")


def _check_requests(muon: MuonConfig, used_here: set[str]) -> None:
    used = set().union(*gather(used_here))
    wanted = requests(muon) | ({"--qk-clip": "the model has no attention layer"} if muon.qk_clip else {})
    for request, meaning in wanted.items():
        if request not in used:
            raise ValueError(f"{request} matches nothing on any rank: {meaning}")


def _check_partners(trainable: Sequence[Routed], topology: Topology) -> None:
    """Each rank works the plan out alone, so the ranks of one stage must start from the same records."""
    digest = hashlib.sha256(repr([item.record for item in trainable]).encode()).hexdigest()
    differs = any([len(set(gather(digest, group))) > 1 for group in (topology.dp, topology.tp)])  # noqa: C419
    if any(gather(differs)):
        raise ValueError("the ranks of one pipeline stage must train parameters of the same names and shapes")


def _hold(owned: RankState, plan: Sequence[tuple[Share, ...]]) -> list[Holding]:
    holdings, layer_wise = [], owned.config.layer_wise
    for index, (item, shares) in enumerate(zip(owned.trainable, plan, strict=True)):
        group, rule = owned.topology.dp_group(item.record), owned.rules[item.record.expert]
        # Replicas take turns to speak, which spreads the work of norms and saves.
        speaks = layer_wise or index % group.size() == group.rank()
        mine = (share for share in shares if share.rank == (group.rank() if layer_wise else 0))
        holdings += [Holding(item, share, speaks, rule).allocate_state(owned.config) for share in mine]
    return holdings


def _groups(owned: RankState, grouping: Grouping) -> list[tuple[dict[str, Any], list[Holding]]]:
    """Empty groups stay, so that tensor-parallel partners go through theirs in one order."""
    logged = grouping.logged_keys()
    keys = [key for key in dict.fromkeys(owned.trainable.values()) if key not in logged] + logged
    held: dict[GroupKey, list[Holding]] = {key: [] for key in keys}
    for holding in owned.holdings:
        held[owned.trainable[holding.routed]].append(holding)
    return [(grouping.settings(key), held[key]) for key in keys]
