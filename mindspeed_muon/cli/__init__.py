"""`mindspeed-muon COMMAND ...` and `torchrun -m mindspeed_muon SCRIPT ...`."""

import importlib
import sys
from collections.abc import Sequence
from pathlib import Path

from mindspeed_muon import __version__
from mindspeed_muon.cli.flag_files import FlagFileError, expand

_COMMANDS = {
    "train": "train a small GPT with megatron.core, on whichever device is there",
    "plan": "show what each rank of a launch would hold, compute and send",
    "check": "test the devices, the collectives and the host before a long run",
    "bench": "time optimizer steps",
}
_USAGE = "\n".join(
    [
        "usage: mindspeed-muon COMMAND [FLAG | @FILE]...",
        "       torchrun ... -m mindspeed_muon SCRIPT [FLAG | @FILE]...",
        "",
        *(f"  {name:7} {text}" for name, text in _COMMANDS.items()),
        "  SCRIPT  run a Megatron script, such as pretrain_gpt.py, with --optimizer muon available",
    ]
)


def main(argv: Sequence[str] | None = None) -> int:
    first, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if first in ("-h", "--help", "--version"):
        print(__version__ if first == "--version" else _USAGE)
        return 0
    if first not in _COMMANDS and not Path(first).is_file():
        print(f"mindspeed-muon: {first!r} is neither a command nor a script\n\n{_USAGE}", file=sys.stderr)
        return 2
    try:
        flags = expand(rest)
    except FlagFileError as error:
        print(f"mindspeed-muon: {error}", file=sys.stderr)
        return 2
    if first in _COMMANDS:
        return int(importlib.import_module(f"mindspeed_muon.cli.{first}").main(flags))
    importlib.import_module("mindspeed_muon.cli.launcher").launch(first, flags)
    return 0
