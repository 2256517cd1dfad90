"""Sends the messages of a schedule. No other code moves a gradient, a direction or a weight between ranks."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_muon.core.plan.schedule import Message


class Pending(list[Any]):
    """Collectives that run in the background."""

    def wait(self) -> None:
        while self:
            self.pop(0).wait()


def send(messages: Iterable[Message], buffer: Tensor, group: dist.ProcessGroup, average: bool = False) -> Pending:
    """Start reductions or broadcasts, each on its part of a flat buffer."""
    pending, op = Pending(), dist.ReduceOp.AVG if average else dist.ReduceOp.SUM
    for collective, size, start, root, _ in messages:
        part, source = buffer[start : start + size], dist.get_global_rank(group, root)
        if collective == "broadcast":
            pending.append(dist.broadcast(part, source, group, async_op=True))
        elif collective == "reduce":
            pending.append(dist.reduce(part, source, op, group, async_op=True))
        else:
            pending.append(dist.all_reduce(part, op, group, async_op=True))
    return pending


class RoundExchange:
    """The messages of one round, which go out in order as the computation reaches them."""

    def __init__(self, messages: Sequence[Message], group: dist.ProcessGroup) -> None:
        self.group, self.rank, self.size = group, group.rank(), group.size()
        self._messages = iter(messages)

    def sum(self, tensor: Tensor) -> None:
        assert next(self._messages) == Message("all_reduce", tensor.numel()), "the step has left its schedule"
        dist.all_reduce(tensor, group=self.group)

    def all_to_all(self, parts: Sequence[Tensor]) -> Sequence[Tensor]:
        """`parts[i]` goes to rank `i`. Returns what came from each rank, flat."""
        counts = next(self._messages).counts
        sends, receives = list(counts[self.rank]), [row[self.rank] for row in counts]
        outgoing = parts[0].new_empty(sum(sends))
        slots = outgoing.split(sends)
        torch._foreach_copy_([slot.view(part.shape) for slot, part in zip(slots, parts, strict=False)], list(parts))
        incoming = outgoing.new_empty(sum(receives))
        dist.all_to_all_single(incoming, outgoing, receives, sends, group=self.group)
        return incoming.split(receives)
