"""Tensors of the whole model, whatever the layout. Megatron's own sharded state dict says where each shard lies."""

import zlib
from dataclasses import replace

import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory

from mindspeed_muon.cli.train.model import model_states


def seeded(key, shape, label):
    return torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(f"{key} {label}".encode())))


def entries(models):
    values = nested_values(model_states(models, sharded=True))
    sharded = [entry for entry in values if isinstance(entry, ShardedTensor | ShardedTensorFactory)]
    return {entry.data: entry for entry in sharded if isinstance(entry.data, torch.nn.Parameter)}


def _built(entry, tensor):
    if isinstance(entry, ShardedTensor):
        return replace(entry, data=tensor, dtype=tensor.dtype)
    return replace(entry, data=tensor).build()


def _place(shard):
    prepended, rest = shard.global_offset[: shard.prepend_axis_num], shard.global_offset[shard.prepend_axis_num :]
    return (*prepended, *(slice(start, start + size) for start, size in zip(rest, shard.local_shape, strict=True)))


def local_part(entry, make_whole):
    """This rank's shard of `make_whole(key, shape)`."""

    def cut(shard):
        return make_whole(shard.key, shard.global_shape)[_place(shard)]

    built = _built(entry, entry.data.detach())
    parts = [cut(shard) for shard in built] if isinstance(built, list) else cut(built)
    return parts if isinstance(entry, ShardedTensor) else entry.merge_fn(parts)


def shards(entry, tensor):
    built = _built(entry, tensor.detach().to("cpu", torch.float32, copy=True))
    return [(s.key, s.global_shape, _place(s), s.data) for s in (built if isinstance(built, list) else [built])]


def assemble(all_shards):
    """Whole tensors by key. NaN marks what a rank does not hold. Copies must be bit-identical."""
    whole = {}
    for key, shape, where, data in all_shards:
        target = whole.setdefault(key, torch.full(shape, torch.nan))[where]
        both = ~target.isnan() & ~data.isnan()
        assert torch.equal(target[both], data[both]), f"the copies of {key} differ"
        target.copy_(torch.where(data.isnan(), target, data))
    return whole
