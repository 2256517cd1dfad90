"""A Triton kernel for batched products that are known to be symmetric.

It computes the tiles of one triangle, applies `beta * addend + alpha * product` before it rounds, and writes each
tile twice. Import this module only where Triton is installed.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mindspeed_muon.core.device import cuda_allows_tf32


@triton.jit
def _symmetric_product(  # type: ignore[no-untyped-def]
    left,
    right,
    addend,
    result,
    size,
    inner,
    left_batch,
    left_row,
    left_inner,
    right_batch,
    right_inner,
    right_column,
    alpha,
    beta,
    HAS_ADDEND: tl.constexpr,
    PRECISION: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
):
    tiles = tl.cdiv(size, TILE)
    per_matrix = tiles * (tiles + 1) // 2
    matrix = (tl.program_id(0) // per_matrix).to(tl.int64)  # a batch may hold more than 2**31 elements
    # The triangle folds into a rectangle of `tiles + 1` columns: row r, followed by row `tiles - 1 - r`.
    place = tl.program_id(0) % per_matrix
    fold, along = place // (tiles + 1), place % (tiles + 1)
    tile_row = tl.where(along <= fold, fold, tiles - 1 - fold)
    tile_column = tl.where(along <= fold, along, along - fold - 1)
    rows = (tile_row * TILE + tl.arange(0, TILE)).to(tl.int64)[:, None]
    columns = (tile_column * TILE + tl.arange(0, TILE)).to(tl.int64)[None, :]

    depth = tl.arange(0, DEPTH).to(tl.int64)
    left += matrix * left_batch + rows * left_row + depth[None, :] * left_inner
    right += matrix * right_batch + columns * right_column + depth[:, None] * right_inner
    total = tl.zeros((TILE, TILE), dtype=tl.float32)
    for start in range(0, inner, DEPTH):
        is_within = tl.arange(0, DEPTH) < inner - start
        a = tl.load(left, mask=(rows < size) & is_within[None, :], other=0.0)
        b = tl.load(right, mask=is_within[:, None] & (columns < size), other=0.0)
        total = tl.dot(a, b, total, input_precision=PRECISION)
        left += DEPTH * left_inner
        right += DEPTH * right_inner

    base, inside = matrix * size * size, (rows < size) & (columns < size)
    if HAS_ADDEND:
        added = tl.load(addend + base + rows * size + columns, mask=inside, other=0.0)
        total = alpha * total + beta * added.to(tl.float32)
    rounded = total.to(result.dtype.element_ty)
    # A mask along the diagonal would keep every store to one element, so that tile is mirrored in place instead.
    if tile_row == tile_column:
        tl.store(result + base + rows * size + columns, tl.where(columns <= rows, rounded, rounded.T), mask=inside)
    else:
        tl.store(result + base + rows * size + columns, rounded, mask=inside)
        tl.store(result + base + columns * size + rows, rounded, mask=inside)


def symmetric_product(
    left: Tensor, right: Tensor, addend: Tensor | None = None, beta: float = 1, alpha: float = 1
) -> Tensor:
    """As `symmetric.symmetric_product`. Tile sizes follow from shape and dtype: autotuning goes by timings."""
    count, size, inner = left.shape
    result = left.new_empty(count, size, size)
    tile = 128 if size >= 512 and left.dtype != torch.float32 else 64
    tiles = triton.cdiv(size, tile)
    _symmetric_product[(count * tiles * (tiles + 1) // 2,)](
        left,
        right,
        result if addend is None else addend.contiguous(),
        result,
        size,
        inner,
        *left.stride(),
        *right.stride(),
        float(alpha),
        float(beta),
        HAS_ADDEND=addend is not None,
        PRECISION="tf32" if left.dtype == torch.float32 and cuda_allows_tf32() else "ieee",
        TILE=tile,
        DEPTH=32 if left.dtype == torch.float32 else 64,
        num_warps=8 if tile == 128 else 4,
        num_stages=3,
    )
    return result
