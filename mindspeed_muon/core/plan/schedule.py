"""The messages of a step. `core.exchange` sends these lists, and the `plan` command adds up the same ones."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

from mindspeed_muon.core.orthogonalize.newton_schulz import NewtonSchulz
from mindspeed_muon.core.plan.batching import MatrixKind, Method, Round
from mindspeed_muon.core.plan.storage import BufferLayout


class Message(NamedTuple):
    """One collective, on elements `start` to `start + size` of a buffer."""

    collective: Literal["reduce", "broadcast", "all_reduce", "all_to_all"]
    size: int = 0
    start: int = 0
    root: int = 0
    counts: Sequence[Sequence[int]] = ()  # of an all-to-all: the elements from each rank to each


def gradient_messages(layout: BufferLayout, to_owners: bool = True) -> list[Message]:
    if not to_owners:
        return [Message("all_reduce", layout.size)]
    return [Message("reduce", shard.size, shard.start, shard.rank) for shard in layout.shards]


def weight_messages(layout: BufferLayout) -> list[Message]:
    return [Message("broadcast", shard.size, shard.start, shard.rank) for shard in layout.shards]


def round_messages(
    batches: Round, iteration: NewtonSchulz, rule_sums: Callable[[MatrixKind], Sequence[int]]
) -> list[Message]:
    """Within the tensor-parallel group. `rule_sums` gives the sizes of the rule's own sums, for one matrix."""
    kind, ranks = batches[0].kind, batches[0].kind.shards
    if kind.method is Method.LOCAL:
        return []
    if kind.method is Method.SHARED:
        sizes = iteration.summed_sizes(*kind.sides, ranks)
        messages = [Message("all_reduce", batches[0].size * size) for size in sizes]
    else:
        idle = [0] * (ranks - len(batches))
        counts = [[b.size * math.prod(b.kind.shard_shape(rank)) for b in batches] + idle for rank in range(ranks)]
        messages = [Message("all_to_all", counts=each) for each in (counts, list(zip(*counts, strict=True)))]
    return messages + [Message("all_reduce", b.size * size) for b in batches if b.size for size in rule_sums(b.kind)]


def sent_bytes(messages: Iterable[Message], ranks: int, element_bytes: int) -> list[int]:
    """What each rank sends, if collectives run on a ring."""
    everyone, own = 0, [0] * ranks
    for message in messages:
        size = message.size * element_bytes
        if message.collective == "all_reduce":
            everyone += 2 * size * (ranks - 1) // ranks
        elif message.collective == "all_to_all":
            for rank, counts in enumerate(message.counts):
                own[rank] += (sum(counts) - counts[rank]) * element_bytes
        else:  # every rank passes it on but the last: the root of a reduction, or the rank before a broadcast's root
            everyone += size
            own[message.root - (message.collective == "broadcast")] -= size
    return [everyone + extra for extra in own]
