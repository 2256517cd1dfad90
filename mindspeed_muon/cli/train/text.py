"""The training text, as bytes. A batch depends on the seed and the step alone, so every layout sees the same data."""

from argparse import Namespace
from dataclasses import dataclass
from pydoc_data.topics import topics

import torch
from torch import Tensor

_VALIDATION_SHARE = 0.1


@dataclass(frozen=True)
class Text:
    training: Tensor
    validation: Tensor
    args: Namespace

    @classmethod
    def load(cls, args: Namespace) -> "Text":
        if args.data_path is None:
            # Some topics repeat others' paragraphs, which would leak training text into the validation text.
            paragraphs = (paragraph for name in sorted(topics) for paragraph in topics[name].split("\n\n"))
            content = "\n\n".join(dict.fromkeys(paragraphs)).encode()
        else:
            try:
                content = args.data_path.read_bytes()
            except OSError as error:
                raise ValueError(f"--data-path: cannot read {args.data_path}: {error.strerror}") from error
        held_out = int(len(content) * _VALIDATION_SHARE)
        if held_out <= args.seq_length:
            needed = int((args.seq_length + 1) / _VALIDATION_SHARE)
            raise ValueError(f"--data-path: {len(content)} bytes are too few; this --seq-length needs {needed}")
        tokens = torch.frombuffer(bytearray(content), dtype=torch.uint8)
        return cls(tokens[:-held_out], tokens[-held_out:], args)

    def training_batch(self, step: int) -> Tensor:
        return self._draw(self.training, self.args.seed * 1_000_003 + step)

    def validation_batch(self, index: int) -> Tensor:
        return self._draw(self.validation, index)

    def _draw(self, tokens: Tensor, seed: int) -> Tensor:
        """[global batch, sequence + 1]"""
        windows = tokens.unfold(0, self.args.seq_length + 1, 1)
        generator = torch.Generator().manual_seed(seed % 2**32)
        return windows[torch.randint(len(windows), (self.args.global_batch_size,), generator=generator)].long()
