"""One optimizer for a whole model: Muon for groups of matrices and AdamW for the rest, as nanochat trains."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from mindspeed_muon.core.muon import Rates
from mindspeed_muon.core.records import Record
from mindspeed_muon.core.rule import Rule
from mindspeed_muon.optim import checks
from mindspeed_muon.optim.base import OwnedOptimizer, Work, default_ranks
from mindspeed_muon.optim.checks import Group
from mindspeed_muon.optim.fused import adamw_step_fused, check_ns_steps, nanochat_rule
from mindspeed_muon.optim.matrices import matrix_record

_DEFAULTS: dict[str, Group] = {
    "adamw": {"lr": 3e-4, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.0},
    "muon": {"lr": 0.02, "momentum": 0.95, "ns_steps": 5, "beta2": 0.95, "weight_decay": 0.0, "ns_dtype": None},
}
_SHARED_OUT_FROM = 2**14  # elements; an AdamW parameter this large is split by rows over the ranks


class MuonAdamW(OwnedOptimizer):
    """Each group has a `kind`, "muon" or "adamw". docs/optimizers.md gives their options and the rule."""

    def __init__(self, param_groups: Any) -> None:
        super().__init__(param_groups, {})

    def _check(self, group: Group) -> None:
        checks.check_choice("kind", group.get("kind"), _DEFAULTS)
        own, other = sorted(_DEFAULTS, key=lambda kind: kind != group["kind"])
        for name in _DEFAULTS[other].keys() - _DEFAULTS[own].keys():
            checks.require(name not in group, name, group.get(name), f"it to a group of kind {other!r} only")
        group.update({**_DEFAULTS[own], **group})
        checks.check_rates(group)
        checks.check_parameters(group, least_dimensions=2 if own == "muon" else 0)
        if own == "adamw":
            checks.check_betas(group["betas"])
            checks.check_non_negative("eps", group["eps"])
        else:
            checks.check_fraction("momentum", group["momentum"])
            checks.check_fraction("beta2", group["beta2"] or 0)
            checks.check_ns_dtype(group["ns_dtype"])
            check_ns_steps(group["ns_steps"])

    def _place(self) -> None:
        for group in self.param_groups:  # callers may edit a group between steps
            checks.check_choice("kind", group.get("kind"), _DEFAULTS)
        super()._place()

    def _record(self, parameter: Tensor, group: Group) -> Record:
        if group["kind"] == "muon":
            return matrix_record(parameter, group)
        return Record("", tuple(parameter.shape), embedding=parameter.numel() >= _SHARED_OUT_FROM)

    def _rule(self, group: Group, like: Tensor) -> Rule:
        return nanochat_rule(like, group["ns_steps"], group["ns_dtype"])

    def _rates(self, group: Group) -> Rates:
        return Rates(checks.learning_rate(group), group["weight_decay"], group["momentum"], group["beta2"] or 0.0)

    def _state_shapes(self, parameter: Tensor, record: Record, group: Group) -> dict[str, tuple[int, ...]]:
        if group["kind"] == "muon":
            return super()._state_shapes(parameter, record, group)
        return dict.fromkeys(("exp_avg", "exp_avg_sq"), record.shape)

    def _update(self, work: Work, group: Group) -> None:
        if group["kind"] == "muon":
            super()._update(work, group)
            return
        rates = (checks.learning_rate(group), *group["betas"], group["eps"], group["weight_decay"])
        for weight, gradient, state in zip(work.weights, work.gradients, work.states, strict=True):
            state["step"] = state.get("step", 0) + 1
            adamw_step_fused(weight, gradient, state["exp_avg"], state["exp_avg_sq"], state["step"], *rates)


class DistMuonAdamW(MuonAdamW):
    """MuonAdamW in place of DDP: it averages the gradients itself, and each rank keeps the state of its share only."""

    _averages_gradients = True

    def __init__(self, param_groups: Any, *, process_group: dist.ProcessGroup | None = None) -> None:
        ranks = default_ranks(process_group)
        if ranks is None:
            raise ValueError("DistMuonAdamW needs torch.distributed; call init_process_group first, or use MuonAdamW")
        OwnedOptimizer.__init__(self, param_groups, {}, ranks)
