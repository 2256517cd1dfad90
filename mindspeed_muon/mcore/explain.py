"""`--muon-explain`: one row for each kind of weight in the model that was built."""

from collections import Counter
from typing import Any

import torch.distributed as dist

from mindspeed_muon import units
from mindspeed_muon.core.agreement import gather
from mindspeed_muon.core.plan.batching import Method
from mindspeed_muon.mcore.shards import OwnedShard, RankState

_HEADINGS = ("weight", "rule", "why", "matrices", "across TP", "lr", "decay", "state", "Newton-Schulz")
_ACROSS_TP = {Method.EXCHANGE: "joined on one rank", Method.SHARED: "joined by sums"}


def print_explanation(owned: RankState, param_groups: list[dict[str, Any]]) -> None:
    """On all ranks, before the scheduler has changed the groups' rates."""
    groups = {master: group for group in param_groups for master in group["params"]}
    state, work = Counter[tuple[str, ...]](), Counter[tuple[str, ...]]()
    for shard in owned.shards:
        kind = _describe(owned, shard, groups[shard.master])
        state[kind] += shard.state().nbytes() + shard.state().nbytes(on_host=True)
        if shard.shard.start == 0 and shard.is_main_replica:
            work[kind] += owned.matrix_rules[shard.record.expert].batcher.cost(shard.record)
    frozen = {parameter.placed.name_pattern for parameter in owned.frozen}
    states, works, all_frozen = zip(*gather((state, work, frozen)), strict=True)
    if dist.get_rank() == 0:
        state, work = sum(states, Counter()), sum(works, Counter())
        rows = [(*kind, _share(state, kind), _share(work, kind)) for kind in sorted(state)]
        rows += [(name, "frozen", *"-" * 7) for name in sorted(set().union(*all_frozen))]
        print(units.table([_HEADINGS, *rows]), flush=True)


def _describe(owned: RankState, shard: OwnedShard, group: dict[str, Any]) -> tuple[str, ...]:
    record, shapes, ways = shard.record, Counter[str](), set()
    is_cut = record.tp_axis is not None and owned.topology.tp_group(record).size() > 1
    for blocks in record.blocks:
        kind = owned.matrix_rules[record.expert].batcher.kind(blocks, record.tp_axis)
        shapes[f"{kind.outputs}x{kind.inputs}"] += blocks.count
        ways.add(_ACROSS_TP.get(kind.method, "each shard alone" if is_cut and not blocks.whole else "not cut"))
    matrices = ", ".join(shape if count == 1 else f"{count} of {shape}" for shape, count in shapes.items())
    rates = f"{group['lr']:.3g}", f"{group.get('muon_weight_decay', group['weight_decay']):.3g}"
    name = shard.parameter.placed.name_pattern
    return name, shard.rule.name, shard.parameter.reason, matrices or "-", ", ".join(sorted(ways)) or "-", *rates


def _share(totals: Counter[tuple[str, ...]], kind: tuple[str, ...]) -> str:
    return f"{totals[kind] / totals.total():.1%}" if totals[kind] else "-"
