"""The matrices of a fused weight, as a flag, the model or a newer Megatron declares them."""

from dataclasses import replace
from typing import Any

import torch.distributed as dist

from mindspeed_muon.config.values import integer_from
from mindspeed_muon.core.plan import specs
from mindspeed_muon.core.plan.specs import Blocks
from mindspeed_muon.mcore.routing.layouts import Wants, grouped_blocks
from mindspeed_muon.mcore.routing.placed import PlacedParameter


def declared_blocks(placed: PlacedParameter, fused: Blocks) -> tuple[Blocks, ...]:
    """`muon_blocks` lists the outputs of each matrix in this rank's shard. The pattern may repeat."""
    parts: Any = getattr(placed.tensor, "muon_blocks", None)
    if parts is None:
        return ()
    repeats, rest = divmod(fused.outputs, sum(parts)) if _are_sizes(parts) else (0, 1)
    if rest or (repeats > 1 and fused.input_first):
        raise ValueError(
            f"{placed.global_name} has muon_blocks = {parts!r}; give a list of positive integers whose sum "
            f"{'is' if fused.input_first else 'divides'} its {fused.outputs} outputs on this rank"
        )
    return _cut(fused, repeats, list(map(int, parts)))


def flagged_blocks(placed: PlacedParameter, fused: Blocks, word: str, shards: int) -> tuple[Blocks, ...]:
    """A word of --muon-blocks describes the whole weight, so that it means the same at every TP size.

    TP cuts the outputs into `shards`. Each shard has whole groups, or without groups a part of every matrix.
    """
    listed, _, given = word.rpartition("=")[2].partition("/")
    rows, groups = [int(each) for each in listed.split(",")], int(given or shards)
    if sum(rows) != fused.outputs * shards:
        fault = f"the rows must add up to its {fused.outputs * shards} outputs over all tensor-parallel ranks"
    elif groups % shards or any(each % groups for each in rows):
        fault = f"its {shards} tensor-parallel shards and {groups} groups cannot share those rows out evenly"
    elif groups > shards and fused.input_first:
        fault = "it is stored with its inputs first, and cannot be cut in groups"
    else:
        return _cut(fused, groups // shards, [each // groups for each in rows])
    raise ValueError(f"--muon-blocks {word!r} does not fit {placed.global_name}: {fault}")


def qkv_blocks(
    placed: PlacedParameter, fused: Blocks, wants: Wants, shards: int, tp: dist.ProcessGroup | None
) -> tuple[Blocks, ...]:
    """As Megatron's own Muon reads `qkv_layout`, or else `is_qkv` with `qkv_split_shapes`. TP makes `shards` of it."""
    layout, attribute = getattr(placed.tensor, "qkv_layout", None), "qkv_layout"
    if layout is None and placed.has("is_qkv"):
        layout, attribute = getattr(placed.tensor, "qkv_split_shapes", None) or _configs_split(placed), "is_qkv"
    if layout is None:
        return ()
    is_latent = getattr(layout, "is_mla", False)
    by_part = wants("split_mla" if is_latent else "split_qkv")
    per_head = (by_part or is_latent) and wants("split_per_head")
    if not (by_part or per_head):
        return (fused,)
    parts: Any = getattr(layout, "per_head_split_shapes" if per_head else "projection_split_shapes", layout)
    groups, rest = divmod(fused.outputs * shards, sum(parts)) if _are_sizes(parts) else (1, 1)
    is_even = groups % shards == 0 or shards % groups == 0
    if rest or not is_even or len(placed.shape) != 2 or fused.input_first:
        if not placed.tensor.requires_grad:
            return (fused,)
        raise ValueError(
            f"{placed.global_name} sets {attribute} with groups of {parts!r} rows, which do not fill its {shards} "
            f"shards of shape {placed.shape} evenly; correct that attribute, or delete it"
        )
    return grouped_blocks(placed, fused, groups, list(parts) if by_part else [sum(parts)], shards, per_head, tp)


def _configs_split(placed: PlacedParameter) -> list[int] | None:
    """The rows of Q, K and V from the config. None for `linear_qkv`, which `Layouts` splits."""
    if placed.layer == "linear_qkv":
        return None
    model = placed.config
    gated = getattr(model, "attention_output_gate", False)
    return specs.qkv_parts(model.num_attention_heads // model.num_query_groups, model.kv_channels, gated=gated)


def _are_sizes(parts: object) -> bool:
    return isinstance(parts, list | tuple) and bool(parts) and all(map(integer_from(1).accepts, parts))


def _cut(fused: Blocks, repeats: int, parts: list[int]) -> tuple[Blocks, ...]:
    blocks = specs.interleaved_blocks(repeats, parts, fused.inputs)
    return tuple(replace(each, count=fused.count, input_first=fused.input_first) for each in blocks)
