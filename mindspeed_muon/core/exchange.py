"""Sends the messages of a schedule. No other code moves a gradient, a direction or a weight between ranks."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_muon.core.agreement import gather
from mindspeed_muon.core.copying import copy_all
from mindspeed_muon.core.plan.schedule import Message
from mindspeed_muon.core.plan.slices import Piece
from mindspeed_muon.core.plan.transfers import WORD, words

_PACKED_NORM = 2.0**14  # no element can then overflow fp16, and the usual ones stay far from its subnormals
_LEAST_NORM = 1e-18  # below this the squares underflow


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
        copy_all([slot.view(part.shape) for slot, part in zip(slots, parts, strict=False)], list(parts))
        incoming = outgoing.new_empty(sum(receives))
        dist.all_to_all_single(incoming, outgoing, receives, sends, group=self.group)
        return incoming.split(receives)


class Parcels:
    """Where each piece lies in this rank's buffer for one round's all-to-alls."""

    def __init__(self, pieces: Sequence[tuple[int, Piece]], group: dist.ProcessGroup, dtype: torch.dtype) -> None:
        """`pieces` pairs each with the rank at its other end, in an order that both ends share."""
        self.dtype, self._starts, self._counts, self._size = dtype, {}, Counter[int](), 0
        self._group = group
        # A rank sends itself one spare word, because some libraries refuse an empty buffer.
        for rank, piece in sorted([*pieces, (group.rank(), None)], key=lambda pair: pair[0]):
            self._starts[piece], size = self._size, words(piece, dtype.itemsize) if piece else 1
            self._counts[rank] += size
            self._size += size

    def buffer(self, device: torch.device) -> Tensor:
        return torch.empty(self._size, dtype=torch.promote_types(self.dtype, torch.float32), device=device)

    def put(self, buffer: Tensor, pieces: Sequence[Piece], values: Sequence[Tensor], scaled: bool) -> None:
        """Values of any size need to be `scaled` to fit 16 bits."""
        slots = self._values(buffer, pieces, values)
        if scaled and self.dtype.itemsize < WORD:
            scales = torch.stack(torch._foreach_norm(list(values))).clamp(min=_LEAST_NORM).div_(_PACKED_NORM)
            copy_all(self._scales(buffer, pieces), scales.split(1))
            for value, factor, slot in zip(values, scales.reciprocal().split(1), slots, strict=True):
                torch.mul(value, factor, out=slot)
        else:
            copy_all(slots, list(values))

    def take(self, buffer: Tensor, pieces: Sequence[Piece], targets: Sequence[Tensor], scaled: bool) -> None:
        values = self._values(buffer, pieces, targets)
        if scaled and self.dtype.itemsize < WORD:
            # A scale has one axis, or torch would take it for a number and multiply in 16 bits.
            for value, scale, target in zip(values, self._scales(buffer, pieces), targets, strict=True):
                torch.mul(value, scale, out=target)
        else:
            copy_all(list(targets), values)

    def send(self, buffer: Tensor, to: "Parcels", its_buffer: Tensor) -> Pending:
        group = self._group
        sends, receives = ([side._counts[rank] for rank in range(group.size())] for side in (self, to))
        return Pending([dist.all_to_all_single(its_buffer, buffer, receives, sends, group=group, async_op=True)])

    def _scales(self, buffer: Tensor, pieces: Sequence[Piece]) -> list[Tensor]:
        return [buffer.narrow(0, self._starts[piece], 1) for piece in pieces]

    def _values(self, buffer: Tensor, pieces: Sequence[Piece], like: Sequence[Tensor]) -> list[Tensor]:
        values, per_word = buffer.view(self.dtype), buffer.itemsize // self.dtype.itemsize
        runs = [values.narrow(0, (self._starts[piece] + (per_word > 1)) * per_word, piece.size) for piece in pieces]
        return [run if other.ndim == 1 else run.view(other.shape) for run, other in zip(runs, like, strict=True)]


def move(
    outgoing: Sequence[Sequence[Tensor]],
    incoming: Sequence[Sequence[Tensor]],
    group: dist.ProcessGroup,
    device: torch.device,
    scratch_bytes: int,
) -> None:
    """Flat tensors for each rank, into flat tensors from each, through this much of the device's memory."""
    total = sum(tensor.numel() for side in (outgoing, incoming) for tensors in side for tensor in tensors)
    rounds = max(gather(math.ceil(total * WORD / max(scratch_bytes, 2**20)), group))
    for turn in range(rounds):
        sources, targets = (
            [[t[turn * len(t) // rounds : (turn + 1) * len(t) // rounds] for t in tensors] for tensors in side]
            for side in (outgoing, incoming)
        )
        sources[group.rank()], targets[group.rank()] = [torch.zeros(1)], [torch.zeros(1)]  # as in Parcels
        sends, receives = ([sum(map(len, parts)) for parts in side] for side in (sources, targets))
        sent, received = (torch.empty(sum(sizes), dtype=torch.float32, device=device) for sizes in (sends, receives))
        for slot, part in _slots(sent, sources):
            slot.copy_(part)
        dist.all_to_all_single(received, sent, receives, sends, group=group)
        for slot, part in _slots(received, targets):
            part.copy_(slot)


def _slots(buffer: Tensor, by_rank: Sequence[Sequence[Tensor]]) -> Iterable[tuple[Tensor, Tensor]]:
    parts = [part for parts in by_rank for part in parts]
    return zip(buffer.split([len(part) for part in parts]), parts, strict=True)
