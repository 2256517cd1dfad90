"""fp32 values in 16 bits: a master as the remainder of its bf16 weight, and a moment rounded so that it never stalls.

All of these work in place, on a flat fp32 tensor.
"""

import torch
from torch import Tensor

_LOW_BITS = 2**16
_GOLDEN_STEP = 40503  # 2**16 over the golden ratio: its multiples spread most evenly over the low bits


def add_remainders(weights: Tensor, remainders: Tensor) -> None:
    """From widened bf16 weights to their masters."""
    # Below a weight that something else has set to zero, the bits would wrap round to a NaN.
    weights.view(torch.int32).add_(torch.where(weights == 0, remainders.clamp(min=0), remainders))


def take_remainders(masters: Tensor) -> Tensor:
    """Returns the low bits, signed. A cast of `masters` to bf16 then gives the weights that these belong to."""
    remainders = masters.view(torch.int16)[::2].clone(memory_format=torch.contiguous_format)
    # A signed remainder cannot be half a step above its weight, so a tie has to round away from zero.
    masters.view(torch.int32).bitwise_or_(1)
    return remainders


def round_with_dither(values: Tensor, step: int | Tensor) -> None:
    """To bf16's digits, up or down, so that over the steps a change smaller than the last digit still counts.

    The dither depends on the step alone. So replicas, a resume and any other layout round alike.
    """
    # CUDA's NaN has all of its low bits set, so the dither would carry into the sign and leave -0.
    values.nan_to_num_(torch.nan, torch.inf, -torch.inf)
    values.view(torch.int32).add_((step % _LOW_BITS) * _GOLDEN_STEP % _LOW_BITS).bitwise_and_(-_LOW_BITS)
