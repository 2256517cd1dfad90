"""Moving the tensors of one bucket between their owners and the other ranks, through a flat buffer."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_muon.core.layout import lay_out
from mindspeed_muon.core.ownership import Share


class Exchange:
    """One use of one buffer. The collectives start at once and run in the background."""

    def __init__(
        self,
        parameters: Sequence[Tensor],
        plan: Sequence[tuple[Share, ...]],
        dtype: torch.dtype,
        group: dist.ProcessGroup,
    ) -> None:
        offsets, self._stretches = lay_out(plan)
        self._group, self._works = group, list[Any]()
        self._flat = torch.zeros(self._stretches[-1].stop, dtype=dtype, device=parameters[0].device)
        self.slots = [self._flat[at : at + p.numel()].view(p.shape) for p, at in zip(parameters, offsets, strict=True)]

    def average_on_owners(self, tensors: Sequence[Tensor | None]) -> "Exchange":
        self._fill(tensors)
        self._flat /= self._group.size()
        return self._start(dist.reduce)

    def broadcast_from_owners(self, tensors: Sequence[Tensor]) -> "Exchange":
        self._fill(tensors)
        return self._start(dist.broadcast)

    def wait(self) -> list[Tensor]:
        for work in self._works:
            work.wait()
        return self.slots

    def _fill(self, tensors: Sequence[Tensor | None]) -> None:
        if pairs := [(slot, tensor) for slot, tensor in zip(self.slots, tensors, strict=True) if tensor is not None]:
            torch._foreach_copy_([slot for slot, _ in pairs], [tensor for _, tensor in pairs])

    def _start(self, collective: Any) -> "Exchange":
        for rank, start, stop in self._stretches:
            root = dist.get_global_rank(self._group, rank)
            self._works.append(collective(self._flat[start:stop], root, group=self._group, async_op=True))
        return self
