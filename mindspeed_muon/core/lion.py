"""The Lion update (Chen et al., 2023), in place.

W = (1 - lr·wd) W - lr · sign(β₁ M + (1 - β₁) G)
M = β₂ M + (1 - β₂) G
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor


@torch.no_grad()
def lion_step(
    weights: Sequence[Tensor],
    momenta: Sequence[Tensor],
    gradients: Sequence[Tensor],
    lr: float,
    weight_decay: float,
    betas: tuple[float, float],
    scratch_bytes: int,
) -> None:
    for weight, momentum, gradient in _portions((weights, momenta, gradients), max(1, scratch_bytes // 4)):
        signs = torch._foreach_lerp(momentum, gradient, 1 - betas[0])
        torch._foreach_sign_(signs)
        if weight_decay:
            torch._foreach_mul_(weight, 1 - lr * weight_decay)
        torch._foreach_add_(weight, signs, alpha=-lr)
        torch._foreach_lerp_(momentum, gradient, 1 - betas[1])
        del signs  # or two portions would be held at once


def _portions(columns: Sequence[Sequence[Tensor]], most_elements: int) -> Iterator[list[list[Tensor]]]:
    """Parallel lists of tensors, cut and regrouped so that no list holds more than `most_elements`."""
    portion: list[list[Tensor]] = [[] for _ in columns]
    held = 0
    for tensors in zip(*columns, strict=True):
        for pieces in zip(*(tensor.view(-1).split(most_elements) for tensor in tensors), strict=True):
            if held + pieces[0].numel() > most_elements:
                yield portion
                portion, held = [[] for _ in columns], 0
            for column, piece in zip(portion, pieces, strict=True):
                column.append(piece)
            held += pieces[0].numel()
    if held:
        yield portion
