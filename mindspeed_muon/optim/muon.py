"""Muon for the hidden matrices of a plain PyTorch model."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_muon.config.settings import CHOICES
from mindspeed_muon.config.values import FRACTION, NON_NEGATIVE, STEP_COUNT, Values, is_finite
from mindspeed_muon.core import rules
from mindspeed_muon.core.engine import Engine
from mindspeed_muon.core.orthogonalize.coefficients import Coefficients, usual_steps, why_unsound
from mindspeed_muon.core.orthogonalize.coefficients import coefficients as named_table
from mindspeed_muon.core.plan.specs import ParamSpec
from mindspeed_muon.optim import hyperball
from mindspeed_muon.optim.distributed.replicas import default_group
from mindspeed_muon.optim.grouping import checks
from mindspeed_muon.optim.grouping.checks import Group
from mindspeed_muon.optim.matrices import batcher, matrix_spec
from mindspeed_muon.optim.saving.state_dict import SavingOptimizer

_OPTIONS = {
    **checks.COMMON,
    **checks.MATRIX_LAYOUT,
    "momentum": FRACTION,
    "nesterov": checks.FLAG,
    "backend": checks.among("newtonschulz5"),
    "backend_steps": STEP_COUNT,
    "scale_mode": checks.among(*CHOICES["scale_mode"]),
    "ns_dtype": checks.NS_DTYPE,
    "eps": NON_NEGATIVE,
    "variant": checks.among(None, "muon", hyperball.HYPERBALL),
}


class _Untyped(int):
    """Tells the default of `backend_steps` from the same number when a caller types it."""


_DEFAULT_TABLES_STEPS = _Untyped(5)


class Muon(SavingOptimizer):
    """Muon (Jordan et al., 2024): `W = (1 - lr·wd) W - lr · scale · NewtonSchulz(momentum)`.

    Args:
        params: Matrices, or groups of them. Three axes are a stack of matrices, and more are a convolution unless
            the group has `stacked`. `muon_blocks`, on a parameter or its group, cuts a fused weight into matrices.
        lr: A number, or a tensor of one.
        momentum: Weight of the old value in the gradient's moving average.
        nesterov: Orthogonalise a look-ahead mix of gradient and momentum.
        backend: "newtonschulz5", the only one.
        backend_steps: Number of Newton-Schulz steps. If not given, the table runs to its end; a named one takes five
            steps at least.
        variant: With "hyperball", each matrix keeps its norm, and a step moves it by `lr` times that.
        weight_decay: Decoupled, as in AdamW.
        scale_mode: For m outputs and n inputs, `scale` is sqrt(max(1, m / n)) with "shape_scaling",
            sqrt(max(m, n)) with "spectral", and sqrt(m / n) with "unit_rms_norm".
        coefficients: A table's name, or (a, b, c) for each step. A table that does not orthogonalise is refused.
        ns_dtype: Of the iteration. By default fp16 on an accelerator, fp32 on a CPU, and fp64 for fp64 parameters.
        eps: The least norm that the momentum is divided by, so that a matrix comes to rest when its gradient stops.
        process_group: The ranks that are replicas (default: all). They share the matrices out and exchange the new
            weights. Averaging the gradients remains DDP's job, and each step checks that it has been done.
        shard: With False, each rank does all the work and sends nothing. With "state", it keeps only the momentum of
            its own matrices, and `state_dict` needs `consolidate_state_dict` first.
        compile: Compile each group's update as one graph.
        state_dtype: `torch.bfloat16` halves the moments. Arithmetic stays in fp32.
        master_remainders: By default 16-bit weights are completed to fp32, so that small updates add up. False saves
            that memory, and loses every update below half a weight's last digit.
        check_interval: The first step, and the first after a load, is checked against a plain computation. N also
            checks every Nth step, and 0 none.
    """

    _compile = False

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 0.02,
        momentum: float = 0.95,
        nesterov: bool = True,
        backend: str = "newtonschulz5",
        backend_steps: int | None = _DEFAULT_TABLES_STEPS,
        *,
        variant: str | None = None,
        weight_decay: float = 0.0,
        scale_mode: str = "shape_scaling",
        coefficients: str | Sequence[tuple[float, float, float]] = "simple",
        ns_dtype: torch.dtype | None = None,
        eps: float = 1e-7,
        process_group: dist.ProcessGroup | None = None,
        shard: bool | Literal["state"] = True,
        compile: bool = False,
        state_dtype: torch.dtype | None = None,
        master_remainders: bool | None = None,
        check_interval: int | None = None,
    ) -> None:
        checks.check("shard", shard, checks.among(True, False, "state"))
        checks.check("compile", compile, checks.FLAG)
        checks.require(bool(shard) or process_group is None, "process_group", process_group, "none with shard=False")
        self._compile, self._shards_state = compile, shard == "state"
        given = {"compile": compile, "process_group": process_group is not None, "shard": shard in (False, "state")}
        if names := [name for name in given if given[name]]:
            self._why_no_dtensors = f"{names[-1]} is for whole parameters; remove it"
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "nesterov": nesterov,
            "backend": backend,
            "backend_steps": None if backend_steps is _DEFAULT_TABLES_STEPS else backend_steps,
            "weight_decay": weight_decay,
            "scale_mode": scale_mode,
            "coefficients": coefficients,
            "ns_dtype": ns_dtype,
            "eps": eps,
            "variant": variant,
        }
        ranks = default_group(process_group) if shard else None
        super().__init__(params, defaults, ranks, state_dtype, master_remainders, check_interval)

    def _options(self, group: Group) -> Mapping[str, Values]:
        steps, names = group["backend_steps"], CHOICES["coefficient_type"]

        def is_table(table: Any) -> bool:
            if isinstance(table, str):
                return table in names
            return isinstance(table, Sequence) and len(table) == steps and all(map(_is_triple, table))

        described = f"one of {', '.join(names)}, or (a, b, c) for each of the {steps} steps"
        return {**_OPTIONS, "coefficients": Values(described, is_table, lambda table: table)}

    def _implied(self, group: Group) -> Group:
        return {"kind": "muon", "use_muon": True, "ns_steps": group["backend_steps"], "compile": self._compile}

    def _takes_only_matrices(self, group: Group) -> bool:
        return True

    def _check(self, group: Group) -> None:
        if group["backend_steps"] is None:
            group["backend_steps"] = _steps_of(group["coefficients"])
        super()._check(group)
        _table(group)

    def _spec(self, parameter: Tensor, group: Group) -> ParamSpec:
        return matrix_spec(parameter, group)

    def _rule(self, group: Group, like: Tensor, is_matrix: bool) -> rules.Muon:
        rule = rules.Hyperball if hyperball.is_chosen(group) else rules.Muon
        return rule(batcher(like, _table(group), group["ns_dtype"]), group["nesterov"], group["scale_mode"])

    def _rates(self, group: Group) -> rules.Rates:
        decay, momentum, eps = (float(group[name]) for name in ("weight_decay", "momentum", "eps"))
        return rules.Rates(checks.learning_rate(group), decay, momentum, floor=eps)

    def _new_engine(self, rule: rules.Rule, specs: Sequence[ParamSpec]) -> Engine:
        if not self._compile:
            return Engine(rule, specs)
        from mindspeed_muon.optim.compiled import CompiledEngine  # imports the compiler

        return CompiledEngine(rule, specs, self._group is not None and not self._shards_state)


def _steps_of(table: object) -> int:
    """For a table that comes without a number of steps. What is no table is refused later, under its own name."""
    if isinstance(table, str):
        return usual_steps(table if table in CHOICES["coefficient_type"] else "simple")
    return len(table) if isinstance(table, Sequence) and table else usual_steps("simple")


def _is_triple(row: object) -> bool:
    return isinstance(row, Sequence) and len(row) == 3 and all(map(is_finite, row))


def _table(group: Group) -> Coefficients:
    given = group["coefficients"]
    if isinstance(given, str):
        return named_table(given, group["backend_steps"])
    checks.require(len(given) == group["backend_steps"], "backend_steps", group["backend_steps"], "the table's length")
    table = tuple((float(a), float(b), float(c)) for a, b, c in given)
    if reason := why_unsound(table):
        raise ValueError(f"coefficients: this table does not orthogonalise: {reason}")
    return table
