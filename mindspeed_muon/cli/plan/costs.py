"""Each rank's memory, FLOPs and traffic per step, from the same plan, layout and batches that a run would use.

Bytes are those that a rank sends on a ring. Traffic that every optimizer causes, such as activations, is left out.
"""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

from mindspeed_muon.cli.plan.shapes import Shapes
from mindspeed_muon.config import MuonConfig
from mindspeed_muon.core.balance import DENSE, EXPERT, Replicas
from mindspeed_muon.core.batching import Batch, Batcher, Method
from mindspeed_muon.core.layout import WEIGHT_ALIGNMENT, lay_out
from mindspeed_muon.core.ownership import Share, plan_ownership
from mindspeed_muon.core.records import Record
from mindspeed_muon.core.rule import Rule


@dataclass(frozen=True)
class Costs:
    state_bytes: int = 0
    flops: int = 0
    sent_bytes: int = 0
    collectives: int = 0

    def __add__(self, other: "Costs") -> "Costs":
        return Costs(*map(sum, zip(vars(self).values(), vars(other).values(), strict=True)))


@dataclass(frozen=True)
class RankCosts:
    rank: int
    muon: Costs
    muon_all_reduce: Costs
    adamw: Costs


def rank_costs(args: Namespace, config: MuonConfig) -> list[RankCosts]:
    per_stage = args.world_size // args.pipeline_model_parallel_size
    tp_sizes = args.tensor_model_parallel_size, args.expert_tensor_parallel_size
    # Megatron numbers a stage's ranks TP first, then CP and DP; and for experts expert-TP, EP, expert-DP.
    strides = tp_sizes[DENSE], tp_sizes[EXPERT] * args.expert_model_parallel_size
    replicas = Replicas(frozenset((rank // strides[DENSE], rank // strides[EXPERT]) for rank in range(per_stage)))
    rules = [Rule.configured(config, args.device, size) for size in tp_sizes]
    statistics = _all_reduce(4, args.world_size)
    if args.log_num_zeros_in_grad:
        statistics += _all_reduce(8, args.world_size)

    ranks = []
    for stage in range(args.pipeline_model_parallel_size):
        chunks = Shapes(args, config).stage(stage)
        records = [record for chunk in chunks for record in chunk]
        owners = replicas if config.layer_wise else Replicas.dense(1)
        plan = plan_ownership(records, lambda record: rules[record.expert].batcher.cost(record), owners)
        bucket_size = _bucket_size(args, records) if stage == 0 else None
        sides = [
            _Side(args, config, rules[side], replicas.size(side), list(_buckets(chunks, plan, side, bucket_size)))
            for side in (DENSE, EXPERT)
        ]
        for rank in range(per_stage):
            dense, expert = (
                sides[side].costs(rank // strides[side], rank % tp_sizes[side]) for side in (DENSE, EXPERT)
            )
            totals = [one + other + statistics for one, other in zip(dense, expert, strict=True)]
            ranks.append(RankCosts(stage * per_stage + rank, *totals))
    return ranks


_Bucket = list[tuple[Record, tuple[Share, ...]]]


def _bucket_size(args: Namespace, records: Sequence[Record]) -> int | None:
    if not args.overlap_grad_reduce:
        return None
    if args.ddp_num_buckets:
        return int(sum(record.numel for record in records) // args.ddp_num_buckets)
    return int(
        args.ddp_bucket_size or max(40_000_000, 1_000_000 * args.data_parallel_size * args.context_parallel_size)
    )


def _buckets(
    chunks: list[list[Record]], plan: list[tuple[Share, ...]], side: int, bucket_size: int | None
) -> Iterator[_Bucket]:
    """Megatron fills buckets from the last parameter back, and cuts up only the first chunk of the first stage."""
    shares = iter(plan)
    for number, chunk in enumerate(chunks):
        bucket: _Bucket = []
        filled = 0
        for record, share in reversed([(record, next(shares)) for record in chunk]):
            if record.expert == side:
                bucket.append((record, share))
                filled += record.numel
                if number == 0 and bucket_size is not None and filled >= bucket_size:
                    yield bucket
                    bucket, filled = [], 0
        if bucket:
            yield bucket


class _Side:
    """The dense or the expert parameters of one stage."""

    def __init__(self, args: Namespace, config: MuonConfig, rule: Rule, ranks: int, buckets: list[_Bucket]) -> None:
        self._config, self._rule, self._ranks = config, rule, ranks
        self._master_bytes, self._weight_bytes = (4, 2) if args.bf16 else (0, 4)
        self._gradient_bytes = 2 if args.bf16 and args.grad_reduce_in_bf16 else 4
        self._bucket_sizes = [sum(record.numel for record, _ in bucket) for bucket in buckets]
        self._owned: list[list[tuple[Record, int]]] = [[] for _ in range(ranks)]
        self._gradients, self._weights = _Rooted(ranks), _Rooted(ranks)
        for bucket in buckets:
            for record, shares in bucket:
                for rank, start, stop in shares:
                    self._owned[rank].append((record, stop - start))
            plan = [shares for _, shares in bucket]
            self._gradients.add(lay_out(plan)[1], self._gradient_bytes)
            self._weights.add(lay_out(plan, WEIGHT_ALIGNMENT)[1], self._weight_bytes)
        self._all_reduce = sum((_all_reduce(n * self._gradient_bytes, ranks) for n in self._bucket_sizes), Costs())
        self._local: dict[int, list[Costs]] = {}

    def costs(self, dp_rank: int, tp_rank: int) -> tuple[Costs, Costs, Costs]:
        """As configured, with --muon-grad-sync all-reduce, and with Megatron's AdamW."""
        config = self._config
        owner = dp_rank if config.layer_wise else 0
        if owner not in self._local:
            self._local[owner] = self._local_costs(self._owned[owner])
        local = self._local[owner][tp_rank]
        if not config.layer_wise or self._ranks == 1:
            return local + self._all_reduce, local + self._all_reduce, self._adamw()
        # On a ring, all but the owner pass a reduction on, and all but the rank before it pass a broadcast on.
        local += self._weights.sent_unless_owned_by((dp_rank + 1) % self._ranks)
        reduction = self._gradients.sent_unless_owned_by(dp_rank) if config.grad_sync == "reduce" else self._all_reduce
        return local + reduction, local + self._all_reduce, self._adamw()

    def _local_costs(self, owned: list[tuple[Record, int]]) -> list[Costs]:
        """State, Newton-Schulz and its traffic, for each tensor-parallel rank."""
        scalar_bytes = 8 if self._config.scalar_optimizer == "adam" else 4
        state = 0
        for record, numel in owned:
            matrix_bytes = 4 * sum(map(prod, self._rule.state_shapes(record).values()))
            state += numel * self._master_bytes + (matrix_bytes if record.blocks else numel * scalar_bytes)
        rounds = self._rule.batcher.rounds([record for record, _ in owned])
        shared = sum((_normalization(self._rule, batch) for batches in rounds for batch in batches), Costs(state))
        return [
            sum((_round(self._rule.batcher, batches, tp_rank) for batches in rounds), shared)
            for tp_rank in range(self._rule.batcher.tp_size)
        ]

    def _adamw(self) -> Costs:
        numel = sum(self._bucket_sizes)
        if not self._config.layer_wise:
            return Costs(state_bytes=numel * (self._master_bytes + 8)) + self._all_reduce
        sent = numel * (self._gradient_bytes + self._weight_bytes) * (self._ranks - 1) // self._ranks
        collectives = 2 * len(self._bucket_sizes) * (self._ranks > 1)
        return Costs(numel * (self._master_bytes + 8) // self._ranks, 0, sent, collectives)


class _Rooted:
    """Reductions or broadcasts, added up by their root."""

    def __init__(self, ranks: int) -> None:
        self._bytes, self._calls = [0] * ranks, 0

    def add(self, stretches: list[Share], element_bytes: int) -> None:
        self._calls += len(stretches)
        for rank, start, stop in stretches:
            self._bytes[rank] += (stop - start) * element_bytes

    def sent_unless_owned_by(self, rank: int) -> Costs:
        return Costs(sent_bytes=sum(self._bytes) - self._bytes[rank], collectives=self._calls)


def _all_reduce(size: int, ranks: int) -> Costs:
    return Costs(sent_bytes=2 * size * (ranks - 1) // ranks, collectives=int(ranks > 1))


def _normalization(rule: Rule, batch: Batch) -> Costs:
    """The variants sum a few values for each sharded matrix, or one for each neuron if TP cuts the neurons."""
    kind = batch.kind
    if rule.variant == "muon":
        return Costs()
    values = 1 if rule.variant == "adamuon" else 2 if kind.neuron_axis == kind.sharded_axis else kind.sides[1]
    return _all_reduce(4 * batch.shape[0] * values, kind.shards)


def _round(batcher: Batcher, batches: list[Batch], tp_rank: int) -> Costs:
    kind, count, ranks = batches[0].kind, batches[0].shape[0], batcher.tp_size
    if kind.method is Method.EXCHANGE:
        mine = batches[tp_rank : tp_rank + 1]
        own = sum(4 * prod(batch.shape) for batch in mine)
        sent = sum(4 * prod(batch.shape) for batch in batches) - own + (ranks - 1) * own
        return Costs(0, sum(batch.shape[0] * batcher.flops(batch.kind) for batch in mine), sent, 2)
    costs = Costs(flops=count * batcher.flops(kind))
    if kind.method is Method.SHARED:
        costs += _all_reduce(4 * count * ranks, ranks)
        for _ in batcher.iteration.segments(*kind.sides):
            costs += _all_reduce(4 * count * kind.sides[0] ** 2, ranks)
    return costs
