"""AdaMuon: Newton-Schulz on Adam's direction."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mindspeed_muon.config import Values
from mindspeed_muon.core import rules
from mindspeed_muon.core.orthogonalize.coefficients import ADAMUON
from mindspeed_muon.core.plan.records import Record
from mindspeed_muon.optim import checks
from mindspeed_muon.optim.checks import Group
from mindspeed_muon.optim.matrices import batcher, matrix_record
from mindspeed_muon.optim.saving import SavingOptimizer

_OPTIONS = {
    **checks.COMMON,
    **checks.MATRIX_LAYOUT,
    "betas": checks.BETAS,
    "nesterov": checks.among(True)._replace(described="none: the rule has one form, which takes no look-ahead"),
    "backend": checks.among("newtonschulz"),
    "ns_dtype": checks.NS_DTYPE,
}


class AdaMuon(SavingOptimizer):
    """`W = (1 - lr·wd) W - lr · O / rms(O)`, with `O = NewtonSchulz(M / sqrt(V))` and no bias correction.

    The paper of this name differs: it takes the second moment after Newton-Schulz.

    Args:
        params: Parameters or groups. The last two axes of each are its matrices; a vector skips Newton-Schulz.
        lr: A number, or a tensor of one.
        betas: Weights of the old values in `M` and `V`.
        weight_decay: Decoupled, as in AdamW.
        nesterov: Only its default is accepted.
        backend: Only its default is accepted.
        ns_dtype, state_dtype, master_remainders: As for `Muon`.
    """

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.8, 0.95),
        weight_decay: float = 1e-2,
        nesterov: bool = True,
        backend: str = "newtonschulz",
        *,
        ns_dtype: torch.dtype | None = None,
        state_dtype: torch.dtype | None = None,
        master_remainders: bool = False,
    ) -> None:
        options = {"nesterov": nesterov, "backend": backend, "ns_dtype": ns_dtype}
        defaults = {"lr": lr, "betas": betas, "weight_decay": weight_decay, **options}
        super().__init__(params, defaults, None, state_dtype, master_remainders)

    def _options(self, group: Group) -> Mapping[str, Values]:
        return _OPTIONS

    def _check(self, group: Group) -> None:
        checks.check_parameters(group)
        super()._check(group)

    def _record(self, parameter: Tensor, group: Group) -> Record:
        if parameter.ndim < 2:
            return Record("", tuple(parameter.shape))
        return matrix_record(parameter, group, most_stacked_axes=parameter.ndim)

    def _rule(self, group: Group, like: Tensor, is_matrix: bool) -> rules.Rule:
        return rules.AdaMuon(batcher(like, ADAMUON, group["ns_dtype"])) if is_matrix else rules.AdaMuonForVectors()

    def _rates(self, group: Group) -> rules.Rates:
        return rules.Rates(checks.learning_rate(group), *map(float, (group["weight_decay"], *group["betas"])))
