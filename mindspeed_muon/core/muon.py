"""The Muon update (Jordan et al., 2024) and its variants, batched and in place.

M = μ M + (1 - μ) G
U = M;  (1 - μ) G + μ M with Nesterov;  M / sqrt(V) for AdaMuon, where V is the moving average of G²
O = NewtonSchulz(U), which NorMuon and AdaMuon then normalise
W = (1 - lr·wd) W - lr · scale · O
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_muon.core import variants
from mindspeed_muon.core.batching import Batch
from mindspeed_muon.core.device import fp32_products
from mindspeed_muon.core.records import Record
from mindspeed_muon.core.rule import MOMENTUM, NEURON_MOMENT, SECOND_MOMENT, Rule
from mindspeed_muon.core.tensor_parallel import Iteration, orthogonalize_round
from mindspeed_muon.core.variants import Scalar

States = Sequence[Mapping[str, Tensor]]


class Rates(NamedTuple):
    """What may change from step to step. As tensors, they neither stop the device nor recompile a graph."""

    lr: Scalar
    weight_decay: Scalar = 0.0
    momentum: Scalar = 0.95
    beta2: Scalar = 0.95


class MuonUpdate:
    """Updates contiguous matrices that share a rule and a tensor-parallel group. It holds no tensor itself."""

    def __init__(self, rule: Rule, records: Sequence[Record], tp_group: dist.ProcessGroup | None = None) -> None:
        self.rule, self._records, self._tp_group = rule, records, tp_group
        self._rounds = [[_Slots(batch, records) for batch in batches] for batches in rule.batcher.rounds(records)]

    def new_states(self, device: torch.device | str) -> list[dict[str, Tensor]]:
        shapes = map(self.rule.state_shapes, self._records)
        return [{name: torch.zeros(shape, device=device) for name, shape in each.items()} for each in shapes]

    @torch.no_grad()
    def step(
        self,
        weights: Sequence[Tensor],
        gradients: Sequence[Tensor],
        states: States,
        rates: Rates,
        iteration: Iteration | None = None,
    ) -> None:
        """`iteration` stands in for the rule's Newton-Schulz, for a caller who wants to look at its results."""
        with fp32_products(weights[0].device.type, self.rule.allow_tf32):
            update_moments(gradients, states, rates)
            if not (self.rule.cautious_decay or self.rule.scaled_decay):
                decay(weights, rates.lr * rates.weight_decay)
            for batches in self._rounds:
                stacks = [self._directions(batch, gradients, states, rates) for batch in batches]
                stacks = self._orthogonalize(batches, stacks, iteration or self.rule.batcher.iteration)
                for batch, update in zip(batches, stacks, strict=True):
                    self._normalize(batch, update, states, rates)
                    self._apply(batch, update, weights, rates)
                del stacks, update  # or two rounds' scratch would be held at once

    def _orthogonalize(self, batches: Sequence["_Slots"], stacks: list[Tensor], iteration: Iteration) -> list[Tensor]:
        updates = orthogonalize_round(stacks, [batch.kind for batch in batches], iteration, self._tp_group)
        return [new if new.dtype == old.dtype else old.copy_(new) for old, new in zip(stacks, updates, strict=True)]

    def _directions(self, batch: "_Slots", gradients: Sequence[Tensor], states: States, rates: Rates) -> Tensor:
        stack = batch.stack([states[index][MOMENTUM] for index in batch.parameters])
        if self.rule.variant == "adamuon":
            variants.adam_direction(stack, batch.stack([states[index][SECOND_MOMENT] for index in batch.parameters]))
        elif self.rule.nesterov:
            _lerp(batch.split(stack), batch.views([gradients[index] for index in batch.parameters]), 1 - rates.momentum)
        return stack

    def _normalize(self, batch: "_Slots", update: Tensor, states: States, rates: Rates) -> None:
        group = self._tp_group if batch.kind.shards > 1 else None
        if self.rule.variant == "adamuon":
            variants.normalize_rms(update, group)
        elif self.rule.variant == "normuon":
            parts = []
            for index, blocks, first, size in batch.members:
                views = variants.neuron_views(self.rule, self._records[index], states[index][NEURON_MOMENT])
                parts.append(views[blocks].narrow(0, first, size))
            moment = torch.cat(parts)
            variants.normalize_neurons(update, moment, rates.beta2, group, batch.kind.sharded_axis)
            torch._foreach_copy_(parts, moment.split(batch.sizes))

    def _apply(self, batch: "_Slots", update: Tensor, weights: Sequence[Tensor], rates: Rates) -> None:
        rule, weights = self.rule, [weights[index] for index in batch.parameters]
        scale = rule.scale(batch.kind.outputs, batch.kind.inputs)
        if rule.cautious_decay:
            rate = rates.weight_decay / (1 if rule.scaled_decay else scale)
            variants.add_cautious_decay(update, batch.stack(weights, update.dtype), rate)
        elif rule.scaled_decay:
            decay(batch.views(weights), rates.lr * scale * rates.weight_decay)
        if isinstance(rates.lr, Tensor):
            torch._foreach_sub_(batch.views(weights), batch.split(update.mul_(rates.lr * scale)))
        else:
            torch._foreach_add_(batch.views(weights), batch.split(update), alpha=-rates.lr * scale)


