"""Dealing whole matrices to ranks so that the slowest rank finishes as early as it can."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

DENSE, EXPERT = 0, 1
Loads = Sequence[Sequence[int]]  # for each side, the cost that each of its ranks bears


class Job(NamedTuple):
    cost: int
    numel: int
    side: int  # DENSE or EXPERT: which kind of data-parallel rank owns it


@dataclass(frozen=True)
class Replicas:
    """The ranks of one pipeline stage, each as its (data-parallel rank, expert-data-parallel rank)."""

    pairs: frozenset[tuple[int, int]]

    @classmethod
    def dense(cls, size: int) -> "Replicas":
        return cls(frozenset((rank, rank) for rank in range(size)))

    def size(self, side: int) -> int:
        return 1 + max(pair[side] for pair in self.pairs)

    def cells(self) -> list[tuple[list[int], list[int]]]:
        """The connected sets of dense and expert ranks. Work given to one cell never slows another."""
        parent = list(range(self.size(DENSE)))

        def root(rank: int) -> int:
            while parent[rank] != rank:
                rank = parent[rank]
            return rank

        first_dense: dict[int, int] = {}
        for dense, expert in sorted(self.pairs):
            parent[root(dense)] = root(first_dense.setdefault(expert, dense))
        cells: dict[int, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for dense in range(len(parent)):
            cells[root(dense)][DENSE].append(dense)
        for expert, dense in sorted(first_dense.items()):
            cells[root(dense)][EXPERT].append(expert)
        return list(cells.values())


def balance(jobs: Sequence[Job], replicas: Replicas, before: Loads = ()) -> list[int]:
    """An owner for each job. Equal jobs are dealt in runs, so that neighbours in the model share an owner."""
    before = before or [[0] * replicas.size(side) for side in (DENSE, EXPERT)]
    candidates = (_longest_first(jobs, replicas, before), _by_element_count(jobs, replicas))
    best = min(candidates, key=lambda owners: slowest(jobs, owners, replicas, before))
    runs: dict[Job, list[int]] = defaultdict(list)
    for job, owner in zip(jobs, best, strict=True):
        runs[job].append(owner)
    for run in runs.values():
        run.sort(reverse=True)
    return [runs[job].pop() for job in jobs]


def slowest(jobs: Sequence[Job], owners: Sequence[int], replicas: Replicas, before: Loads = ()) -> int:
    loads = list(map(list, before)) or [[0] * replicas.size(side) for side in (DENSE, EXPERT)]
    for job, owner in zip(jobs, owners, strict=True):
        loads[job.side][owner] += job.cost
    return max(loads[DENSE][dense] + loads[EXPERT][expert] for dense, expert in replicas.pairs)


def _longest_first(jobs: Sequence[Job], replicas: Replicas, before: Loads) -> list[int]:
    """Each job, costliest first, goes where it would finish soonest; elements held break ties."""
    cells = replicas.cells()
    # For each cell and side: a heap of (cost, elements, rank), and the highest cost in it.
    ranks = [[sorted((before[side][r], 0, r) for r in members) for side, members in enumerate(cell)] for cell in cells]
    highest = [[heap[-1][0] for heap in cell] for cell in ranks]

    def offer(cell: int, side: int) -> tuple[int, int, int]:
        cost, numel, _ = ranks[cell][side][0]
        return cost + highest[cell][1 - side], numel, cell

    offers = [sorted(offer(cell, side) for cell in range(len(cells))) for side in (DENSE, EXPERT)]
    owners = [0] * len(jobs)
    for index in sorted(range(len(jobs)), key=jobs.__getitem__, reverse=True):
        job = jobs[index]
        queue = offers[job.side]
        while queue[0] != (current := offer(queue[0][2], job.side)):  # offers only ever get worse
            heapq.heapreplace(queue, current)
        cell = current[2]
        cost, numel, owners[index] = ranks[cell][job.side][0]
        heapq.heapreplace(ranks[cell][job.side], (cost + job.cost, numel + job.numel, owners[index]))
        highest[cell][job.side] = max(highest[cell][job.side], cost + job.cost)
    return owners


def _by_element_count(jobs: Sequence[Job], replicas: Replicas) -> list[int]:
    """The conventional deal. It seldom wins, but as a candidate it guarantees that we never do worse."""
    owners = [0] * len(jobs)
    for side in (DENSE, EXPERT):
        indices = [index for index, job in enumerate(jobs) if job.side == side]
        dealt = deal_back_and_forth([jobs[index].numel for index in indices], replicas.size(side))
        for index, owner in zip(indices, dealt, strict=True):
            owners[index] = owner
    return owners


def deal_back_and_forth(sizes: Sequence[int], ranks: int) -> list[int]:
    """Smallest first, to ranks 0, 1, ..., n - 1, n - 1, ..., 0 and round again."""
    owners = [0] * len(sizes)
    for turn, index in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        lap, place = divmod(turn, ranks)
        owners[index] = ranks - 1 - place if lap % 2 else place
    return owners
