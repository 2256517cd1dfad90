"""AdaMuon: Newton-Schulz on Adam's direction."""

from typing import Any

import torch
from torch import Tensor

from mindspeed_muon.core.coefficients import ADAMUON
from mindspeed_muon.core.muon import Rates, decay, update_moments
from mindspeed_muon.core.records import Record
from mindspeed_muon.core.rule import MOMENTUM, SECOND_MOMENT, Rule
from mindspeed_muon.core.variants import adam_direction, normalize_rms
from mindspeed_muon.optim import checks
from mindspeed_muon.optim.base import OwnedOptimizer, Work
from mindspeed_muon.optim.checks import Group
from mindspeed_muon.optim.matrices import batcher, stacked_record


class AdaMuon(OwnedOptimizer):
    """`W = (1 - lr·wd) W - lr · O / rms(O)`, with `O = NewtonSchulz(M / sqrt(V))` and no bias correction.

    The last two axes of a parameter are its matrices; a vector skips Newton-Schulz. The paper of this name
    differs: it takes the second moment after Newton-Schulz.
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
    ) -> None:
        options = {"nesterov": nesterov, "backend": backend, "ns_dtype": ns_dtype}
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay, **options})

    def _check(self, group: Group) -> None:
        checks.check_parameters(group)
        checks.check_rates(group)
        checks.check_betas(group["betas"])
        checks.check_choice("backend", group["backend"], ["newtonschulz"])
        checks.check_ns_dtype(group["ns_dtype"])
        if group["nesterov"] is not True:
            raise ValueError(
                "nesterov: AdaMuon's rule has one form, which takes no look-ahead; leave this argument out"
            )

    def _record(self, parameter: Tensor, group: Group) -> Record:
        if parameter.ndim < 2:
            return Record("", tuple(parameter.shape))
        rows, columns = parameter.shape[-2:]
        return stacked_record(parameter, parameter.numel() // (rows * columns), rows, columns)

    def _rule(self, group: Group, like: Tensor) -> Rule:
        return Rule(batcher(like, ADAMUON, group["ns_dtype"]), "adamuon", allow_tf32=False)

    def _rates(self, group: Group) -> Rates:
        return Rates(checks.learning_rate(group), group["weight_decay"], *group["betas"])

    def _update(self, work: Work, group: Group) -> None:
        if (matrices := work.only(lambda record: bool(record.blocks))).records:
            super()._update(matrices, group)
        if (vectors := work.only(lambda record: not record.blocks)).records:
            rates = self._rates(group)
            update_moments(vectors.gradients, vectors.states, rates)
            decay(vectors.weights, rates.lr * rates.weight_decay)
            for weight, state in zip(vectors.weights, vectors.states, strict=True):
                direction = adam_direction(state[MOMENTUM].clone(), state[SECOND_MOMENT].clone())
                normalize_rms(direction.view(1, 1, -1))
                weight.sub_(direction.mul_(rates.lr))
