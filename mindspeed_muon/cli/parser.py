"""Errors in one line, with the file and line of the flag at fault."""

import re
from argparse import ArgumentParser
from collections.abc import Iterable
from typing import NoReturn

_LONGEST_ERROR = 1200


class Parser(ArgumentParser):
    def __init__(self, command: str, description: str | None, words: list[str]) -> None:
        super().__init__(prog=f"mindspeed-muon {command}", description=description, allow_abbrev=False)
        self._words = words

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {locate(message, self._words)}\n")


def locate(message: str, words: Iterable[str]) -> str:
    """Put before an error the file and line of the first word that it names, if a file gave that word."""
    origins = {word.partition("=")[0]: getattr(word, "origin", "") for word in words}
    named = re.findall(r"--[\w-]+", message)
    if message.startswith("unrecognized arguments: "):
        named = [word.partition("=")[0] for word in message.split()[2:]]
    origin = next((origins[name] for name in named if name in origins), "")
    return shorten(origin + message)


def shorten(message: str) -> str:
    """An error quotes its input, which can be megabytes long. The cause stands at one end or the other."""
    if len(message) > _LONGEST_ERROR:
        return f"{message[: _LONGEST_ERROR // 2]} ... {message[-_LONGEST_ERROR // 2 :]}"
    return message
