"""Show what each rank of a GPT launch would hold, compute and send. It needs no accelerator and no Megatron."""

import json
from argparse import Namespace
from collections import defaultdict
from dataclasses import asdict

from mindspeed_muon import units
from mindspeed_muon.cli.flag_files import Parser
from mindspeed_muon.cli.plan.arguments import add_arguments, check_unknown, complete
from mindspeed_muon.cli.plan.costs import RankCosts, rank_costs

_DESIGNS = {
    "muon": "Muon, as launched",
    "muon_reduce_scatter": "  reduce-scatter",
    "muon_reduce": "  reduce",
    "muon_all_reduce": "  all-reduce",
    "adamw": "AdamW",
}


def main(flags: list[str]) -> int:
    parser = Parser("plan", __doc__, flags)
    add_arguments(parser)
    args, unknown = parser.parse_known_args(list(map(str, flags)))
    try:
        unused = check_unknown(parser, flags, unknown)
        ranks = rank_costs(args, complete(args))
    except (ValueError, AssertionError) as error:
        parser.error(str(error))
    if args.json:
        print(json.dumps({"world_size": args.world_size, "unused_flags": unused, "ranks": list(map(asdict, ranks))}))
    else:
        print(_report(args, ranks, unused))
    return 0


def _report(args: Namespace, ranks: list[RankCosts], unused: list[str]) -> str:
    columns = ("state", "Newton-Schulz", "sent", "collectives")
    alike = defaultdict(list)
    for rank in ranks:
        alike[_cells([rank], "muon")].append(rank.rank)
    rows = [(_name(numbers), *cells) for cells, numbers in alike.items()]
    lines = [
        f"{args.world_size} ranks: DP={args.data_parallel_size} TP={args.tensor_model_parallel_size} "
        f"PP={args.pipeline_model_parallel_size} CP={args.context_parallel_size} EP={args.expert_model_parallel_size}",
        "\nMuon, per step:",
        units.table([("rank", *columns), *rows]),
        "\nThe most on any rank:",
        units.table([("", *columns), *((label, *_cells(ranks, design)) for design, label in _DESIGNS.items())]),
        "\nState on the fullest rank, by the flags that save memory:",
        units.table([("", "device", "host"), *_memory_rows(ranks)]),
    ]
    if unused:
        lines.append(f"\nNot used for these figures: {' '.join(unused)}")
    return "\n".join(lines)


def _memory_rows(ranks: list[RankCosts]) -> list[tuple[str, ...]]:
    ways = {flags: [rank.memory[flags] for rank in ranks] for flags in ranks[0].memory}
    ways["as launched"] = [(rank.muon.state_bytes, rank.muon.host_bytes) for rank in ranks]
    return [(flags, *(units.size(max(side)) for side in zip(*sizes, strict=True))) for flags, sizes in ways.items()]


def _name(ranks: list[int]) -> str:
    if len(ranks) > 1 and ranks[-1] - ranks[0] + 1 == len(ranks):
        return f"{ranks[0]}-{ranks[-1]}"
    return ", ".join(map(str, ranks[:3])) + (f" and {len(ranks) - 3} more" if len(ranks) > 3 else "")


def _cells(ranks: list[RankCosts], design: str) -> tuple[str, ...]:
    state, flops, sent, collectives, _ = map(max, zip(*(vars(getattr(r, design)).values() for r in ranks), strict=True))
    return units.size(state), units.flops(flops), units.size(sent), f"{collectives:,}"
