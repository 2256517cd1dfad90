"""The only door to master weights and moments. How they are stored is known here, and nowhere else."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mindspeed_muon.core.views import FlatViews, Views

MASTER = "fp32_param"
Shapes = Mapping[str, tuple[int, ...]]


@dataclass
class State:
    """What a rank has of one parameter. Make it anew for each use: callers may replace any tensor between steps."""

    weight: Tensor
    moments: dict[str, Any]  # the optimizer's own dictionary, which its callers also see
    master: Tensor | None = None  # without one, the weight is widened for the arithmetic and rounded once
    steps: int = 0  # taken so far

    @property
    def dtype(self) -> torch.dtype:
        """Of the arithmetic."""
        return torch.float64 if self.weight.dtype == torch.float64 else torch.float32

    @property
    def nbytes(self) -> int:
        kept = (self.master, *self.moments.values())
        return sum(tensor.nbytes for tensor in kept if isinstance(tensor, Tensor))

    def prepare(self, shapes: Shapes) -> "State":
        """Allocate the moments if there are none. Take back those that a caller has moved or cast."""
        if not any(name in self.moments for name in shapes):
            self.moments.update({name: self.weight.new_zeros(each, dtype=self.dtype) for name, each in shapes.items()})
            self.steps = 0
        for name, shape in shapes.items():
            moment = self.moments.get(name)
            if not isinstance(moment, Tensor) or moment.shape != shape:
                found = f"shape {tuple(moment.shape)}" if isinstance(moment, Tensor) else moment
                raise ValueError(f"its {name} must be a tensor of shape {tuple(shape)}, and has become {found}")
            self.moments[name] = self._at_hand(moment)
        if self.master is not None:
            if self.master.shape != self.weight.shape:
                raise ValueError(f"its master has become {tuple(self.master.shape)}, not {tuple(self.weight.shape)}")
            if (master := self._at_hand(self.master)) is not self.master:
                self.master.data = master  # the tensor itself is the key of the optimizer's state
        return self

    def read(self, name: str) -> Tensor:
        """The master or a moment, whole and at full precision. Whoever changes it must hand it to `write`."""
        stored = self._stored(name).detach()
        return stored if stored.dtype == self.dtype else stored.to(self.dtype)

    def write(self, name: str, value: Tensor) -> None:
        with opened([self], name) as (target,):
            target.copy_(value.reshape(target.shape))

    def reset_master(self, only_changed: bool = False) -> None:
        """After something else has written the weight. With `only_changed`, the other elements keep their digits."""
        if self.master is not None:
            is_same = self.master.to(self.weight.dtype) == self.weight if only_changed else None
            self.master.copy_(self.weight if is_same is None else self.master.where(is_same, self.weight))

    def _stored(self, name: str) -> Tensor:
        if name == MASTER:
            return self.weight if self.master is None else self.master
        moment: Tensor = self.moments[name]
        return moment

    def _at_hand(self, tensor: Tensor) -> Tensor:
        if (tensor.device, tensor.dtype) == (self.weight.device, self.dtype) and tensor.is_contiguous():
            return tensor
        return tensor.to(self.weight.device, self.dtype).contiguous()


@contextmanager
def opened(states: Sequence[State], name: str, views: Views | None = None) -> Iterator[list[Tensor]]:
    """Parts of the masters or of one moment, to change in place at full precision. Weights follow their masters."""
    views = views or FlatViews(range(len(states)))
    chosen = [states[index] for index in views.parameters]
    with _contiguous([state._stored(name) for state in chosen]) as stored:
        parts = views.of(stored)
        wide = [part if part.dtype == s.dtype else part.to(s.dtype) for part, s in zip(parts, chosen, strict=True)]
        yield wide
        _copy([(part, new) for part, new in zip(parts, wide, strict=True) if new is not part])
    if name == MASTER and any(state.master is not None for state in chosen):
        with _contiguous([state.weight for state in chosen]) as weights:
            pairs = zip(views.of(weights), wide, chosen, strict=True)
            _copy([(weight, new) for weight, new, state in pairs if state.master is not None])


@contextmanager
def all_opened(states: Sequence[State], names: Sequence[str], views: Views) -> Iterator[dict[str, list[Tensor]]]:
    with ExitStack() as stack:
        yield {name: stack.enter_context(opened(states, name, views)) for name in names}


@contextmanager
def _contiguous(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    copies = {tensor: tensor.contiguous() for tensor in tensors if not tensor.is_contiguous()}
    yield [copies.get(tensor, tensor) for tensor in tensors]
    _copy(list(copies.items()))


def _copy(pairs: list[tuple[Tensor, Tensor]]) -> None:
    if pairs:
        torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])
