"""Check this cluster's devices, collectives and host before a long run, and print the flags that suit it."""

import contextlib
import importlib
import io
import logging
import sys
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path

import torch.distributed as dist

from mindspeed_muon.cli import capacity, installed, ranks
from mindspeed_muon.cli.check import kernels, numerics, versions
from mindspeed_muon.cli.model_flags import positive_int
from mindspeed_muon.cli.parser import Parser
from mindspeed_muon.cli.train import arguments, switch_on
from mindspeed_muon.core.agreement import gather
from mindspeed_muon.core.device import available_device_type, has_triton

# Times the squared width: four timed models of two layers, each of 12 square matrices, at 6 bytes an element or more.
_TIMED_BYTES = 4 * 2 * 12 * 6


def main(flags: list[str]) -> int:
    parser = Parser("check", __doc__, flags)
    parser.add_argument("--nproc-per-node", type=positive_int, metavar="N", help="Ranks to start, without torchrun.")
    parser.add_argument("--save", type=Path, default=Path(), help="A directory that all ranks share (default: here).")
    parser.add_argument("--hidden-size", type=positive_int, metavar="N", help="For the timings (4096; 256 on a CPU).")
    args = parser.parse_args(list(map(str, flags)))
    try:
        world_size = ranks.world_size(args.nproc_per_node)
        if not args.save.is_dir():
            raise ValueError(f"--save: {args.save} is not a directory")
        if (args.hidden_size or 0) % 8:
            raise ValueError(f"--hidden-size ({args.hidden_size}) must be a multiple of 8")
        if available_device_type() == "cpu":
            capacity.require("--hidden-size", _TIMED_BYTES * (args.hidden_size or 0) ** 2, world_size)
        installed.require_megatron()
    except ValueError as error:
        parser.error(str(error))
    return ranks.run(check, args, world_size)


def check(args: Namespace, device_type: str) -> int:
    """Each check returns what it found or raises. All of them run, so that one report shows every fault."""
    has_megatron = _passes("Megatron", lambda: switch_on(arguments.parse("", world_size=1)))
    ranks.say(versions.describe(device_type))
    checks: dict[str, Callable[[], str | None]] = {
        "collectives": lambda: numerics.collectives(device_type),
        "16-bit Newton-Schulz against fp64": lambda: numerics.low_precision(device_type),
        "sharded against whole": lambda: numerics.sharded(device_type),
    }
    hidden_size = args.hidden_size or (256 if device_type == "cpu" else 4096)
    if has_megatron:
        training = importlib.import_module("mindspeed_muon.cli.check.training")  # Megatron may be imported only now
        checks["the host's behaviours"] = training.behaviours
        checks["steps in bf16 against a plain computation"] = lambda: training.checked_steps(min(hidden_size, 1024))
        checks["overlap against none"] = training.overlap
        checks["save and load"] = lambda: training.save_and_load(args.save)
        memory = importlib.import_module("mindspeed_muon.cli.check.memory")
        checks["the flags that save memory"] = lambda: memory.choices_of_state(hidden_size, device_type)
    failed = ["Megatron"] * (not has_megatron) + [name for name, run in checks.items() if not _passes(name, run)]
    if failed:
        ranks.say(f"FAILED: {'; '.join(failed)}. Do not start a run on this set-up")
        return 1
    # They are opt-in, so a set-up on which they fail is still sound.
    with_kernels = has_triton(device_type) and _passes(
        "the optional kernels", lambda: kernels.against_plain(device_type)
    )
    timings = importlib.import_module("mindspeed_muon.cli.check.timings")
    with _without_the_hosts_logs():
        lines = timings.recommendation(hidden_size, device_type, with_kernels)
    ranks.say("\n".join(lines))
    return 0


def _passes(name: str, run: Callable[[], str | None]) -> bool:
    found, failure = None, None
    try:
        with _without_the_hosts_logs():
            found = run()
    except Exception as error:
        failure = f"rank {dist.get_rank()}: {type(error).__name__}: {error}"
        print(f"{name}, {failure}", file=sys.stderr, flush=True)  # now, in case the others wait in a collective
    failure = next(filter(None, gather(failure)), None)
    ranks.say(f"FAIL  {name}: {failure}" if failure else f"ok    {name}" + (f": {found}" if found else ""))
    return failure is None


@contextlib.contextmanager
def _without_the_hosts_logs() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)
