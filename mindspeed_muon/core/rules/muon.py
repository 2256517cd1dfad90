"""Muon (Jordan et al., 2024).

M = μ M + (1 - μ) G
U = M, or (1 - μ) G + μ M with Nesterov
W = (1 - lr·wd) W - lr · scale · NewtonSchulz(U)
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from mindspeed_muon.core.orthogonalize.newton_schulz import Peers
from mindspeed_muon.core.plan.batching import Batcher, MatrixKind, Round
from mindspeed_muon.core.plan.records import Record
from mindspeed_muon.core.plan.schedule import Message, round_messages
from mindspeed_muon.core.rules.base import Moments, Rates, Rule, decay, move_towards
from mindspeed_muon.core.state import State
from mindspeed_muon.core.views import BatchViews, MatrixViews, Views

MOMENTUM = "momentum_buffer"


def update_scale(mode: str | None, outputs: int, inputs: int) -> float:
    squares = {
        "spectral": max(outputs, inputs),
        "unit_rms_norm": outputs / inputs,
        "shape_scaling": max(1, outputs / inputs),
        None: 1,
    }
    return math.sqrt(squares[mode])


@dataclass(frozen=True)
class Muon(Rule):
    name = "Muon"
    moments: ClassVar[tuple[str, ...]] = (MOMENTUM,)
    matrix_moments: ClassVar[tuple[str, ...]] = ()  # those that `normalize` keeps: flat, and never negative

    batcher: Batcher
    nesterov: bool = False
    scale_mode: str | None = "spectral"
    extra_scale: float = 1.0
    cautious_decay: bool = False  # decay only where the update also shrinks the weight
    scaled_decay: bool = False  # the shape's scale belongs to the learning rate, and so applies to the decay too

    def direction(self, batch: MatrixViews, moments: Moments, gradients: list[Tensor], rates: Rates) -> Tensor:
        """Before Newton-Schulz: move the moments, and stack what is to be orthogonalised."""
        move_towards(moments[MOMENTUM], gradients, rates.beta1)
        stack = batch.stack(moments[MOMENTUM])
        if self.nesterov:
            move_towards(batch.slots(stack), gradients, rates.beta1)
        return stack

    def normalize(
        self,
        batch: BatchViews,
        update: Tensor,
        records: Sequence[Record],
        states: Sequence[State],
        rates: Rates,
        peers: Peers | None,
    ) -> None:
        """After Newton-Schulz, in place. With `peers`, `update` is this rank's shard of each matrix."""

    def matrix_moment_views(self, batch: BatchViews, records: Sequence[Record]) -> Views:
        """The batch's part of one of the `matrix_moments`."""
        raise KeyError(f"{self.name} keeps no moment for a whole matrix")

    def summed_sizes(self, kind: MatrixKind) -> list[int]:
        """For one sharded matrix, the number of values in each sum that `normalize` takes over its peers."""
        return []

    def apply(self, batch: MatrixViews, masters: list[Tensor], update: Tensor, rates: Rates) -> None:
        scale = self.scale(batch.kind.outputs, batch.kind.inputs)
        if self.cautious_decay:
            weights, rate = batch.stack(masters), rates.weight_decay / (1 if self.scaled_decay else scale)
            update.addcmul_(weights, (update * weights).ge_(0).mul_(rate))
        else:
            decay(masters, (rates.lr * scale if self.scaled_decay else rates.lr) * rates.weight_decay)
        if isinstance(rates.lr, Tensor):
            torch._foreach_sub_(masters, batch.slots(update.mul_(rates.lr * scale)))
        else:
            torch._foreach_add_(masters, batch.slots(update), alpha=-rates.lr * scale)

    def scale(self, outputs: int, inputs: int) -> float:
        return self.extra_scale * update_scale(self.scale_mode, outputs, inputs)

    def update_rms(self, outputs: int, inputs: int) -> float:
        """Of a perfectly orthogonal update at a learning rate of 1."""
        return self.scale(outputs, inputs) / math.sqrt(max(outputs, inputs))

    def messages(self, batches: Round) -> list[Message]:
        return round_messages(batches, self.batcher.iteration, self.summed_sizes)
