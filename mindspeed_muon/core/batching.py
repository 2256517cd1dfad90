"""Which matrices go through Newton-Schulz together, and how tensor-parallel ranks share the work. Pure data."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from mindspeed_muon.config import MuonConfig
from mindspeed_muon.core.device import traits
from mindspeed_muon.core.newton_schulz import NewtonSchulz
from mindspeed_muon.core.records import INPUTS, OUTPUTS, Blocks, Record


class Method(Enum):
    LOCAL = auto()  # the matrix, or the shard that stands for it, is all here
    EXCHANGE = auto()  # the shards go to one rank, and the result comes back
    SHARED = auto()  # every rank iterates on its shard, and they sum their Gram matrices


class Kind(NamedTuple):
    """What the matrices of one batch have in common. The sizes are those of the whole matrix."""

    outputs: int
    inputs: int
    input_first: bool
    tp_axis: int | None
    shards: int
    method: Method

    @property
    def sides(self) -> tuple[int, int]:
        return min(self.outputs, self.inputs), max(self.outputs, self.inputs)

    @property
    def sharded_axis(self) -> int:
        """`tp_axis` as the matrix lies in memory."""
        return int((self.tp_axis == INPUTS) != self.input_first)

    @property
    def neuron_axis(self) -> int:
        """The long axis as the matrix lies in memory; the outputs, if it is square."""
        return int((self.outputs < self.inputs) != self.input_first)

    @property
    def shard_shape(self) -> tuple[int, int]:
        rows, columns = (self.inputs, self.outputs) if self.input_first else (self.outputs, self.inputs)
        return (rows, columns // self.shards) if self.sharded_axis else (rows // self.shards, columns)


class Member(NamedTuple):
    """Matrices `first` to `first + size` of some blocks of parameter number `parameter`."""

    parameter: int
    blocks: Blocks
    first: int
    size: int


class Batch(NamedTuple):
    kind: Kind
    members: list[Member]

    @property
    def shape(self) -> tuple[int, int, int]:
        return sum(member.size for member in self.members), *self.kind.shard_shape


@dataclass(frozen=True)
class Batcher:
    iteration: NewtonSchulz
    tp_mode: str
    tp_size: int
    scratch_bytes: int

    @classmethod
    def configured(cls, config: MuonConfig, device_type: str, tp_size: int = 1) -> "Batcher":
        iteration = NewtonSchulz.configured(config, device_type)
        return cls(iteration, config.tp_mode, tp_size, scratch_bytes(config, device_type))

    def kind(self, blocks: Blocks, tp_axis: int | None) -> Kind:
        if tp_axis is None or blocks.whole or self.tp_size == 1 or self.tp_mode == "blockwise":
            return Kind(blocks.outputs, blocks.inputs, blocks.input_first, None, 1, Method.LOCAL)
        sizes = [blocks.outputs, blocks.inputs]
        sizes[tp_axis] *= self.tp_size
        # Sharded along its short axis, a matrix could only be shared through its long Gram matrix.
        shared = self.tp_mode == "distributed" and sizes[tp_axis] == max(sizes)
        method = Method.SHARED if shared else Method.EXCHANGE
        return Kind(sizes[OUTPUTS], sizes[INPUTS], blocks.input_first, tp_axis, self.tp_size, method)

    def flops(self, kind: Kind) -> int:
        """For one matrix, on a rank that works on it."""
        return self.iteration.flops(*kind.sides, shards=kind.shards if kind.method is Method.SHARED else 1)

    def cost(self, record: Record) -> int:
        """Newton-Schulz FLOPs for one parameter, averaged over its tensor-parallel ranks."""
        total = 0
        for blocks in record.blocks:
            kind = self.kind(blocks, record.tp_axis)
            total += blocks.count * self.flops(kind) // (kind.shards if kind.method is Method.EXCHANGE else 1)
        return total

    def rounds(self, records: Sequence[Record]) -> list[list[Batch]]:
        """Batches in the order in which they run. In a round of exchanges, batch `i` goes to TP rank `i`."""
        members: dict[tuple[Kind, int | None], list[Member]] = defaultdict(list)
        for index, record in enumerate(records):
            # A copy on another stage must be rounded alike, whatever else each stage has of its shape.
            apart = index if record.cross_stage else None
            for blocks in record.blocks:
                members[self.kind(blocks, record.tp_axis), apart].append(Member(index, blocks, 0, blocks.count))
        batches = [batch for (kind, _), alike in members.items() for batch in self._cut(kind, alike)]
        alone = [[batch] for batch in batches if batch.kind.method is not Method.EXCHANGE]
        exchanged = [batch for batch in batches if batch.kind.method is Method.EXCHANGE]
        # A round lasts as long as its costliest batch, so like goes with like.
        exchanged.sort(key=lambda batch: -batch.shape[0] * self.flops(batch.kind))
        return alone + [exchanged[start : start + self.tp_size] for start in range(0, len(exchanged), self.tp_size)]

    def _cut(self, kind: Kind, members: list[Member]) -> Iterator[Batch]:
        total = sum(member.size for member in members)
        batches = _ceil_div(total, max(1, self.scratch_bytes // _bytes_in_flight(kind)))
        if kind.method is Method.EXCHANGE:
            batches = _ceil_div(batches, self.tp_size) * self.tp_size
        size = _ceil_div(total, batches)
        filling, room = [], size
        for member in members:
            first = 0
            while first < member.size:
                taken = min(room, member.size - first)
                filling.append(member._replace(first=first, size=taken))
                first, room = first + taken, room - taken
                if not room:
                    yield Batch(kind, filling)
                    filling, room = [], size
        if filling:
            yield Batch(kind, filling)


def scratch_bytes(config: MuonConfig, device_type: str) -> int:
    return int((config.scratch_mb or traits(device_type).scratch_mb) * 2**20)


def _bytes_in_flight(kind: Kind) -> int:
    """The most that one matrix needs while it is in flight, taking every temporary to be fp32."""
    short, long = kind.sides
    copies = 6 if kind.method is Method.EXCHANGE else 3
    held = short * long // (kind.shards if kind.method is Method.SHARED else 1)
    return 4 * (copies * held + 8 * short * short)


def _ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
