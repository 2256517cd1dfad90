"""Copying lists of tensors. Every use of `torch._foreach_copy_` goes through here, since devices get some wrong."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from mindspeed_muon.core.device import traits


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """As `copy_` on each pair, in as few launches as are safe."""
    if not targets:
        return
    casts_any_layout = traits(targets[0].device.type).casts_strided_lists
    # In many releases CUDA's kernel writes every target in the dtype of the first (pytorch#173383).
    by_dtypes: dict[object, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
    for target, source in zip(targets, sources, strict=True):
        if casts_any_layout or target.dtype == source.dtype or (target.is_contiguous() and source.is_contiguous()):
            alike = by_dtypes[target.dtype, source.dtype]
            alike[0].append(target)
            alike[1].append(source)
        else:
            target.copy_(source)
    for alike in by_dtypes.values():
        torch._foreach_copy_(*alike)  # noqa: TID251
