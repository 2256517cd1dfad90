"""The Newton-Schulz iteration, on batches of equally shaped matrices.

Each step is `X = (a I + b R + c R²) X` with `R = X Xᵀ`. The Gram form (Dao-AILab, Gram Newton-Schulz) runs
several steps on the small `R` alone and touches the long `X` once for all of them. We call such a run a
segment, so the standard iteration is the case in which every segment has one step.
"""

from dataclasses import dataclass
from itertools import cycle
from typing import Any, Protocol

import torch
from torch import Tensor

from mindspeed_muon.core.device import fastest_layout, traits
from mindspeed_muon.core.orthogonalize.coefficients import Coefficients, needs_fp32
from mindspeed_muon.core.orthogonalize.symmetric import computed_entries, symmetric_product

# Rounding gives R small negative eigenvalues, which grow with each step until R is formed afresh from X.
_GRAM_SEGMENT_LENGTHS = (2, 3)
_TINY = 1e-30


class Peers(Protocol):
    """The ranks that hold the other shards of a matrix."""

    rank: int
    size: int

    def sum(self, tensor: Tensor) -> None: ...


@dataclass(frozen=True)
class NewtonSchulz:
    """Every choice here follows from shapes and settings, never from a timing, so that replicas stay identical."""

    coefficients: Coefficients
    algorithm: str
    dtype: torch.dtype
    panel_rows: int
    use_syrk: bool = False
    allow_tf32: bool = False
    rounds_once: bool = True  # as the device's trait
    norm_margin: tuple[float, float] = (1, 0)  # the input is divided by `first * norm + second`

    @classmethod
    def for_device(
        cls,
        device_type: str,
        table: Coefficients,
        algorithm: str = "auto",
        floor: str = "medium",
        dtype: torch.dtype | None = None,
    ) -> "NewtonSchulz":
        """The fastest sound form. `floor` is the least precision allowed, and a `dtype` names that precision itself."""
        device = traits(device_type)
        dtype = dtype or (torch.float16 if device.fast_16_bit and floor in ("low", "medium") else torch.float32)
        if dtype.itemsize == 2:
            if needs_fp32(table) or (algorithm == "gram" and not device.rounds_once):
                dtype = torch.float32
            elif algorithm == "auto" and not (device.rounds_once and (device.fast_16_bit or dtype == torch.float16)):
                algorithm = "standard"  # for bf16 on a CPU, because the Gram form's fp16 is slower still there
        allow_tf32 = floor != "highest" and not needs_fp32(table)
        return cls(table, algorithm, dtype, device.panel_rows, allow_tf32=allow_tf32, rounds_once=device.rounds_once)

    def __call__(self, batch: Tensor, peers: Peers | None = None, sharded_axis: int = 1) -> Tensor:
        """Orthogonalise [count, rows, columns], using `batch` as scratch.

        With `peers`, each matrix is this rank's shard along `sharded_axis`, which must be its long axis.
        """
        _, rows, columns = batch.shape
        tall = sharded_axis == 0 if peers else rows > columns
        short, long = (columns, rows) if tall else (rows, columns)
        segments = self.segments(short, long * (peers.size if peers else 1))
        # bf16 has too few digits for the Gram form: its largest singular value can pass 1,000.
        is_gram = len(segments) < len(self.coefficients)
        x = _normalize(batch, peers, *self.norm_margin)
        x = x.to(torch.float16 if is_gram and self.dtype == torch.bfloat16 else self.dtype)
        for segment in segments:
            wide = x.mT if tall else x
            gram = self._product(wide, wide.mT)
            if peers:
                gram = gram.to(batch.dtype)
                peers.sum(gram)
                gram = gram.to(x.dtype)
            factor, identity = self._polynomial(gram, segment)
            # A tall matrix is multiplied from the right, so that it is never transposed in memory.
            operands = fastest_layout(x, factor.mT) if tall else fastest_layout(factor, x)
            x = torch.baddbmm(x, *operands, beta=identity) if identity else torch.bmm(*operands)
        return x

    def _polynomial(self, gram: Tensor, segment: Coefficients) -> tuple[Tensor, float]:
        """The product of a segment's steps, as a matrix plus a multiple of the identity."""
        product = self._product
        (a, b, c), *rest = segment
        if not (rest or self.rounds_once) and c > 0:
            # b R and c R² are large and nearly cancel, so neither may be rounded alone. Complete the square instead.
            gram.diagonal(dim1=1, dim2=2).add_(b / (2 * c))
            factor = product(gram, gram).mul_(c)
            factor.diagonal(dim1=1, dim2=2).add_(a - b * b / (4 * c))
            return factor, 0
        z = product(gram, gram, addend=gram, beta=b, alpha=c)
        if not rest:
            return z, a
        total = z.clone()
        total.diagonal(dim1=1, dim2=2).add_(a)
        for following in rest:
            # `a I` stays implicit, which loses less in 16 bits than adding it to z.
            half = product(gram, z, addend=gram, beta=a)
            gram = product(z, half, addend=half, beta=a)
            a, b, c = following
            z = product(gram, gram, addend=gram, beta=b, alpha=c)
            total = product(total, z, addend=total, beta=a)
        return total, 0

    def _product(self, left: Tensor, right: Tensor, **sum_with: Any) -> Tensor:
        if self.use_syrk:
            from mindspeed_muon.core.orthogonalize import syrk  # needs Triton

            return syrk.symmetric_product(left, right, **sum_with)
        return symmetric_product(left, right, self.panel_rows, **sum_with)

    def segments(self, short: int, long: int) -> list[Coefficients]:
        standard, gram = self._cut((1,)), self._cut(_GRAM_SEGMENT_LENGTHS)
        if self.algorithm == "auto":
            return min(standard, gram, key=lambda segments: self._flops(segments, short, long))
        return gram if self.algorithm == "gram" else standard

    def summed_sizes(self, short: int, long: int, shards: int) -> list[int]:
        """For one matrix, the number of values in each sum over its peers: the norms, then each Gram matrix."""
        return [shards, *(short * short for _ in self.segments(short, long))]

    def flops(self, short: int, long: int, shards: int = 1) -> int:
        """Matmul FLOPs for one matrix, on each of the `shards` ranks that share its long axis."""
        return self._flops(self.segments(short, long), short, long // shards)

    def _flops(self, segments: list[Coefficients], short: int, long: int) -> int:
        entries = computed_entries(short, self.panel_rows)
        small_products = sum(4 * len(segment) - 3 for segment in segments)
        return 2 * (len(segments) * (entries + short * short) * long + small_products * entries * short)

    def _cut(self, lengths: tuple[int, ...]) -> list[Coefficients]:
        segments, remaining, length = [], self.coefficients, cycle(lengths)
        while remaining:
            segments.append(remaining[: next(length)])
            remaining = remaining[len(segments[-1]) :]
        return segments


def _normalize(batch: Tensor, peers: Peers | None, factor: float, floor: float) -> Tensor:
    """Scale each matrix to a Frobenius norm of 1, in place. A zero matrix stays zero."""
    peak, norm = _divide_by_peak(batch)
    if peers is None:
        norm = norm.clamp(min=1)
        return batch.div_(norm if (factor, floor) == (1, 0) else factor * norm + floor / peak)
    assert (factor, floor) == (1, 0), "no sharded rule has a margin"
    # Each rank fills its own column, so one sum brings every shard's norm to all.
    norms = batch.new_zeros(len(batch), 1, peers.size)
    norms[:, :, peers.rank] = (peak * norm)[:, :, 0]
    peers.sum(norms)
    shared_peak, shared_norm = _divide_by_peak(norms)
    return batch.mul_(peak.div_(shared_peak).div_(shared_norm.clamp(min=1)))


def _divide_by_peak(batch: Tensor) -> tuple[Tensor, Tensor]:
    """Divide each matrix by its largest magnitude, so that its squares cannot underflow. Returns that, and the norm."""
    peak = torch.maximum(batch.amax((1, 2), keepdim=True), -batch.amin((1, 2), keepdim=True)).clamp(min=_TINY)
    # Row by row, because one long fp32 sum drops its small terms.
    row_norms = torch.linalg.vector_norm(batch.div_(peak), dim=2, keepdim=True)
    return peak, torch.linalg.vector_norm(row_norms, dim=1, keepdim=True)
