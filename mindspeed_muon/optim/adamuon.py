"""AdaMuon: Newton-Schulz on Adam's direction."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mindspeed_muon.config.values import NON_NEGATIVE, Values
from mindspeed_muon.core import rules
from mindspeed_muon.core.orthogonalize.coefficients import ADAMUON
from mindspeed_muon.core.plan.specs import ParamSpec
from mindspeed_muon.optim.grouping import checks
from mindspeed_muon.optim.grouping.checks import Group
from mindspeed_muon.optim.matrices import batcher, matrix_spec
from mindspeed_muon.optim.saving.state_dict import SavingOptimizer

_OPTIONS = {
    **checks.COMMON,
    **checks.MATRIX_LAYOUT,
    "betas": checks.BETAS,
    "nesterov": checks.among(True)._replace(described="none: the rule has one form, which takes no look-ahead"),
    "backend": checks.among("newtonschulz"),
    "ns_dtype": checks.NS_DTYPE,
    "eps": NON_NEGATIVE,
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
        eps: A matrix whose `M / sqrt(V)` has a smaller norm only decays, so it rests when its gradient stops.
        ns_dtype, state_dtype, master_remainders, check_interval: As for `Muon`.
    """

    # As the groups were added. A vector is a legal parameter, so only these show that matrices have been flattened.
    _matrix_count = 0
    _vectors: frozenset[Tensor] = frozenset()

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
        eps: float = 1e-7,
        state_dtype: torch.dtype | None = None,
        master_remainders: bool | None = None,
        check_interval: int | None = None,
    ) -> None:
        options = {"nesterov": nesterov, "backend": backend, "ns_dtype": ns_dtype, "eps": eps}
        defaults = {"lr": lr, "betas": betas, "weight_decay": weight_decay, **options}
        super().__init__(params, defaults, None, state_dtype, master_remainders, check_interval)

    def _options(self, group: Group) -> Mapping[str, Values]:
        return _OPTIONS

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_matrix_count": self._matrix_count, "_vectors": self._vectors}

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        added = self.param_groups[-1]["params"]
        self._matrix_count += sum(parameter.ndim > 1 for parameter in added)
        self._vectors |= {parameter for parameter in added if parameter.ndim < 2}

    def _check_parameters(self) -> None:
        parameters = [parameter for parameter, _ in self._members()]
        new_vectors = [p for p in parameters if p.ndim < 2 and p not in self._vectors and not checks.is_flattened(p)]
        if new_vectors and sum(parameter.ndim > 1 for parameter in parameters) < self._matrix_count:
            raise checks.zero_error(
                f"a parameter of shape {tuple(new_vectors[0].shape)} has taken the place of a matrix"
            )
        super()._check_parameters()

    def _spec(self, parameter: Tensor, group: Group) -> ParamSpec:
        if parameter.ndim < 2:
            return ParamSpec("", tuple(parameter.shape))
        return matrix_spec(parameter, group, most_stacked_axes=parameter.ndim)

    def _rule(self, group: Group, like: Tensor, is_matrix: bool) -> rules.Rule:
        if not is_matrix:
            return rules.AdaMuonForVectors()
        return rules.AdaMuon(batcher(like, ADAMUON, group["ns_dtype"], cutoff=float(group["eps"])))

    def _rates(self, group: Group) -> rules.Rates:
        return rules.Rates(checks.learning_rate(group), *map(float, (group["weight_decay"], *group["betas"])))
