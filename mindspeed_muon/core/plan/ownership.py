"""Which data-parallel rank holds the state of each parameter: a pure function of records and ranks."""

from collections.abc import Callable, Sequence

from mindspeed_muon.core.plan.balance import DENSE, EXPERT, Job, Replicas, balance
from mindspeed_muon.core.plan.records import Record
from mindspeed_muon.core.plan.storage import Shard, Storage, split_by_rows


def plan_ownership(records: Sequence[Record], cost: Callable[[Record], int], replicas: Replicas) -> list[Storage]:
    """The storage of each record. Replicated training is the plan for a single rank.

    Matrices are balanced by `cost`. An embedding is split over all ranks. A parameter that several pipeline stages
    share goes to rank 0, because the stages plan apart and must still agree on its owner.
    """
    free = {index: record for index, record in enumerate(records) if not (record.embedding or record.cross_stage)}
    matrices = {index: record for index, record in free.items() if record.blocks}
    # A vector goes to the owner of the matrix before it, so that both travel in one message. Larger parameters of
    # the scalar rule, and vectors in a model with no matrix to follow, are balanced by their size.
    with_matrices = {record.expert for record in matrices.values()}
    by_size = {i: r for i, r in free.items() if not r.blocks and (len(r.shape) > 1 or r.expert not in with_matrices)}
    owners = _deal(matrices, cost, replicas) | _deal(by_size, lambda record: record.numel, replicas)

    sizes, last_owner = (replicas.size(DENSE), replicas.size(EXPERT)), [0, 0]
    plan = []
    for index, record in enumerate(records):
        if record.embedding:
            plan.append(split_by_rows(record.shape[0], record.numel, sizes[record.expert]))
        else:
            last_owner[record.expert] = owners.get(index, last_owner[record.expert])
            plan.append((Shard(0 if record.cross_stage else last_owner[record.expert], 0, record.numel),))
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
