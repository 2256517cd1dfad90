"""Every setting of the optimizer, checked when it is made."""

import math
from dataclasses import dataclass, fields
from typing import Any

CHOICES = {
    "scale_mode": ("spectral", "unit_rms_norm", "shape_scaling"),
    "fp32_matmul_prec": ("low", "medium", "high", "highest"),
    "coefficient_type": ("aol", "cans", "deepseekv4", "polar_express", "quintic", "simple"),
    "ns_algorithm": ("auto", "standard", "gram"),
    "tp_mode": ("blockwise", "duplicated", "distributed"),
    "grad_sync": ("reduce", "all-reduce"),
    "scalar_optimizer": ("adam", "lion"),
}
_UNPREFIXED = ("lion_beta1", "lion_beta2", "apply_wd_to_qk_layernorm")


def destination(field: str) -> str:
    """The attribute of Megatron's `args` that holds a field."""
    if field == "layer_wise":
        return "use_layer_wise_distributed_optimizer"
    return field if field in _UNPREFIXED else f"muon_{field}"


def flag(field: str) -> str:
    """The command-line flag that moves a field off its default."""
    irregular = {"layer_wise": "--use-distributed-optimizer", "split_qkv": "--muon-no-split-qkv"}
    return irregular.get(field, "--" + destination(field).replace("_", "-"))


@dataclass(frozen=True, kw_only=True)
class MuonConfig:
    """One field for each flag in docs/flags.md. Learning rate, decay and clipping stay with Megatron."""

    momentum: float = 0.95
    nesterov: bool = False
    split_qkv: bool = True
    scale_mode: str = "spectral"
    extra_scale_factor: float = 1.0
    fp32_matmul_prec: str = "medium"
    coefficient_type: str = "quintic"
    num_ns_steps: int = 5
    ns_algorithm: str = "auto"
    scratch_mb: float | None = None
    tp_mode: str = "blockwise"
    layer_wise: bool = False
    grad_sync: str = "reduce"
    scalar_optimizer: str = "adam"
    lion_beta1: float = 0.95
    lion_beta2: float = 0.98
    apply_wd_to_qk_layernorm: bool = False

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{flag(name)}: unknown {getattr(self, name)!r}; choose from {', '.join(choices)}")
        for name in ("nesterov", "split_qkv", "layer_wise", "apply_wd_to_qk_layernorm"):
            self._require(name, isinstance(getattr(self, name), bool), "True or False")
        for name in ("momentum", "lion_beta1", "lion_beta2"):
            value = getattr(self, name)
            self._require(name, _is_finite(value) and 0 <= value < 1, "a number from 0 up to, but not including, 1")
        self._require("extra_scale_factor", _is_positive(self.extra_scale_factor), "a finite number above 0")
        self._require("scratch_mb", self.scratch_mb is None or _is_positive(self.scratch_mb), "a finite number above 0")
        self._require("num_ns_steps", type(self.num_ns_steps) is int and self.num_ns_steps > 0, "an integer above 0")
        for name in ("lion_beta1", "lion_beta2"):
            if self.scalar_optimizer != "lion" and getattr(self, name) != getattr(MuonConfig, name):
                raise ValueError(f"{flag(name)} has no effect on Adam: add --muon-scalar-optimizer lion, or remove it")

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise ValueError(f"{flag(name)}: got {getattr(self, name)!r}; give {expected}")


def config_from(*sources: object) -> MuonConfig:
    """Read the fields off namespaces such as Megatron's `args`. A later source wins."""
    values: dict[str, Any] = {}
    for source in sources:
        for field in fields(MuonConfig):
            if hasattr(source, destination(field.name)):
                values[field.name] = getattr(source, destination(field.name))
    return MuonConfig(**values)


def _is_finite(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _is_positive(value: float) -> bool:
    return _is_finite(value) and value > 0
