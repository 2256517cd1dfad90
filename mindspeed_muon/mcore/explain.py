"""`--muon-explain`: one row for each kind of weight in the model that was built."""

from collections import Counter
from typing import Any

import torch.distributed as dist

from mindspeed_muon import units
from mindspeed_muon.core.agreement import gather
from mindspeed_muon.core.memory import Held, planned_bytes
from mindspeed_muon.core.plan.batching import Method
from mindspeed_muon.mcore.parameter_groups import Grouping
from mindspeed_muon.mcore.routing import ModelParameter
from mindspeed_muon.mcore.shards import RankState

_HEADINGS = ("weight", "rule", "why", "matrices", "across TP", "lr", "decay", "state", "Newton-Schulz")
_ACROSS_TP = {Method.EXCHANGE: "joined on one rank", Method.SHARED: "joined by sums"}


def explanation(owned: RankState, grouping: Grouping) -> str | None:
    """Call it on all ranks. Rank 0 gets the table."""
    state, work = Counter[tuple[str, ...]](), Counter[tuple[str, ...]]()
    for parameter, key in owned.trainable.items():
        record, kind = parameter.record, _describe(owned, parameter, grouping.group(key))
        held = Held(owned.rule(record), record, record.numel, parameter.tensor.itemsize == 2)
        # Each replica reports the whole parameter, so each must count less where there are more of them.
        weight = dist.get_world_size() // owned.topology.dp_group(record).size()
        state[kind] += weight * sum(planned_bytes(owned.config, [held]))
        work[kind] += weight * owned.matrix_rules[record.expert].batcher.cost(record)
    frozen = {parameter.placed.name_pattern for parameter in owned.frozen}
    states, works, all_frozen = zip(*gather((state, work, frozen)), strict=True)
    if dist.get_rank() != 0:
        return None
    state, work = sum(states, Counter()), sum(works, Counter())
    rows = [(*kind, _share(state, kind), _share(work, kind)) for kind in sorted(state)]
    rows += [(name, "frozen", *"-" * 7) for name in sorted(set().union(*all_frozen))]
    return units.table([_HEADINGS, *rows])


def _describe(owned: RankState, parameter: ModelParameter, group: dict[str, Any]) -> tuple[str, ...]:
    record, shapes, ways = parameter.record, Counter[str](), set()
    is_cut = record.tp_axis is not None and owned.topology.tp_group(record).size() > 1
    for blocks in record.blocks:
        kind = owned.matrix_rules[record.expert].batcher.kind(blocks, record.tp_axis)
        shapes[f"{kind.outputs}x{kind.inputs}"] += blocks.count
        ways.add(_ACROSS_TP.get(kind.method, "each shard alone" if is_cut and not blocks.whole else "not cut"))
    matrices = ", ".join(shape if count == 1 else f"{count} of {shape}" for shape, count in shapes.items())
    rates = f"{group['lr']:.3g}", f"{group.get('muon_weight_decay', group['weight_decay']):.3g}"
    name, rule = parameter.placed.name_pattern, owned.rule(record).name
    return name, rule, parameter.reason, matrices or "-", ", ".join(sorted(ways)) or "-", *rates


def _share(totals: Counter[tuple[str, ...]], kind: tuple[str, ...]) -> str:
    return f"{totals[kind] / totals.total():.1%}" if totals[kind] else "-"
