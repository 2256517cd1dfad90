"""The table that rank 0 prints at start-up."""

from collections import Counter

import torch.distributed as dist

from mindspeed_muon import units
from mindspeed_muon.core.agreement import gather
from mindspeed_muon.core.rule import ADAMW_RMS
from mindspeed_muon.mcore.holdings import RankState
from mindspeed_muon.mcore.update import host_adam


def print_report(owned: RankState) -> None:
    config, adam = owned.config, host_adam()
    scalar = "Lion" if config.scalar_optimizer == "lion" else f"AdamW ({adam.__module__.partition('.')[0]})"
    matrix = {"muon": "Muon", "normuon": "NorMuon", "adamuon": "AdaMuon"}[config.variant]
    counts: Counter[tuple[str, str]] = Counter()
    for holding in owned.holdings:
        if holding.counted:
            rule = matrix if holding.record.blocks else scalar
            counts[rule, "elements"] += holding.master.numel()
            if holding.share.start == 0 and owned.topology.tp_group(holding.record).rank() == 0:
                counts[rule, "parameters"] += 1
    everyone = gather((counts, sum(holding.state_bytes() for holding in owned.holdings), _step_sizes(owned)))
    if dist.get_rank() != 0:
        return
    total = sum((counts for counts, _, _ in everyone), Counter[tuple[str, str]]())
    sizes = [size for _, size, _ in everyone]
    rows = [(rule, f"{total[rule, 'parameters']:,}", f"{total[rule, 'elements']:,}") for rule in (matrix, scalar)]
    print(
        f"mindspeed_muon: {'layer-wise' if config.layer_wise else 'replicated'} over DP={owned.topology.dp.size()}, "
        f"{config.tp_mode} over TP={owned.topology.tp.size()}",
        units.table([("rule", "parameters", "elements"), *rows]),
        f"  state per rank: {units.size(min(sizes))} to {units.size(max(sizes))}",
        sep="\n",
        flush=True,
    )
    ratios = set().union(*(ratios for _, _, ratios in everyone))
    if ratios and not config.match_adamw_rms and config.lr is None:
        span = " to ".join(dict.fromkeys(f"{ratio:.2g}" for ratio in (min(ratios), max(ratios))))
        print(f"  matrix steps are about {span} times as large as AdamW's; see --muon-match-adamw-rms", flush=True)


def _step_sizes(owned: RankState) -> set[float]:
    """Each shape's update RMS over AdamW's, at the same learning rate."""
    ratios = set()
    for holding in owned.holdings:
        for blocks in holding.record.blocks:
            kind = holding.rule.batcher.kind(blocks, holding.record.tp_axis)
            ratios.add(holding.rule.update_rms(kind.outputs, kind.inputs) / ADAMW_RMS)
    return ratios
