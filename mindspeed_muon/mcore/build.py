"""Putting the optimizer together: route, plan, take over the buckets, allocate."""

import gc
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from megatron.core.config_logger import has_config_logger_enabled, log_config_to_disk
from megatron.core.distributed import DistributedDataParallel

from mindspeed_muon.config import MuonConfig
from mindspeed_muon.config.recipes import COVERED
from mindspeed_muon.config.resolving import adjusted, with_recipes_part
from mindspeed_muon.config.spelling import flag
from mindspeed_muon.core.agreement import failing_together, gather
from mindspeed_muon.core.device import require_triton
from mindspeed_muon.core.plan.balance import Replicas
from mindspeed_muon.core.plan.ownership import plan_ownership
from mindspeed_muon.core.plan.specs import Blocks
from mindspeed_muon.core.plan.storage import Shard
from mindspeed_muon.core.rules import matrix_rule, scalar_rule
from mindspeed_muon.mcore.buckets.gathers import HostWeightSync
from mindspeed_muon.mcore.buckets.owners import WeightSync
from mindspeed_muon.mcore.buckets.slices import slices_of, slicing_groups, why_not_sliced
from mindspeed_muon.mcore.channels import ranks_of
from mindspeed_muon.mcore.checkpoint.header import host_settings
from mindspeed_muon.mcore.host import Host
from mindspeed_muon.mcore.inner_optimizer import InnerOptimizer
from mindspeed_muon.mcore.optimizer import MuonOptimizer, Parts
from mindspeed_muon.mcore.parameter_groups import Grouping, Overrides, hide_decisions, is_qk_norm, show_decisions
from mindspeed_muon.mcore.qk_clip.clip import LogitProbe
from mindspeed_muon.mcore.quantized import QuantizedWeights, check_buffers
from mindspeed_muon.mcore.routing.doubts import why_not_routed
from mindspeed_muon.mcore.routing.router import ModelParameter, Router
from mindspeed_muon.mcore.shards import RankState
from mindspeed_muon.mcore.topology import Topology
from mindspeed_muon.notices import notify

_ATTRIBUTE = "muon_optimizer"


def build(
    host: Host, config: Any, chunks: Sequence[Any], muon: MuonConfig, topology: Topology, overrides: Overrides
) -> MuonOptimizer:
    device_type = torch.empty(0, device=torch.cuda.current_device()).device.type
    for name in ("use_syrk", "fused_kernels"):
        if getattr(muon, name):
            with failing_together(ValueError):
                require_triton(flag(name), device_type)
    with failing_together(ValueError):
        if any(optimizer_of(chunk) is not None for chunk in chunks):
            raise ValueError("this model chunk already has a Muon optimizer; wrap the model in a new DDP for another")

    @_without_garbage_collection()
    def make_parts(muon: MuonConfig, kept_rules: Mapping[str, bool], make_room: Callable[[], None]) -> Parts:
        try:
            owned, grouping, probe = examine(host, config, chunks, muon, topology, overrides, device_type, kept_rules)
        except ValueError as error:
            error.args = (with_recipes_part(str(error), muon),)
            raise
        make_room()
        _open_channels(owned, device_type)
        syncs = _take_slices(owned, chunks) if owned.config.is_sliced else _deal_parameters(owned, chunks)
        inner = InnerOptimizer(owned, _own_shards(owned), grouping)
        return Parts(inner, owned, grouping, syncs, QuantizedWeights(owned, chunks, device_type), probe)

    optimizer = MuonOptimizer(config, chunks, muon, make_parts)
    if has_config_logger_enabled(config):
        log_config_to_disk(config, {"config": config, "muon": optimizer.owned.config}, prefix="MuonOptimizer")
    for chunk in chunks:
        setattr(chunk, _ATTRIBUTE, optimizer)
    return optimizer


