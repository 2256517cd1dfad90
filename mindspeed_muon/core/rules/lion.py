"""Lion (Chen et al., 2023).

W = (1 - lr·wd) W - lr · sign(β₁ M + (1 - β₁) G)
M = β₂ M + (1 - β₂) G
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from mindspeed_muon.core.rules.adamw import EXP_AVG
from mindspeed_muon.core.rules.base import ElementwiseRule, Moments, Rates, Scalar, decay, move_towards


@dataclass(frozen=True)
class Lion(ElementwiseRule):
    name = "Lion"
    moments: ClassVar[tuple[str, ...]] = (EXP_AVG,)

    portion_elements: int | None = None

    def update(
        self, weights: list[Tensor], gradients: list[Tensor], moments: Moments, rates: Rates, steps: Sequence[Scalar]
    ) -> None:
        signs = torch._foreach_lerp(moments[EXP_AVG], gradients, float(1 - rates.beta1))
        torch._foreach_sign_(signs)
        decay(weights, rates.lr * rates.weight_decay)
        torch._foreach_add_(weights, signs, alpha=float(-rates.lr))
        move_towards(moments[EXP_AVG], gradients, rates.beta2)
