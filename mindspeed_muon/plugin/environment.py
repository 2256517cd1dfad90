"""The flag file that the variable MINDSPEED_MUON_FLAGS names, for a framework that owns the command line."""

import os
from argparse import ArgumentParser, Namespace
from typing import Any, NoReturn

from mindspeed_muon import flag_files
from mindspeed_muon.config.spelling import host_flag
from mindspeed_muon.flag_files import limits
from mindspeed_muon.flag_files.errors import locate
from mindspeed_muon.hosts.megatron.settings import OPTIMIZER_NAMES, TYPED, choose_for_recipe
from mindspeed_muon.plugin.arguments import SWITCHES, add_arguments

VARIABLE = "MINDSPEED_MUON_FLAGS"
_APPLIED = "muon_flag_file"  # on arguments that have the file's flags, so that no other process adds them again


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def is_set() -> bool:
    return bool(os.environ.get(VARIABLE))


def read() -> Namespace:
    """Only what the file gives, under the names that Megatron's arguments have for it."""
    if not is_set():
        return Namespace()
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("--optimizer", choices=OPTIMIZER_NAMES)
    parser.add_argument("--use-distributed-optimizer", action="store_true")
    add_arguments(parser)
    words = list[str]()
    try:
        words = flag_files.expand([f"@{os.environ[VARIABLE]}"])
        if not words:  # the framework would train with Adam
            raise ValueError(f"{os.environ[VARIABLE]} has no flags; write some, or unset the variable")
        limits.require("the number of flags", sum(word.startswith("-") for word in words), limits.FLAGS)
        parsed, unknown = parser.parse_known_args(words)
        if unknown:
            raise ValueError(f"unrecognized arguments: {unknown[0]} (the file takes only Muon's flags)")
        choose_for_recipe(parsed)
    except ValueError as error:
        raise ValueError(f"{VARIABLE}: {locate(str(error), words)}") from None
    switches = [name for name in ("optimizer", "use_distributed_optimizer", *SWITCHES) if getattr(parsed, name)]
    return Namespace(**{name: _plain(getattr(parsed, name)) for name in (*getattr(parsed, TYPED), *switches)})


def _plain(value: Any) -> Any:
    """The words of a file know their lines, and a checkpoint's arguments must not need that class."""
    if isinstance(value, list):
        return list(map(str, value))
    return str(value) if isinstance(value, str) else value


def apply(args: Any) -> None:
    """Give Megatron's arguments the file's flags, as if they had been typed."""
    if not is_set() or hasattr(args, _APPLIED):
        return
    given, typed = vars(read()), getattr(args, TYPED, ())
    if "optimizer" in given and getattr(args, "optimizer", "adam") not in ("adam", "muon"):
        if args.optimizer not in OPTIMIZER_NAMES:
            raise ValueError(f"{VARIABLE}: Muon takes the place of Adam only, and this is --optimizer {args.optimizer}")
        given["optimizer"] = args.optimizer  # dist_muon says more than the file's muon
    for name, value in given.items():
        if name in typed and getattr(args, name) != value:
            raise ValueError(
                f"{host_flag(name)} is given twice, as {getattr(args, name)!r} on the command line and as {value!r} "
                f"in the file that {VARIABLE} names; remove one"
            )
    vars(args).update(given)
    vars(args).update({TYPED: (*typed, *given), _APPLIED: os.environ[VARIABLE]})
