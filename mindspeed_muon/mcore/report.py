"""The table that rank 0 prints at start-up."""

from collections import Counter

import torch.distributed as dist

from mindspeed_muon import units
from mindspeed_muon.core.agreement import gather
from mindspeed_muon.mcore.holdings import RankState
from mindspeed_muon.mcore.update import host_adam


def print_report(owned: RankState) -> None:
    config, adam = owned.config, host_adam()
    scalar = "Lion" if config.scalar_optimizer == "lion" else f"AdamW ({adam.__module__.partition('.')[0]})"
    counts: Counter[tuple[str, str]] = Counter()
    for holding in owned.holdings:
        if holding.counted:
            rule = "Muon" if holding.record.blocks else scalar
            counts[rule, "elements"] += holding.master.numel()
            if holding.share.start == 0 and owned.topology.tp_group(holding.record).rank() == 0:
                counts[rule, "parameters"] += 1
    everyone = gather((counts, sum(holding.state_bytes() for holding in owned.holdings)))
    if dist.get_rank() != 0:
        return
    total = sum((counts for counts, _ in everyone), Counter[tuple[str, str]]())
    sizes = [size for _, size in everyone]
    rows = [(rule, f"{total[rule, 'parameters']:,}", f"{total[rule, 'elements']:,}") for rule in ("Muon", scalar)]
    print(
        f"mindspeed_muon: {'layer-wise' if config.layer_wise else 'replicated'} over DP={owned.topology.dp.size()}, "
        f"{config.tp_mode} over TP={owned.topology.tp.size()}",
        units.table([("rule", "parameters", "elements"), *rows]),
        f"  state per rank: {units.size(min(sizes))} to {units.size(max(sizes))}",
        sep="\n",
        flush=True,
    )