def examine(
    host: Host,
    config: Any,
    chunks: Sequence[Any],
    muon: MuonConfig,
    topology: Topology,
    overrides: Overrides,
    device_type: str,
    kept_rules: Mapping[str, bool] | None = None,
) -> tuple[RankState, Grouping, LogitProbe]:
    """Every choice and every refusal that the model decides. It allocates no state, so `plan` can run it too."""
    if muon.qk_clip and muon.is_from_recipe("qk_clip") and not _can_use_qk_clip(host, chunks):
        muon = adjusted(muon, qk_clip=False)
    with failing_together(ValueError):
        _check_chunks(chunks)
        if config.use_distributed_optimizer or chunks[0].ddp_config.use_distributed_optimizer:
            muon = adjusted(muon, layer_wise=True)
        host.check(muon, config, chunks[0].ddp_config, chunks[0].config)
        width = float(chunks[0].config.mup_width_mult) if getattr(chunks[0].config, "use_mup", False) else None
        grouping = Grouping(config, muon, overrides, host.scheduler_applies_lr_mult, dict(kept_rules or {}), width)
        router = Router(muon, host.layouts, topology, grouping.declared_muon, grouping.kept_rules)
        hide_decisions(chunks)
        parameters = router.route(chunks)
        show_decisions(parameters)
        trainable = {parameter: grouping.key(parameter) for parameter in parameters if parameter.tensor.requires_grad}
        _check_parameters(list(trainable), chunks)
        probe = LogitProbe(host.layouts.attentions(chunks), muon, topology, host.kernel_maxima)

    if muon.is_sliced and (reason := why_not_sliced(chunks, list(trainable), topology, host.buckets)):
        muon = adjusted(muon, grad_sync="reduce")
        notice = f"--muon-grad-sync is reduce, because {reason}"
        try:
            host.check(muon, config, chunks[0].ddp_config, chunks[0].config)
        except ValueError as error:
            raise ValueError(f"{notice}. Therefore {error}") from None
        notify(notice)
    with failing_together(ValueError):
        check_buffers(list(trainable), chunks, muon.is_sliced)

    dense, expert = (matrix_rule(muon, device_type, group.size()) for group in (topology.tp, topology.expert_tp))
    frozen = [parameter for parameter in parameters if parameter not in trainable]
    scalar = scalar_rule(muon, device_type, host.adam(config))
    groups = slicing_groups(chunks, topology) if muon.is_sliced else (topology.dp, topology.expert_dp)
    owned = RankState(
        muon,
        host,
        topology,
        trainable,
        frozen,
        (dense, expert),
        scalar,
        groups,
        host_settings(config),
        grouping.kept_rules,
    )
    _check_requests(owned, router, grouping, has_attention=bool(probe.attentions))
    _check_partners(owned)
    owned.doubt = why_not_routed(trainable)
    return owned, grouping, probe


def optimizer_of(chunk: object) -> MuonOptimizer | None:
    return getattr(chunk, _ATTRIBUTE, None)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Planning makes many small objects and no garbage, and each collection would walk the whole model."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _open_channels(owned: RankState, device_type: str) -> None:
    sides = {parameter.spec.expert for parameter in owned.trainable}
    is_sliced, joins_shards = owned.config.is_sliced, owned.config.tp_mode != "blockwise"
    tp_groups = owned.topology.tp, owned.topology.expert_tp
    owned.ranks = [ranks_of(g, is_sliced and side in sides, device_type) for side, g in enumerate(owned.groups)]
    owned.tp_ranks = [ranks_of(g, joins_shards and side in sides, device_type) for side, g in enumerate(tp_groups)]


def _take_slices(owned: RankState, chunks: Sequence[Any]) -> Sequence[WeightSync | HostWeightSync]:
    slices = slices_of(chunks)
    owned.storage = {parameter: slices[parameter.tensor] for parameter in owned.trainable}
    return [HostWeightSync(chunk, owned.host.buckets) for chunk in chunks]


def _deal_parameters(owned: RankState, chunks: Sequence[Any]) -> Sequence[WeightSync | HostWeightSync]:
    muon, topology = owned.config, owned.topology
    plan = plan_ownership(
        [parameter.spec for parameter in owned.trainable],
        lambda spec: owned.matrix_rules[spec.expert].batcher.cost(spec),
        topology.replicas(topology.dp.rank(), topology.expert_dp.rank()) if muon.layer_wise else Replicas.dense(1),
    )
    owned.storage = dict(zip(owned.trainable, plan, strict=True))
    by_tensor = {parameter.tensor: storage for parameter, storage in owned.storage.items()}
    reduces = muon.grad_sync == "reduce"
    return [WeightSync(chunk, by_tensor, topology, reduces, owned.host.buckets) for chunk in chunks if muon.layer_wise]


