"""A Triton kernel for each head's largest attention logit. The scores never leave the chip."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE, _DEPTH = 128, 64


@triton.jit
def _largest_logits(  # type: ignore[no-untyped-def]
    query,
    key,
    earliest,
    result,
    tokens,
    heads,
    heads_per_group,
    query_token,
    query_sample,
    query_head,
    key_token,
    key_sample,
    key_head,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
):
    tiles = tl.cdiv(tokens, TILE)
    tile, sequence = tl.program_id(0) % tiles, (tl.program_id(0) // tiles).to(tl.int64)
    sample, head = sequence // heads, sequence % heads
    rows = tile * TILE + tl.arange(0, TILE)
    query += sample * query_sample + head * query_head + rows[:, None].to(tl.int64) * query_token
    key += sample * key_sample + head // heads_per_group * key_head
    first = tl.load(earliest + rows, mask=rows < tokens, other=tokens).to(tl.int32)
    largest = tl.full((TILE,), float("-inf"), tl.float32)
    for start in range(tl.maximum(tl.min(first), 0) // TILE * TILE, (tile + 1) * TILE, TILE):
        columns = (start + tl.arange(0, TILE))[None, :]
        scores = tl.zeros((TILE, TILE), tl.float32)
        for offset in tl.static_range(0, SIZE, DEPTH):
            depth = offset + tl.arange(0, DEPTH)
            q = tl.load(query + depth[None, :], mask=(rows[:, None] < tokens) & (depth[None, :] < SIZE), other=0.0)
            k_places = key + columns.to(tl.int64) * key_token + depth[:, None]
            k = tl.load(k_places, mask=(columns < tokens) & (depth[:, None] < SIZE), other=0.0)
            scores = tl.dot(q, k, scores, input_precision="ieee")
        is_seen = (columns <= rows[:, None]) & (columns >= first[:, None]) & (rows[:, None] < tokens)
        largest = tl.maximum(largest, tl.max(tl.where(is_seen, scores, float("-inf")), 1))
    tl.store(result + tl.program_id(0), tl.max(largest))


def largest_logits(query: Tensor, key: Tensor, earliest: Tensor) -> Tensor:
    """As `attention_logits.largest_logits`. Each token sees from its `earliest` up to itself."""
    query, key = (each if each.stride(3) == 1 else each.contiguous() for each in (query, key))
    tokens, batch, heads, size = query.shape
    tile = _TILE if query.itemsize == 2 and size <= 192 else _TILE // 4  # what fits in shared memory
    result = query.new_empty(batch, heads, triton.cdiv(tokens, tile), dtype=torch.float32)
    sizes, strides = (tokens, heads, heads // key.shape[2]), (*query.stride()[:3], *key.stride()[:3])
    _largest_logits[(result.numel(),)](query, key, earliest, result, *sizes, *strides, size, tile, _DEPTH, num_stages=2)
    return result.amax((0, 2))
