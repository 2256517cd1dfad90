"""What the variants add to Muon, on stacks [count, rows, columns] of updates. Each works in place.

With a `group`, the matrices are this rank's shards along `sharded_axis`, and each function takes one collective.
"""

import math
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_muon.core.records import Blocks, Record
from mindspeed_muon.core.rule import Rule

Scalar = float | Tensor


def normalize_neurons(
    update: Tensor, moment: Tensor, beta2: Scalar, group: dist.ProcessGroup | None = None, sharded_axis: int = 0
) -> None:
    """NorMuon: even out the rows or columns that `moment` has a value for, and keep the Frobenius norm."""
    across = 2 if moment.shape[1] == update.shape[1] and moment.shape[2] == 1 else 1
    is_cut = group is not None and across == 1 + sharded_axis
    means = update.square().mean(across, keepdim=True)
    if group and is_cut:
        dist.all_reduce(means, group=group)
        means /= group.size()
    moment.mul_(beta2).add_(means * (1 - beta2))
    factors = moment.to(means.dtype).clamp(min=1e-10).rsqrt()
    totals = torch.stack([means, means * factors.square()]).sum((2, 3), keepdim=True)
    if group and not is_cut:
        dist.all_reduce(totals, group=group)
    update.mul_(factors * (totals[0] / totals[1].clamp(min=1e-30)).sqrt())


def adam_direction(momentum: Tensor, second_moment: Tensor) -> Tensor:
    """AdaMuon's input. Both tensors are used as scratch."""
    return momentum.div_(second_moment.sqrt_().add_(1e-18))


def normalize_rms(update: Tensor, group: dist.ProcessGroup | None = None) -> None:
    """AdaMuon: give each matrix a root mean square of 1."""
    means = update.square().mean((1, 2), keepdim=True)
    if group:
        dist.all_reduce(means, group=group)
        means /= group.size()
    update.mul_(means.add_(1e-8).rsqrt_())


def add_cautious_decay(update: Tensor, weights: Tensor, rate: Scalar) -> None:
    """Add `rate * weights` wherever the update is not already growing the weight."""
    update.addcmul_(weights, (update * weights).ge_(0).mul_(rate))


def neuron_views(rule: Rule, record: Record, moment: Tensor) -> dict[Blocks, Tensor]:
    shapes = rule.neuron_shapes(record)
    parts = moment.split([math.prod(shape) for shape in shapes])
    return {blocks: part.view(shape) for blocks, part, shape in zip(record.blocks, parts, shapes, strict=True)}


def spread_neurons(rule: Rule, record: Record, moment: Tensor) -> Tensor:
    """Each value repeated over its neuron's weights, on the CPU. In that form it reshards as the parameter does."""
    spread = torch.empty(record.shape, dtype=moment.dtype, device="cpu")
    for repeated, values in _pairs(rule, record, spread, moment.cpu()):
        repeated.copy_(values)
    return spread


def collect_neurons(rule: Rule, record: Record, moment: Tensor, spread: Tensor) -> None:
    """The inverse of `spread_neurons`. A maximum, unlike a mean, gives equal values back exactly."""
    for repeated, values in _pairs(rule, record, spread, moment):
        across = [axis for axis in range(values.ndim) if values.shape[axis] == 1]
        values.copy_(repeated.amax(across, keepdim=True))


def _pairs(rule: Rule, record: Record, spread: Tensor, moment: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    for blocks, values in neuron_views(rule, record, moment).items():
        repeated = blocks.view(spread)
        if repeated.ndim == 4:
            values = values.unflatten(1, (1, 1) if values.shape[1] == 1 else repeated.shape[1:3])
        yield repeated, values
