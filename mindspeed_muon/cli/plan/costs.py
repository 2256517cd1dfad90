"""Each rank's memory, FLOPs and traffic per step, from the same plan, batches and messages that a run would use.

Bytes are those that a rank sends on a ring. Traffic that every optimizer causes, such as activations, is left out.
"""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

from mindspeed_muon.cli.plan.shapes import Shapes
from mindspeed_muon.config import MuonConfig
from mindspeed_muon.core.plan.balance import DENSE, EXPERT, Replicas
from mindspeed_muon.core.plan.batching import Method
from mindspeed_muon.core.plan.ownership import plan_ownership
from mindspeed_muon.core.plan.records import Record
from mindspeed_muon.core.plan.schedule import Message, gradient_messages, sent_bytes, weight_messages
from mindspeed_muon.core.plan.storage import WEIGHT_ALIGNMENT, BufferLayout, Storage
from mindspeed_muon.core.rules import Muon, matrix_rule, scalar_rule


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
    rules = [matrix_rule(config, args.device, size) for size in tp_sizes]
    statistics = _traffic([Message("all_reduce", 1)], args.world_size, 4)[0]  # the norm
    if args.log_num_zeros_in_grad:
        statistics += _traffic([Message("all_reduce", 1)], args.world_size, 8)[0]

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


_Bucket = list[tuple[Record, Storage]]


def _bucket_size(args: Namespace, records: Sequence[Record]) -> int | None:
    if not args.overlap_grad_reduce:
        return None
    if args.ddp_num_buckets:
        return int(sum(record.numel for record in records) // args.ddp_num_buckets)
    return int(
        args.ddp_bucket_size or max(40_000_000, 1_000_000 * args.data_parallel_size * args.context_parallel_size)
    )


def _buckets(chunks: list[list[Record]], plan: list[Storage], side: int, bucket_size: int | None) -> Iterator[_Bucket]:
    """Megatron fills buckets from the last parameter back, and cuts up only the first chunk of the first stage."""
    planned = iter(plan)
    for number, chunk in enumerate(chunks):
        bucket: _Bucket = []
        filled = 0
        for record, storage in reversed([(record, next(planned)) for record in chunk]):
            if record.expert == side:
                bucket.append((record, storage))
                filled += record.numel
                if number == 0 and bucket_size is not None and filled >= bucket_size:
                    yield bucket
                    bucket, filled = [], 0
        if bucket:
            yield bucket


class _Side:
    """The dense or the expert parameters of one stage."""

    def __init__(self, args: Namespace, config: MuonConfig, rule: Muon, ranks: int, buckets: list[_Bucket]) -> None:
        self._config, self._rule, self._ranks = config, rule, ranks
        self._scalar_rule = scalar_rule(config, args.device)
        self._master_bytes, self._weight_bytes = (4, 2) if args.bf16 else (0, 4)
        self._gradient_bytes = 2 if args.bf16 and args.grad_reduce_in_bf16 else 4
        self._bucket_sizes = [sum(record.numel for record, _ in bucket) for bucket in buckets]
        self._owned: list[list[tuple[Record, int]]] = [[] for _ in range(ranks)]
        for record, storage in (item for bucket in buckets for item in bucket):
            for shard in storage:
                self._owned[shard.rank].append((record, shard.size))
        plans = [[storage for _, storage in bucket] for bucket in buckets]
        layouts = [BufferLayout.by_owner(plan) for plan in plans]
        self._to_owners, self._to_all = (
            _traffic(
                [m for layout in layouts for m in gradient_messages(layout, to_owners)], ranks, self._gradient_bytes
            )
            for to_owners in (config.layer_wise and config.grad_sync == "reduce", False)
        )
        weights = [BufferLayout.by_owner(plan, WEIGHT_ALIGNMENT) for plan in plans if config.layer_wise]
        self._weights = _traffic([m for layout in weights for m in weight_messages(layout)], ranks, self._weight_bytes)
        self._local: dict[int, list[Costs]] = {}

    def costs(self, dp_rank: int, tp_rank: int) -> tuple[Costs, Costs, Costs]:
        """As configured, with --muon-grad-sync all-reduce, and with Megatron's AdamW."""
        owner = dp_rank if self._config.layer_wise else 0
        if owner not in self._local:
            self._local[owner] = self._local_costs(self._owned[owner])
        common = self._local[owner][tp_rank] + self._weights[dp_rank]
        return common + self._to_owners[dp_rank], common + self._to_all[dp_rank], self._adamw()

    def _local_costs(self, owned: list[tuple[Record, int]]) -> list[Costs]:
        """State, Newton-Schulz and its traffic, for each tensor-parallel rank."""
        batcher, state = self._rule.batcher, 0
        for record, numel in owned:
            shapes = (self._rule if record.blocks else self._scalar_rule).moment_shapes(record, [numel])
            state += numel * self._master_bytes + 4 * sum(map(prod, shapes.values()))
        rounds = batcher.rounds([record for record, _ in owned])
        flops = [0] * batcher.tp_size
        for batches in rounds:
            for turn, batch in enumerate(batches):
                for rank in [turn] if batch.kind.method is Method.EXCHANGE else range(batcher.tp_size):
                    flops[rank] += batch.size * batcher.flops(batch.kind)
        traffic = _traffic([message for batches in rounds for message in self._rule.messages(batches)], len(flops), 4)
        return [Costs(state, own) + sent for own, sent in zip(flops, traffic, strict=True)]

    def _adamw(self) -> Costs:
        numel = sum(self._bucket_sizes)
        if not self._config.layer_wise:
            return Costs(state_bytes=numel * (self._master_bytes + 8)) + self._to_all[0]
        sent = numel * (self._gradient_bytes + self._weight_bytes) * (self._ranks - 1) // self._ranks
        collectives = 2 * len(self._bucket_sizes) * (self._ranks > 1)
        return Costs(numel * (self._master_bytes + 8) // self._ranks, 0, sent, collectives)


def _traffic(messages: list[Message], ranks: int, element_bytes: int) -> list[Costs]:
    """For each rank of a group. A group of one sends nothing."""
    count = len(messages) if ranks > 1 else 0
    return [Costs(sent_bytes=sent, collectives=count) for sent in sent_bytes(messages, ranks, element_bytes)]
