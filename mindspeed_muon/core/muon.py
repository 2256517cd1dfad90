"""The Muon update (Jordan et al., 2024), batched and in place.

M = μ M + (1 - μ) G
U = M, or (1 - μ) G + μ M with Nesterov
W = (1 - lr·wd) W - lr · extra · scale · NewtonSchulz(U)
"""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_muon.config import MuonConfig
from mindspeed_muon.core.batching import Batch, Batcher
from mindspeed_muon.core.device import fp32_products
from mindspeed_muon.core.records import Record
from mindspeed_muon.core.tensor_parallel import orthogonalize_round


def update_scale(mode: str, outputs: int, inputs: int) -> float:
    squares = {
        "spectral": max(outputs, inputs),
        "unit_rms_norm": outputs / inputs,
        "shape_scaling": max(1, outputs / inputs),
    }
    return math.sqrt(squares[mode])


class MuonUpdate:
    """Updates fp32 matrices that share a learning rate, a weight decay and a tensor-parallel group."""

    def __init__(
        self,
        config: MuonConfig,
        records: Sequence[Record],
        weights: Sequence[Tensor],
        momenta: Sequence[Tensor],
        tp_group: dist.ProcessGroup | None = None,
    ) -> None:
        self._config, self._tp_group = config, tp_group
        self._weights, self._momenta = list(weights), list(momenta)
        self._device_type = weights[0].device.type
        batcher = Batcher.configured(config, self._device_type, tp_group.size() if tp_group else 1)
        self._iteration = batcher.iteration
        self._rounds = [[_Slots(batch, weights, momenta) for batch in batches] for batches in batcher.rounds(records)]

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor], lr: float, weight_decay: float) -> None:
        torch._foreach_lerp_(self._momenta, list(gradients), 1 - self._config.momentum)
        if weight_decay:
            torch._foreach_mul_(self._weights, 1 - lr * weight_decay)
        with fp32_products(self._device_type, allow_tf32=self._config.fp32_matmul_prec != "highest"):
            for batches in self._rounds:
                self._run_round(batches, gradients, lr)

    def _run_round(self, batches: Sequence["_Slots"], gradients: Sequence[Tensor], lr: float) -> None:
        stacks = [self._directions(batch, gradients) for batch in batches]
        kinds = [batch.kind for batch in batches]
        updates = orthogonalize_round(stacks, kinds, self._iteration, self._tp_group)
        for batch, update in zip(batches, updates, strict=True):
            scale = update_scale(self._config.scale_mode, batch.kind.outputs, batch.kind.inputs)
            step_size = lr * scale * self._config.extra_scale_factor
            torch._foreach_add_(batch.weights, batch.split(update.to(stacks[0].dtype)), alpha=-step_size)

    def _directions(self, batch: "_Slots", gradients: Sequence[Tensor]) -> Tensor:
        stack = batch.momenta[0].new_empty(batch.shape)
        slots = batch.split(stack)
        torch._foreach_copy_(slots, batch.momenta)
        if self._config.nesterov:
            torch._foreach_lerp_(slots, batch.views(gradients), 1 - self._config.momentum)
        return stack


class _Slots:
    """Where the matrices of one batch lie in the parameters, and in the stack that is made of them."""

    def __init__(self, batch: Batch, weights: Sequence[Tensor], momenta: Sequence[Tensor]) -> None:
        self.kind, self.shape, self._members = batch.kind, batch.shape, batch.members
        self._sizes = [member.size for member in batch.members]
        self.weights, self.momenta = self.views(weights), self.views(momenta)

    def views(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [m.blocks.view(tensors[m.parameter]).narrow(0, m.first, m.size) for m in self._members]

    def split(self, stack: Tensor) -> list[Tensor]:
        pairs = zip(stack.split(self._sizes), self.weights, strict=True)
        return [slot if slot.ndim == weight.ndim else slot.view_as(weight) for slot, weight in pairs]
