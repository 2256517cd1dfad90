"""Putting the optimizer together: route, plan, take over the buckets, allocate."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from megatron.core.config_logger import has_config_logger_enabled, log_config_to_disk
from megatron.core.distributed import DistributedDataParallel

from mindspeed_muon.config import MuonConfig
from mindspeed_muon.core.agreement import failing_together
from mindspeed_muon.core.balance import Replicas
from mindspeed_muon.core.batching import Batcher
from mindspeed_muon.core.ownership import Share, plan_ownership
from mindspeed_muon.host_options import refuse_unsupported
from mindspeed_muon.mcore.buckets import WeightSync
from mindspeed_muon.mcore.holdings import Holding, RankState
from mindspeed_muon.mcore.optimizer import MuonOptimizer
from mindspeed_muon.mcore.parameter_groups import Condition, Grouping, GroupKey
from mindspeed_muon.mcore.report import print_report
from mindspeed_muon.mcore.routing import Routed, route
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
    grouping = Grouping(config, muon.apply_wd_to_qk_layernorm, no_weight_decay_cond, scale_lr_cond, lr_mult)
    with failing_together(ValueError):
        routed = route(model_chunks, muon, topology)
        trainable = {item: grouping.key(item) for item in routed if item.parameter.requires_grad}
        _check_parameters(list(trainable), model_chunks)

    plan = _plan(list(trainable), muon, topology)
    syncs = []
    if muon.layer_wise:
        by_parameter = {item.parameter: shares for item, shares in plan.items()}
        syncs = [WeightSync(chunk, by_parameter, topology, muon.grad_sync == "reduce") for chunk in model_chunks]
    frozen = [item for item in routed if item not in trainable]
    owned = RankState(muon, topology, trainable, frozen, _hold(plan, muon, topology))

    update = OwnedUpdate(_groups(owned, grouping), muon, config, topology)
    optimizer = MuonOptimizer(update, config, owned, syncs, model_chunks)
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


def _plan(trainable: Sequence[Routed], muon: MuonConfig, topology: Topology) -> dict[Routed, tuple[Share, ...]]:
    if not trainable:
        return {}
    device_type = trainable[0].parameter.device.type
    batchers = [Batcher.configured(muon, device_type, group.size()) for group in (topology.tp, topology.expert_tp)]
    replicas = topology.replicas if muon.layer_wise else Replicas.dense(1)
    plan = plan_ownership([item.record for item in trainable], lambda r: batchers[r.expert].cost(r), replicas)
    return dict(zip(trainable, plan, strict=True))


def _hold(plan: dict[Routed, tuple[Share, ...]], muon: MuonConfig, topology: Topology) -> list[Holding]:
    holdings = []
    for index, (item, shares) in enumerate(plan.items()):
        group = topology.dp_group(item.record)
        # Replicas take turns to speak, which spreads the work of norms and saves.
        speaks = muon.layer_wise or index % group.size() == group.rank()
        rank = group.rank() if muon.layer_wise else 0
        holdings += [Holding(item, share, speaks).allocate_state(muon) for share in shares if share.rank == rank]
    return holdings


def _groups(owned: RankState, grouping: Grouping) -> list[tuple[dict[str, Any], list[Holding]]]:
    """Empty groups stay, so that tensor-parallel partners go through theirs in one order."""
    logged = grouping.logged_keys()
    keys = [key for key in dict.fromkeys(owned.trainable.values()) if key not in logged] + logged
    held: dict[GroupKey, list[Holding]] = {key: [] for key in keys}
    for holding in owned.holdings:
        held[owned.trainable[holding.routed]].append(holding)
    return [(grouping.settings(key), held[key]) for key in keys]
