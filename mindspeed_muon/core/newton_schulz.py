"""The Newton-Schulz iteration, on batches of equally shaped matrices.

Each step is `X = (a I + b R + c R²) X` with `R = X Xᵀ`. The Gram form (Dao-AILab, Gram Newton-Schulz) runs
several steps on the small `R` alone and touches the long `X` once for all of them. We call such a run a
segment, so the standard iteration is the case in which every segment has one step.
"""

from dataclasses import dataclass
from itertools import cycle
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_muon.config import MuonConfig
from mindspeed_muon.core.coefficients import ADAMUON, Coefficients, coefficients, needs_fp32
from mindspeed_muon.core.device import fastest_layout, traits
from mindspeed_muon.core.symmetric import computed_entries, symmetric_product

# Rounding gives R small negative eigenvalues, which grow with each step until R is formed afresh from X.
_GRAM_SEGMENT_LENGTHS = (2, 3)
_TINY = 1e-30


@dataclass(frozen=True)
class NewtonSchulz:
    """Every choice here follows from shapes and settings, never from a timing, so that replicas stay identical."""

    coefficients: Coefficients
    algorithm: str
    dtype: torch.dtype
    panel_rows: int
    use_syrk: bool = False
    norm_margin: tuple[float, float] = (1, 0)  # the input is divided by `first * norm + second`

    @classmethod
    def configured(cls, config: MuonConfig, device_type: str) -> "NewtonSchulz":
        device = traits(device_type)
        table = ADAMUON if config.variant == "adamuon" else coefficients(config.coefficient_type, config.num_ns_steps)
        use_16_bit = device.fast_16_bit and config.fp32_matmul_prec in ("low", "medium") and not needs_fp32(table)
        dtype = torch.float16 if use_16_bit else torch.float32
        return cls(table, config.ns_algorithm, dtype, device.panel_rows, config.use_syrk)

    def __call__(self, batch: Tensor, group: dist.ProcessGroup | None = None, sharded_axis: int = 1) -> Tensor:
        """Orthogonalise [count, rows, columns], using `batch` as scratch.

        With a `group`, each matrix is this rank's shard along `sharded_axis`, which must be its long axis.
        """
        _, rows, columns = batch.shape
        tall = sharded_axis == 0 if group else rows > columns
        short, long = (columns, rows) if tall else (rows, columns)
        segments = self.segments(short, long * (group.size() if group else 1))
        # bf16 has too few digits for the Gram form: its largest singular value can pass 1,000.
        is_gram = len(segments) < len(self.coefficients)
        x = _normalize(batch, group, *self.norm_margin)
        x = x.to(torch.float16 if is_gram and self.dtype == torch.bfloat16 else self.dtype)
        for segment in segments:
            wide = x.mT if tall else x
            gram = self._product(wide, wide.mT)
            if group:
                gram = gram.to(batch.dtype)
                dist.all_reduce(gram, group=group)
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
            from mindspeed_muon.core import syrk  # needs Triton

            return syrk.symmetric_product(left, right, **sum_with)
        return symmetric_product(left, right, self.panel_rows, **sum_with)

    def segments(self, short: int, long: int) -> list[Coefficients]:
        standard, gram = self._cut((1,)), self._cut(_GRAM_SEGMENT_LENGTHS)
        if self.algorithm == "auto":
            return min(standard, gram, key=lambda segments: self._flops(segments, short, long))
        return gram if self.algorithm == "gram" else standard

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


def _normalize(batch: Tensor, group: dist.ProcessGroup | None, factor: float, floor: float) -> Tensor:
    """Scale each matrix to a Frobenius norm of 1, in place. A zero matrix stays zero."""
    peak, norm = _divide_by_peak(batch)
    if group is None:
        norm = norm.clamp(min=1)
        return batch.div_(norm if (factor, floor) == (1, 0) else factor * norm + floor / peak)
    assert (factor, floor) == (1, 0), "no sharded rule has a margin"
    # Each rank fills its own column, so one sum brings every shard's norm to all.
    norms = batch.new_zeros(len(batch), 1, group.size())
    norms[:, :, group.rank()] = (peak * norm)[:, :, 0]
    dist.all_reduce(norms, group=group)
    shared_peak, shared_norm = _divide_by_peak(norms)
    return batch.mul_(peak.div_(shared_peak).div_(shared_norm.clamp(min=1)))


def _divide_by_peak(batch: Tensor) -> tuple[Tensor, Tensor]:
    """Divide each matrix by its largest magnitude, so that its squares cannot underflow. Returns that, and the norm."""
    peak = torch.maximum(batch.amax((1, 2), keepdim=True), -batch.amin((1, 2), keepdim=True)).clamp(min=_TINY)
    # Row by row, because one long fp32 sum drops its small terms.
    row_norms = torch.linalg.vector_norm(batch.div_(peak), dim=2, keepdim=True)
    return peak, torch.linalg.vector_norm(row_norms, dim=1, keepdim=True)
