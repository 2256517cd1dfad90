"""Which data-parallel rank holds the state of each parameter: a pure function of records and ranks."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from mindspeed_muon.core.balance import DENSE, EXPERT, Job, Replicas, balance
from mindspeed_muon.core.records import Record

_FRAGMENTS_PER_RANK = 4


class Share(NamedTuple):
    """Elements `start` to `stop` of a flattened tensor belong to `rank`."""

    rank: int
    start: int
    stop: int


def plan_ownership(
    records: Sequence[Record], cost: Callable[[Record], int], replicas: Replicas
) -> list[tuple[Share, ...]]:
    """The shares of each record. Replicated training is the plan for a single rank."""
    free = {index: record for index, record in enumerate(records) if not (record.embedding or record.cross_stage)}
    matrices = {index: record for index, record in free.items() if record.blocks}
    # A vector follows the matrix before it, so that both travel in one message. The rest go by their size.
    led = {record.expert for record in matrices.values()}
    others = {i: r for i, r in free.items() if not r.blocks and (len(r.shape) > 1 or r.expert not in led)}
    owners = _deal(matrices, cost, replicas) | _deal(others, lambda record: record.numel, replicas)

    sizes, neighbour = (replicas.size(DENSE), replicas.size(EXPERT)), [0, 0]
    plan = []
    for index, record in enumerate(records):
        if record.embedding:
            plan.append(_row_shares(record, sizes[record.expert]))
        else:
            neighbour[record.expert] = owners.get(index, neighbour[record.expert])
            plan.append((Share(0 if record.cross_stage else neighbour[record.expert], 0, record.numel),))
    return plan


def _deal(records: dict[int, Record], cost: Callable[[Record], int], replicas: Replicas) -> dict[int, int]:
    known: dict[tuple[object, ...], Job] = {}
    jobs = []
    for record in records.values():
        key = (record.shape, record.blocks, record.tp_axis, record.expert)
        if key not in known:
            known[key] = Job(cost(record), record.numel, int(record.expert))
        jobs.append(known[key])
    return dict(zip(records, balance(jobs, replicas), strict=True))


def row_fragments(rows: int, ranks: int) -> int:
    """Into how many equal parts an embedding is cut. Megatron's sharded checkpoints take equal parts only."""
    if rows % ranks == 0:
        return ranks
    return next((parts for parts in range(_FRAGMENTS_PER_RANK * ranks, rows) if rows % parts == 0), rows)


def _row_shares(record: Record, ranks: int) -> tuple[Share, ...]:
    parts = row_fragments(record.shape[0], ranks)
    edges = [parts * rank // ranks * (record.numel // parts) for rank in range(ranks + 1)]
    return tuple(Share(rank, start, stop) for rank, (start, stop) in enumerate(pairwise(edges)) if stop > start)