def _own_shards(owned: RankState) -> dict[ModelParameter, tuple[Shard, bool]]:
    shards, layer_wise = dict[ModelParameter, tuple[Shard, bool]](), owned.config.layer_wise
    for index, (parameter, storage) in enumerate(owned.storage.items()):
        group = owned.groups[parameter.spec.expert]
        # Replicas take turns to be the main one, which spreads the work of norms and saves.
        is_main = owned.is_first_instance(parameter.spec) if layer_wise else index % group.size() == group.rank()
        rank = group.rank() if layer_wise else 0
        for shard in storage:
            if shard.rank == rank:
                shards[parameter] = shard, is_main
    return shards


def _can_use_qk_clip(host: Host, chunks: Sequence[Any]) -> bool:
    with failing_together(ValueError):
        can_here = any(not layer.normalizes_heads() for layer in host.layouts.attentions(chunks))
    return any(gather(can_here))


def _check_chunks(chunks: Sequence[Any]) -> None:
    for chunk in chunks:
        if not isinstance(chunk, DistributedDataParallel):
            raise ValueError(
                f"Muon needs each model chunk wrapped in megatron.core's DistributedDataParallel, got {type(chunk)}"
            )


def _check_parameters(trainable: Sequence[ModelParameter], chunks: Sequence[Any]) -> None:
    in_buckets = {parameter for chunk in chunks for parameter in chunk.param_to_bucket_group}
    if changed := in_buckets ^ {parameter.tensor for parameter in trainable}:
        names = [name for chunk in chunks for name, parameter in chunk.named_parameters() if parameter in changed]
        raise ValueError(f"requires_grad changed after DDP wrapped the model: {names}; freeze before wrapping")
    for parameter in trainable:
        if parameter.tensor.dtype not in (torch.float32, torch.bfloat16):
            raise ValueError(f"{parameter.spec.name} is {parameter.tensor.dtype}; Muon trains fp32 and bf16 parameters")


def _check_requests(owned: RankState, router: Router, grouping: Grouping, has_attention: bool) -> None:
    muon, found = owned.config, {"--qk-clip": has_attention, "--muon-mup-rate": grouping.takes_mups_rate}
    found["--apply-wd-to-qk-layernorm"] = any(is_qk_norm(parameter.placed) for parameter in owned.trainable)
    used = set().union(*gather(router.used | {flag for flag, is_found in found.items() if is_found}))
    wanted = router.requests() | ({"--qk-clip": "the model has no attention layer"} if muon.qk_clip else {})
    # After a switch from Adam it is on though nobody typed it, and must then give way to a later --muon-lr.
    if muon.mup_rate and (muon.recipe or "mup_rate" in muon.given):
        wanted["--muon-mup-rate"] = "it needs --use-mup, the spectral scale, and no --muon-lr"
    owned.skipped = [name for name in COVERED if muon.is_from_recipe(name) and flag(name) in wanted.keys() - used]
    for request, meaning in wanted.items():
        if request not in used and request not in map(flag, owned.skipped):
            raise ValueError(f"{request} matches nothing on any rank: {meaning}")
    # These flags are harmless when unused, so they do not stop the run.
    harmless = {"--apply-wd-to-qk-layernorm": muon.apply_wd_to_qk_layernorm, "--muon-no-split-qkv": not muon.split_qkv}
    for request, is_given in harmless.items():
        if is_given and request not in used:
            notify(f"{request} changes nothing: the model has no such trainable weight")


def _check_partners(owned: RankState) -> None:
    """Each rank works the plan out alone, so the ranks of one stage must start from the same parameters."""

    @cache
    def matrices(blocks: tuple[Blocks, ...], tp_axis: int | None, expert: bool) -> str:
        return repr([(each.count, owned.matrix_rules[expert].batcher.kind(each, tp_axis)) for each in blocks])

    described = [
        {**vars(spec), "blocks": matrices(spec.blocks, spec.tp_axis, spec.expert)}
        for spec in (parameter.spec for parameter in owned.trainable)
    ]
    digest = hashlib.sha256(repr(described).encode()).hexdigest()
    digests = [gather(digest, group) for group in (owned.topology.dp, owned.topology.tp)]
    if any(gather(any(len(set(each)) > 1 for each in digests))):
        raise ValueError("the ranks of one pipeline stage must train parameters of the same names and shapes")
