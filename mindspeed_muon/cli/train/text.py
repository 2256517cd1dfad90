"""The training text, as bytes. A batch depends on the seed and the step alone, so every layout sees the same data."""

import io
from argparse import Namespace
from dataclasses import dataclass
from functools import cache
from pydoc_data.topics import topics
from typing import BinaryIO

import torch
from torch import Tensor

_VALIDATION_SHARE = 0.1


@dataclass(frozen=True)
class Text:
    """A file stays on disk, and only the windows that are drawn are read, so it may be of any size."""

    training: range
    validation: range
    args: Namespace

    @classmethod
    def load(cls, args: Namespace) -> "Text":
        try:
            size = _size(args)
        except OSError as error:
            raise ValueError(f"--data-path: cannot read {args.data_path}: {error.strerror}") from error
        held_out = int(size * _VALIDATION_SHARE)
        if held_out <= args.seq_length:
            needed = int((args.seq_length + 1) / _VALIDATION_SHARE)
            hint = "" if size else ", in a regular file: a device or a pipe has no size"
            raise ValueError(f"--data-path: {size} bytes are too few; this --seq-length needs {needed}{hint}")
        return cls(range(size - held_out), range(size - held_out, size), args)

    def training_batch(self, step: int) -> Tensor:
        return self._draw(self.training, self.args.seed * 1_000_003 + step)

    def validation_batch(self, index: int) -> Tensor:
        return self._draw(self.validation, index)

    def _draw(self, part: range, seed: int) -> Tensor:
        """[global batch, sequence + 1]"""
        length, generator = self.args.seq_length + 1, torch.Generator().manual_seed(seed % 2**32)
        starts = torch.randint(len(part) - length + 1, (self.args.global_batch_size,), generator=generator)
        windows = bytearray()
        with _open(self.args) as file:
            for start in starts.tolist():
                file.seek(part[start])
                windows += file.read(length)
        return torch.frombuffer(windows, dtype=torch.uint8).view(len(starts), length).long()


def _size(args: Namespace) -> int:
    if args.data_path is None:
        return len(_documentation())
    if size := args.data_path.stat().st_size:  # to open a pipe would be to wait for its writer
        _open(args).close()
    return int(size)


def _open(args: Namespace) -> BinaryIO:
    return io.BytesIO(_documentation()) if args.data_path is None else args.data_path.open("rb")


@cache
def _documentation() -> bytes:
    # Some topics repeat others' paragraphs, which would leak training text into the validation text.
    paragraphs = (paragraph for name in sorted(topics) for paragraph in topics[name].split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs)).encode()
