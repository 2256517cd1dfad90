"""Products whose result is known to be symmetric, from plain matmuls over one block triangle."""

from itertools import pairwise

import torch
from torch import Tensor

from mindspeed_muon.core.device import fastest_layout

_MOST_PANELS = 8  # beyond this the saving, (1 - 1 / panels) / 2, barely grows
_EDGE_MULTIPLE = 16  # keeps every panel aligned for matrix units


def panel_edges(size: int, panel_rows: int) -> list[int]:
    panels = max(1, min(size // panel_rows, _MOST_PANELS))
    return [size * panel // panels // _EDGE_MULTIPLE * _EDGE_MULTIPLE for panel in range(panels)] + [size]


def computed_entries(size: int, panel_rows: int) -> int:
    """How many entries of a size x size result `symmetric_product` works out."""
    return sum((stop - start) * stop for start, stop in pairwise(panel_edges(size, panel_rows)))


def symmetric_product(
    left: Tensor, right: Tensor, panel_rows: int, addend: Tensor | None = None, beta: float = 1, alpha: float = 1
) -> Tensor:
    """`left @ right`, or `beta * addend + alpha * left @ right`, for batches [count, size, inner] and its transpose."""

    def multiply(rows: Tensor, columns: Tensor, added: Tensor | None) -> Tensor:
        if added is None:
            return torch.bmm(rows, columns)
        return torch.baddbmm(added, rows, columns, beta=beta, alpha=alpha)

    count, size, _ = left.shape
    left, right = fastest_layout(left, right)
    edges = panel_edges(size, panel_rows)
    if len(edges) == 2:
        return multiply(left, right, addend)
    result = torch.empty(count, size, size, dtype=left.dtype, device=left.device)
    for start, stop in pairwise(edges):
        added = None if addend is None else addend[:, start:stop, :stop]
        panel = multiply(left[:, start:stop], right[:, :, :stop], added)
        result[:, start:stop, :stop] = panel
        if start:
            result[:, :start, start:stop] = panel[:, :, :start].mT
    return result
