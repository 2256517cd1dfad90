"""Which data-parallel rank holds the state of each parameter: a pure function of records and ranks."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from mindspeed_muon.core.balance import DENSE, EXPERT, Job, Replicas, balance
from mindspeed_muon.core.records import Record

ALIGNMENT = 64  # elements: the 128 bytes that matmul and fused optimizer kernels want
_LARGE = 2**20


class Share(NamedTuple):
    """Elements `start` to `stop` of a flattened tensor belong to `rank`."""

    rank: int
    start: int
    stop: int


def is_divisible(record: Record) -> bool:
    """Whether a plan may cut the parameter up. The answer is the same in every parallel layout."""
    return not record.blocks and len(record.shape) > 1


def plan_ownership(
    records: Sequence[Record], cost: Callable[[Record], int], replicas: Replicas
) -> list[tuple[Share, ...]]:
    """The shares of each record. Replicated training is the plan for a single rank."""
    matrices = [index for index, record in enumerate(records) if record.blocks and not record.cross_stage]
    owners = dict(zip(matrices, balance(_jobs([records[index] for index in matrices], cost), replicas), strict=True))
    sizes = replicas.size(DENSE), replicas.size(EXPERT)
    has_matrices = {records[index].expert for index in matrices}
    neighbour = [0, 0]
    plan = []
    for index, record in enumerate(records):
        side = int(record.expert)
        if is_divisible(record) and (record.embedding or record.numel >= _LARGE):
            plan.append(_even_shares(record.numel, sizes[side]))
            continue
        # A small parameter follows the matrix before it, and so travels in the same message.
        if index in owners:
            neighbour[side] = owners[index]
        elif record.expert not in has_matrices:
            neighbour[side] = index * sizes[side] // len(records)
        plan.append((Share(0 if record.cross_stage else neighbour[side], 0, record.numel),))
    return plan


def _jobs(records: Sequence[Record], cost: Callable[[Record], int]) -> list[Job]:
    known: dict[tuple[object, ...], Job] = {}
    jobs = []
    for record in records:
        key = (record.blocks, record.tp_axis, record.expert)
        if key not in known:
            known[key] = Job(cost(record), record.numel, int(record.expert))
        jobs.append(known[key])
    return jobs


def _even_shares(numel: int, ranks: int) -> tuple[Share, ...]:
    edges = [numel * rank // ranks // ALIGNMENT * ALIGNMENT for rank in range(ranks)] + [numel]
    return tuple(Share(rank, start, stop) for rank, (start, stop) in enumerate(pairwise(edges)) if stop > start)


def lay_out(plan: Sequence[tuple[Share, ...]], alignment: int = 1) -> tuple[list[int], list[Share]]:
    """Place parameters in one flat buffer, owner by owner. Returns their offsets, and each owner's stretches.

    One stretch is one collective, so their number follows the owners in a bucket and not its parameters.
    """
    offsets = [0] * len(plan)
    stretches: list[Share] = []
    for index in sorted(range(len(plan)), key=lambda index: (len(plan[index]) > 1, plan[index][0].rank)):
        end = stretches[-1].stop if stretches else 0
        offset = offsets[index] = end + -end % alignment
        for rank, start, stop in plan[index]:
            if stretches and stretches[-1].rank == rank:
                stretches[-1] = stretches[-1]._replace(stop=offset + stop)
            else:
                stretches.append(Share(rank, offset + start, offset + stop))
    return offsets, stretches
