"""Checksums of fp32 tensors that add up over shards, so that any layout can check what another has saved."""

from collections.abc import Sequence

import torch
from torch import Tensor

_PRIME, _COLUMN_PRIME, _MULTIPLIER = 2**31 - 1, 32749, 12347
_MOST_COLUMNS, _MOST_ELEMENTS = 2**15, 2**22  # at once: no int64 sum overflows, and scratch stays small


def checksum(version: int, tensor: Tensor, offset: Sequence[int] = (), whole: Sequence[int] = ()) -> int:
    """For `tensor`, which starts at `offset` in a tensor of shape `whole`, whose first axes it may lack.

    The sum of the bit patterns, each weighted by its row and its column. Version 1 had no weights.
    """
    bits = tensor.detach().contiguous().view(-1).view(torch.int32)
    if version == 1 or not bits.numel():
        return sum(int(part.long().sum().cpu()) for part in bits.split(_MOST_ELEMENTS))
    whole = whole or tensor.shape or (1,)
    shape, offset = (*[1] * (len(whole) - tensor.ndim), *tensor.shape), offset or [0] * len(whole)
    rows = torch.zeros((), dtype=torch.int64, device="cpu")
    for size, start, length in zip(shape[:-1], offset, whole, strict=False):
        rows = rows[..., None] * length + torch.arange(start, start + size, device="cpu")
    sums = torch.zeros(rows.numel(), dtype=torch.int64, device="cpu")
    for index, columns in enumerate(bits.view(-1, shape[-1]).split(_MOST_COLUMNS, dim=1)):
        places = offset[-1] + index * _MOST_COLUMNS + torch.arange(columns.shape[1], device="cpu")
        weights = (places * _MULTIPLIER % _COLUMN_PRIME + 1).to(bits.device)
        parts = columns.split(_MOST_ELEMENTS // columns.shape[1])
        sums += torch.cat([part.long().mul_(weights).sum(1) for part in parts]).cpu() % _PRIME
    return int((sums % _PRIME * (rows.flatten() * _MULTIPLIER % (_PRIME - 1) + 1) % _PRIME).sum()) % _PRIME


def total(version: int, parts: Sequence[int]) -> int:
    return sum(parts) if version == 1 else sum(parts) % _PRIME
