"""`@file` arguments: flags as they would stand in a shell script, pasted into a file."""

import codecs
import os
import re
import shlex
import unicodedata
from argparse import ArgumentParser
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NoReturn

# Everything before a comment. As in a shell, `#` starts one only at the beginning of a word.
_BEFORE_COMMENT = re.compile(r"""(?:"(?:\\.|[^"\\])*"|'[^']*'|\\.|(?<=\S)#|[^#])*""")
_SINGLE_QUOTED = re.compile(r"'[^']*'|\\\$")
_TYPOGRAPHIC_QUOTE = re.compile(r"[\u2018\u2019\u201c\u201d]")
# A byte-order mark before a flag or a comment is where a file without a final newline was joined to the next.
_JOIN = re.compile(r"\ufeff(?=--|[@#])")
_HIDDEN_FLAG = re.compile(r"(^\s|[^\w\t\n -~]|\u3164)\s*--[a-z]")  # U+3164 is a blank that counts as a letter
_LOOKALIKES = "\u2212\u2500\u30fc\uff70\uff20"  # of - and @, apart from Unicode's dashes


class FlagFileError(ValueError):
    pass


class Word(str):
    """An argument that remembers the file and line it came from."""

    origin: str


def expand(arguments: Iterable[str], folder: Path = Path(), reading: tuple[Path, ...] = ()) -> list[str]:
    """Replace each `@file` by its words. A file may name another, relative to itself."""
    words: list[str] = []
    for argument in arguments:
        if not argument.startswith("@"):
            _check_visible(argument)
            words.append(argument)
            continue
        path = folder / os.path.expanduser(argument[1:])
        where = f"{argument.origin}: " if isinstance(argument, Word) else ""
        try:
            content = path.read_bytes()
        except OSError as error:
            raise FlagFileError(f"{where}{argument}: cannot read {path}: {error.strerror}") from error
        if path.resolve() in reading:
            raise FlagFileError(f"{where}{path} includes itself")
        words += expand(_words(path, content), path.parent, (*reading, path.resolve()))
    return words


def _check_visible(word: str) -> None:
    """A flag with a character that only looks right would be taken for a value, or for another flag."""
    name, where = word.partition("=")[0], f"{word.origin}: " if isinstance(word, Word) else ""
    first = "".join(character for character in name if unicodedata.category(character) != "Cf").strip()[:1]
    looks_like_flag = first in ("", "@", *_LOOKALIKES) or unicodedata.category(first) == "Pd"
    if looks_like_flag and not name.isascii():
        odd = unicodedata.name(next(character for character in name if not character.isascii()), "unnamed").lower()
        raise FlagFileError(f"{where}{word!a} has a typographic or invisible character ({odd}); type it again")
    if _HIDDEN_FLAG.search(word):
        raise FlagFileError(f"{where}{word!a} is one word, so the flag in it would be lost; use a plain space")


def _words(path: Path, content: bytes) -> Iterator[Word]:
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
    lines = enumerate(re.split(r"\r\n|\r|\n", text), start=1)
    for number, line in ((number, part) for number, whole in lines for part in _JOIN.split(whole)):
        code = _BEFORE_COMMENT.match(line.replace("\u00a0", " ").replace("\ufeff", ""))
        assert code is not None  # the pattern also matches nothing
        try:
            for value in _split(code[0].rstrip().removesuffix("\\")):
                word = Word(value)
                word.origin = f"{path}:{number}"
                yield word
        except ValueError as error:
            raise FlagFileError(f"{path}:{number}: {error}") from error


def _split(code: str) -> list[str]:
    if "\ufffd" in code or "\0" in code:
        raise ValueError("this is not UTF-8 text; save the file as UTF-8")
    if _TYPOGRAPHIC_QUOTE.search(code):
        raise ValueError('a typographic quote; type " instead')
    if variable := re.search(r"\$[\w{(]\S*", _SINGLE_QUOTED.sub("", code)):
        raise ValueError(f"{variable[0]} is not expanded in a flag file; give that flag on the command line")
    return shlex.split(code)


def locate(message: str, words: Iterable[str]) -> str:
    """Put before an error the file and line of the first word that it names, if a file gave that word."""
    origins = {word.partition("=")[0]: getattr(word, "origin", None) for word in words}
    named = re.findall(r"--[\w-]+", message)
    if message.startswith("unrecognized arguments: "):
        named = [word.partition("=")[0] for word in message.split()[2:]]
    origin = next((origins[name] for name in named if name in origins), None)
    return message if origin is None else f"{origin}: {message}"


class Parser(ArgumentParser):
    """Reports an error in one line, with the file and line of the flag at fault."""

    def __init__(self, command: str, description: str | None, words: list[str]) -> None:
        super().__init__(prog=f"mindspeed-muon {command}", description=description, allow_abbrev=False)
        self._words = words

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {locate(message, self._words)}\n")
