"""Muon for the hidden matrices of a plain PyTorch model."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_muon.config import CHOICES, is_finite
from mindspeed_muon.core.coefficients import coefficients as named_table
from mindspeed_muon.core.muon import MuonUpdate, Rates
from mindspeed_muon.core.records import Record
from mindspeed_muon.core.rule import Rule
from mindspeed_muon.optim import checks
from mindspeed_muon.optim.base import OwnedOptimizer, default_ranks
from mindspeed_muon.optim.checks import Group
from mindspeed_muon.optim.matrices import batcher, matrix_record


class Muon(OwnedOptimizer):
    """Muon (Jordan et al., 2024): `W = (1 - lr·wd) W - lr · scale · NewtonSchulz(momentum)`.

    Once torch.distributed is initialised, the ranks of `process_group` (default: all) share the matrices out
    and exchange the new weights; `shard=False` makes each rank do everything. It does not average gradients:
    that is DDP's job. docs/optimizers.md describes the arguments.
    """

    _compile = False

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 0.02,
        momentum: float = 0.95,
        nesterov: bool = True,
        backend: str = "newtonschulz5",
        backend_steps: int = 5,
        *,
        weight_decay: float = 0.0,
        scale_mode: str = "shape_scaling",
        coefficients: str | Sequence[tuple[float, float, float]] = "simple",
        ns_dtype: torch.dtype | None = None,
        process_group: dist.ProcessGroup | None = None,
        shard: bool = True,
        compile: bool = False,
    ) -> None:
        checks.require(shard or process_group is None, "process_group", process_group, "none with shard=False")
        self._compile = compile
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "nesterov": nesterov,
            "backend": backend,
            "backend_steps": backend_steps,
            "weight_decay": weight_decay,
            "scale_mode": scale_mode,
            "coefficients": coefficients,
            "ns_dtype": ns_dtype,
        }
        super().__init__(params, defaults, default_ranks(process_group) if shard else None)

    def _check(self, group: Group) -> None:
        checks.check_parameters(group, least_dimensions=2)
        checks.check_rates(group)
        checks.check_fraction("momentum", group["momentum"])
        checks.check_choice("backend", group["backend"], ["newtonschulz5"])
        checks.check_choice("scale_mode", group["scale_mode"], CHOICES["scale_mode"])
        checks.check_ns_dtype(group["ns_dtype"])
        steps, table = group["backend_steps"], group["coefficients"]
        checks.require(type(steps) is int and steps > 0, "backend_steps", steps, "an integer above 0")
        if isinstance(table, str):
            checks.check_choice("coefficients", table, CHOICES["coefficient_type"])
        else:
            is_table = isinstance(table, Sequence) and len(table) == steps and all(map(_is_triple, table))
            checks.require(is_table, "coefficients", table, f"a name, or (a, b, c) for each of the {steps} steps")

    def _record(self, parameter: Tensor, group: Group) -> Record:
        return matrix_record(parameter, group)

    def _rule(self, group: Group, like: Tensor) -> Rule:
        table = group["coefficients"]
        table = named_table(table, group["backend_steps"]) if isinstance(table, str) else tuple(map(tuple, table))
        matrices = batcher(like, table, group["ns_dtype"])
        return Rule(matrices, nesterov=group["nesterov"], scale_mode=group["scale_mode"], allow_tf32=False)

    def _rates(self, group: Group) -> Rates:
        return Rates(checks.learning_rate(group), group["weight_decay"], group["momentum"])

    def _new_update(self, rule: Rule, records: list[Record]) -> MuonUpdate:
        if not self._compile:
            return MuonUpdate(rule, records)
        from mindspeed_muon.optim.compiled import CompiledUpdate  # imports the compiler

        return CompiledUpdate(rule, records)


def _is_triple(row: object) -> bool:
    return isinstance(row, Sequence) and len(row) == 3 and all(map(is_finite, row))