def update_moments(gradients: Sequence[Tensor], states: States, rates: Rates) -> None:
    _lerp([state[MOMENTUM] for state in states], gradients, 1 - rates.momentum)
    if SECOND_MOMENT in states[0]:
        assert not isinstance(rates.beta2, Tensor), "AdaMuon takes its betas as numbers"
        squares = [state[SECOND_MOMENT] for state in states]
        torch._foreach_mul_(squares, rates.beta2)
        torch._foreach_addcmul_(squares, list(gradients), list(gradients), 1 - rates.beta2)


def decay(weights: Sequence[Tensor], rate: Scalar) -> None:
    if isinstance(rate, Tensor) or rate:
        torch._foreach_mul_(list(weights), 1 - rate)


def _lerp(targets: Sequence[Tensor], ends: Sequence[Tensor], weight: Scalar) -> None:
    if isinstance(weight, Tensor):
        torch._foreach_lerp_(list(targets), list(ends), [weight.to(targets[0].dtype)] * len(targets))
    else:
        torch._foreach_lerp_(list(targets), list(ends), weight)


class _Slots:
    """Where the matrices of one batch lie in their parameters, and in the stack that is made of them."""

    def __init__(self, batch: Batch, records: Sequence[Record]) -> None:
        self.kind, self.members, self._shape = batch.kind, batch.members, batch.shape
        self.parameters = [member.parameter for member in batch.members]
        self.sizes = [member.size for member in batch.members]
        # Parameters that are the matrices themselves need no views, which would cost calls for each of them.
        self._plain = all(records[index].shape == batch.kind.shard_shape for index in self.parameters)

    def views(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """`tensors` has one for each member, in the shape of its parameter."""
        if self._plain:
            return list(tensors)
        return [m.blocks.view(t).narrow(0, m.first, m.size) for m, t in zip(self.members, tensors, strict=True)]

    def split(self, stack: Tensor) -> list[Tensor]:
        if self._plain:
            return list(stack.unbind())
        pairs = zip(stack.split(self.sizes), self.members, strict=True)
        return [slot.unflatten(1, (m.blocks.runs, -1)) if m.blocks.runs > 1 else slot for slot, m in pairs]

    def stack(self, tensors: Sequence[Tensor], dtype: torch.dtype | None = None) -> Tensor:
        stack = torch.empty(self._shape, dtype=dtype or tensors[0].dtype, device=tensors[0].device)
        torch._foreach_copy_(self.split(stack), self.views(tensors))
        return stack
