"""Norms and counts over the whole model. Each element is counted on one rank, and every rank takes part."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor


def global_norm(counted: Sequence[Tensor], device: torch.device, copies: Sequence[Tensor] = ()) -> float:
    """The norm of `counted` over all ranks. It is not finite if any of `counted` or of their `copies` is not."""
    # The copies are weighted by zero, which leaves only their infinities and NaNs.
    total = _sum_of_squares(counted, device) + 0 * _sum_of_squares(copies, device)
    dist.all_reduce(total)
    return math.sqrt(total.item())


def _sum_of_squares(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    if not tensors:
        return torch.zeros(1, device=device)
    return torch.stack(torch._foreach_norm(list(tensors))).square_().sum(0, keepdim=True)


def global_zero_count(counted: Sequence[Tensor], device: torch.device) -> int:
    total = torch.full((1,), sum(tensor.numel() for tensor in counted), dtype=torch.int64, device=device)
    for tensor in counted:
        total -= torch.count_nonzero(tensor)
    dist.all_reduce(total)
    return int(total.cpu())  # Ascend documents item() for fp32 only
