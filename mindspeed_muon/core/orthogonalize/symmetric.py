"""Products whose result is known to be symmetric, from plain matmuls over one block triangle."""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mindspeed_muon.core.device import fastest_layout

_MOST_PANELS = 8  # beyond this the saving, (1 - 1 / panels) / 2, barely grows
_EDGE_MULTIPLE = 16  # keeps every panel aligned for matrix units


class Panels(NamedTuple):
    rows: int  # the least in one panel
    in_place: bool = False  # whether the device writes a product straight into a part of a matrix

    def edges(self, size: int, inner: int) -> list[int]:
        # Where panels are written in place, their launches and mirror images cost more than a short product saves.
        rows = 2 * self.rows if self.in_place and inner < 2 * size else self.rows
        panels = max(1, min(size // rows, _MOST_PANELS))
        return [size * panel // panels // _EDGE_MULTIPLE * _EDGE_MULTIPLE for panel in range(panels)] + [size]

    def computed_entries(self, size: int, inner: int) -> int:
        """How many entries of a size x size result `symmetric_product` works out."""
        return sum((stop - start) * stop for start, stop in pairwise(self.edges(size, inner)))


def symmetric_product(
    left: Tensor, right: Tensor, panels: Panels, addend: Tensor | None = None, beta: float = 1, alpha: float = 1
) -> Tensor:
    """`left @ right`, or `beta * addend + alpha * left @ right`, for batches [count, size, inner] and its transpose."""

    def multiply(rows: Tensor, columns: Tensor, added: Tensor | None, **out: Any) -> Tensor:
        if added is None:
            return torch.bmm(rows, columns, **out)
        return torch.baddbmm(added, rows, columns, beta=beta, alpha=alpha, **out)

    count, size, inner = left.shape
    left, right = fastest_layout(left, right)
    edges = panels.edges(size, inner)
    if len(edges) == 2:
        return multiply(left, right, addend)
    result = torch.empty(count, size, size, dtype=left.dtype, device=left.device)
    for start, stop in pairwise(edges):
        operands = left[:, start:stop], right[:, :, :stop], None if addend is None else addend[:, start:stop, :stop]
        if panels.in_place:
            panel = multiply(*operands, out=result[:, start:stop, :stop])
        else:
            result[:, start:stop, :stop] = panel = multiply(*operands)
        if start:
            result[:, :start, start:stop] = panel[:, :, :start].mT
    return result
