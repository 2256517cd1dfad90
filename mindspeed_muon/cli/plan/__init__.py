"""Show what each rank of a launch would hold, compute and send. It needs no accelerator and no memory for the model.

Given a script before its flags, it has the installed host build that script's model. Given only the flags of a plain
GPT, it needs no Megatron either.
"""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from mindspeed_muon.cli.flag_files import Parser
from mindspeed_muon.cli.model_flags import non_negative
from mindspeed_muon.cli.plan import arguments, hosted, script
from mindspeed_muon.cli.plan.built import Built, require_cuda_for_kernels
from mindspeed_muon.cli.plan.costs import rank_costs
from mindspeed_muon.cli.plan.report import report
from mindspeed_muon.cli.plan.shapes import Shapes
from mindspeed_muon.plugin import mindspeed


class _Source(NamedTuple):
    name: str
    stages: list[Built]
    unused: list[str]


def main(flags: list[str]) -> int:
    parser = Parser("plan", __doc__, flags)
    parser.usage = "%(prog)s [SCRIPT.py] FLAG... --world-size N"
    words = list(map(str, flags))
    try:
        path = _script(words)
        arguments.add_own_arguments(parser)
        source = _from_script(parser, path, words) if path else _from_flags(parser, words)
        args, config, _, explanation = source.stages[0]
        ranks = rank_costs(args, config, [stage.model for stage in source.stages])
    except (ValueError, AssertionError) as error:
        parser.error(str(error))
    if "--json" in words:
        facts = {"world_size": args.world_size, "model": source.name, "unused_flags": source.unused}
        print(json.dumps({**facts, "explanation": explanation, "ranks": list(map(asdict, ranks))}))
    else:
        parts = f"The model is {source.name}.", explanation, report(args, ranks, source.unused)
        print(*filter(None, parts), sep="\n\n")
    return 0


def _script(words: list[str]) -> Path | None:
    """The one that is named, which leaves the words; or the usual one, for flags that only a script can follow."""
    if words and words[0].endswith(".py"):
        if not (path := Path(words.pop(0))).is_file():
            raise ValueError(f"{path}: no such script")
        return path
    if (flag := arguments.needing_a_script(words)) is None:
        return None
    if (found := script.usual_script()) is None:
        raise ValueError(f"{flag} changes the model in a way that only its host can follow; {arguments.NAME_IT}")
    return found


def _from_script(parser: Parser, path: Path, words: list[str]) -> _Source:
    if "-h" in words or "--help" in words:
        parser.parse_args(["--help"])
    own, flags = arguments.split_for_script(parser, words)
    sys.path.insert(0, str(path.absolute().parent))
    own.device = own.device or ("npu" if mindspeed.is_available() else "cuda")
    added = script.flags_for_this_machine(flags)
    name = f"that of {path}" + ", with Megatron's local layers because Transformer Engine is absent" * bool(added)
    return _Source(name, hosted.from_script(path, flags + added, own), [])


def _from_flags(parser: Parser, words: list[str]) -> _Source:
    arguments.add_launch_arguments(parser)
    if "--muon-explain" in words:
        for name, default in {"lr": None, "decoupled-lr": None, "weight-decay": 0.01}.items():
            parser.add_argument(f"--{name}", type=non_negative, default=default)
    args, unknown = parser.parse_known_args(words)
    args.device = args.device or "cuda"
    unused = arguments.check_unknown(parser, words, unknown)
    config = arguments.complete(args, unknown)
    require_cuda_for_kernels(config, args.device)
    if not (by_name := [name for name in ("exclude", "include", "blocks", "explain") if getattr(config, name)]):
        stages = [Built(args, config, model, None) for model in Shapes(args, config).models()]
        return _Source("a GPT, worked out from the flags", stages, unused)
    if not hosted.has_megatron():
        raise ValueError(f"--muon-{by_name[0]} goes by the names in the real model; install megatron-core to build it")
    if args.num_experts and args.moe_grouped_gemm:
        raise ValueError(f"with --moe-grouped-gemm, the names depend on the host's layers; {arguments.NAME_IT}")
    return _Source("megatron.core's GPT, with its local layers", hosted.from_flags(args), unused)
