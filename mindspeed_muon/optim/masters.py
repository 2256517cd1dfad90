"""The digits that a 16-bit weight lacks, without which it would lose every small update.

A bf16 weight is the upper half of its fp32 master, so only the lower half is kept: the remainder, in 16 bits. An fp16
weight has its whole master beside it. In both forms zeros add nothing to the weight, so zeros are how they start.
"""

from typing import Any

import torch
from torch import Tensor

REMAINDER, MASTER_WEIGHT = "master_remainder", "master_weight"
NAME_FOR = {torch.bfloat16: REMAINDER, torch.float16: MASTER_WEIGHT}
STORED_AS = {REMAINDER: torch.int16, MASTER_WEIGHT: torch.float32}
SAVED_AS = {REMAINDER: torch.int32, MASTER_WEIGHT: torch.float32}  # neither gloo nor NCCL has int16


def prepare(entry: dict[str, Any], weight: Tensor, name: str | None) -> Tensor | None:
    """Leave only the master of that name in a parameter's state, taken back from a caller who has moved or cast it."""
    for other in STORED_AS.keys() - {name}:  # the model has been cast
        entry.pop(other, None)
    if name is None:
        return None
    master = entry[name] if name in entry else weight.new_zeros(weight.shape, dtype=STORED_AS[name])
    if name == REMAINDER and master.is_floating_point():  # rounding may have carried it out of range
        master = master.float().clamp(-(2**15), 2**15 - 1)
    entry[name] = master = master.to(weight.device, STORED_AS[name]).contiguous()
    return master


def follow_weight(master: Tensor, weight: Tensor) -> None:
    """Where something else has written an fp16 weight, its master starts again from that. A remainder needs no help."""
    torch.where(master.to(weight.dtype) == weight, master, weight, out=master)
