"""The table that rank 0 prints at start-up."""

from collections import Counter
from collections.abc import Iterator

import torch.distributed as dist

from mindspeed_muon import units
from mindspeed_muon.config.recipes import RECIPES
from mindspeed_muon.config.settings import ADAMW_RMS, DEFAULTS, UPDATE_SETTINGS
from mindspeed_muon.config.spelling import as_typed
from mindspeed_muon.core.agreement import gather
from mindspeed_muon.mcore.parameter_groups import Grouping
from mindspeed_muon.mcore.reporting.explain import explanation
from mindspeed_muon.mcore.routing.router import TABLE, UNKNOWN
from mindspeed_muon.mcore.shards import RankState


def print_report(owned: RankState, grouping: Grouping) -> None:
    explained = explanation(owned, grouping) if owned.config.explain else None
    config, counts = owned.config, Counter[tuple[str, str]]()
    for shard in owned.counted():
        counts[shard.rule.name, "elements"] += shard.shard.size
        if shard.shard.start == 0 and owned.topology.tp_group(shard.spec).rank() == 0:
            counts[shard.rule.name, "parameters"] += 1
            counts["quantised", "parameters"] += shard.spec.quantized
    tables = {p.placed.name_pattern for p in owned.trainable if p.reason in (TABLE, UNKNOWN)}
    states = [shard.state() for shard in owned.shards]
    held = [sum(state.nbytes(on_cpu) for state in states) for on_cpu in (False, True)]
    own = counts, *held, _step_sizes(owned), tables
    all_counts, sizes, cpu_sizes, all_ratios, all_tables = zip(*gather(own), strict=True)
    if dist.get_rank() != 0:
        return
    total, rules = sum(all_counts, Counter[tuple[str, str]]()), (owned.matrix_rules[0].name, owned.scalar_rule.name)
    rows = [(rule, f"{total[rule, 'parameters']:,}", f"{total[rule, 'elements']:,}") for rule in rules]
    grad_sync = f", gradients by {config.grad_sync}" if config.layer_wise else ""
    lines = [
        f"mindspeed_muon: {'layer-wise' if config.layer_wise else 'replicated'} over DP={owned.topology.dp.size()}, "
        f"{config.tp_mode} over TP={owned.topology.tp.size()}{grad_sync}",
        *_recipe_lines(owned),
        units.table([("rule", "parameters", "elements"), *rows]),
        f"  state per rank: {units.size(min(sizes))} to {units.size(max(sizes))}",
    ]
    if config.offload:
        lines[-1] += f", and {units.size(min(cpu_sizes))} to {units.size(max(cpu_sizes))} in CPU memory"
    if quantized := total["quantised", "parameters"]:
        lines.append(f"  {quantized:,} weights are quantised, and have masters in fp32")
    if tables := set().union(*all_tables):
        lines.append(f"  not taken for hidden matrices, unless --muon-include names them: {' '.join(sorted(tables))}")
    ratios = sorted(set().union(*all_ratios))
    span = " to ".join(dict.fromkeys(f"{ratio:.2g}" for ratio in ratios[:1] + ratios[-1:]))
    if span not in ("", "1") and config.lr is None:
        is_scaled = config.recipe or config.extra_scale_factor != 1 or config.scale_mode != "spectral"
        hint = "" if is_scaled else "; with --muon-recipe standard, AdamW's rate and decay carry over"
        lines.append(f"  matrix steps are about {span} times as large as AdamW's{hint}")
    if owned.matrix_rules[0].is_relative:
        lines.append(
            f"  matrices keep their norms and have no decay; a step moves each by up to {config.lr:g} of its norm"
        )
    print("\n".join(filter(None, [*lines, explained])), flush=True)


def _recipe_lines(owned: RankState) -> Iterator[str]:
    """What is in force, which typed flags, the model and a checkpoint may all have changed."""
    config = owned.config
    if config.recipe is None:
        return
    in_force = {name: getattr(config, name) for name in UPDATE_SETTINGS if name not in owned.skipped}
    words = [as_typed(name, value) for name, value in in_force.items() if value != DEFAULTS[name]]
    yield f"  recipe {config.recipe}, which here is: {' '.join(words)}"
    unused = {name: value for name, value in RECIPES[config.recipe].items() if in_force.get(name) != value}
    if unused:
        yield f"  of the recipe, not used here: {' '.join(as_typed(*setting) for setting in unused.items())}"


def _step_sizes(owned: RankState) -> set[float]:
    """Each shape's update RMS over AdamW's, at the same learning rate."""
    ratios = set()
    specs = (shard.spec for shard in owned.shards)
    for blocks, tp_axis, expert in {(blocks, spec.tp_axis, spec.expert) for spec in specs for blocks in spec.blocks}:
        rule = owned.matrix_rules[expert]
        kind = rule.batcher.kind(blocks, tp_axis)
        ratios.add(rule.update_rms(kind.outputs, kind.inputs) / ADAMW_RMS)
    return ratios
