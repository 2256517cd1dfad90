"""Every setting of the optimizer, checked when it is made."""

import math
from dataclasses import dataclass, fields
from typing import Any

CHOICES = {
    "variant": ("muon", "normuon", "adamuon"),
    "scale_mode": ("spectral", "unit_rms_norm", "shape_scaling"),
    "fp32_matmul_prec": ("low", "medium", "high", "highest"),
    "coefficient_type": ("aol", "cans", "deepseekv4", "polar_express", "quintic", "simple"),
    "ns_algorithm": ("auto", "standard", "gram"),
    "tp_mode": ("blockwise", "duplicated", "distributed"),
    "grad_sync": ("reduce", "all-reduce"),
    "scalar_optimizer": ("adam", "lion"),
}
_UNPREFIXED = ("lion_", "apply_wd_to_qk_layernorm", "qk_clip")


def destination(field: str) -> str:
    """The attribute of Megatron's `args` that holds a field."""
    if field == "layer_wise":
        return "use_layer_wise_distributed_optimizer"
    return field if field.startswith(_UNPREFIXED) else f"muon_{field}"


def flag(field: str) -> str:
    """The command-line flag that moves a field off its default."""
    irregular = {"layer_wise": "--use-distributed-optimizer", "split_qkv": "--muon-no-split-qkv"}
    return irregular.get(field, "--" + destination(field).replace("_", "-"))


@dataclass(frozen=True, kw_only=True)
class MuonConfig:
    """One field for each flag in docs/flags.md. Learning rate, decay and clipping stay with Megatron."""

    variant: str = "muon"
    momentum: float = 0.95
    beta2: float = 0.95
    nesterov: bool = False
    cautious_wd: bool = False
    scale_mode: str = "spectral"
    extra_scale_factor: float = 1.0
    match_adamw_rms: bool = False
    lr: float | None = None

    split_qkv: bool = True
    split_glu: bool = False
    split_per_head: bool = False
    split_mla: bool = False
    exclude: tuple[str, ...] = ()
    include: tuple[str, ...] = ()

    fp32_matmul_prec: str = "medium"
    coefficient_type: str = "quintic"
    num_ns_steps: int = 5
    ns_algorithm: str = "auto"
    use_syrk: bool = False
    scratch_mb: float | None = None

    tp_mode: str = "blockwise"
    layer_wise: bool = False
    grad_sync: str = "reduce"

    scalar_optimizer: str = "adam"
    lion_beta1: float = 0.95
    lion_beta2: float = 0.98
    apply_wd_to_qk_layernorm: bool = False

    qk_clip: bool = False
    qk_clip_threshold: float = 100.0
    qk_clip_alpha: float = 0.5
    qk_clip_interval: int = 1
    log_interval: int = 0

    def __post_init__(self) -> None:
        for name in ("exclude", "include"):
            patterns = getattr(self, name)
            is_list = isinstance(patterns, list | tuple) and all(isinstance(pattern, str) for pattern in patterns)
            self._require(name, is_list, "a list of name patterns")
            object.__setattr__(self, name, tuple(patterns))
        self._check_values()
        self._check_effects()

    def _check_values(self) -> None:
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{flag(name)}: unknown {getattr(self, name)!r}; choose from {', '.join(choices)}")
        for field in fields(self):
            if isinstance(field.default, bool):
                self._require(field.name, isinstance(getattr(self, field.name), bool), "True or False")
        for name in ("momentum", "beta2", "lion_beta1", "lion_beta2"):
            value = getattr(self, name)
            self._require(name, is_finite(value) and 0 <= value < 1, "a number from 0 up to, but not including, 1")
        for name in ("extra_scale_factor", "qk_clip_threshold", "scratch_mb", "lr"):
            value = getattr(self, name)
            self._require(name, self.is_default(name) or (is_finite(value) and value > 0), "a finite number above 0")
        for name, least in {"num_ns_steps": 1, "qk_clip_interval": 1, "log_interval": 0}.items():
            value = getattr(self, name)
            self._require(name, type(value) is int and value >= least, f"an integer of {least} or more")
        self._require("qk_clip_alpha", is_finite(self.qk_clip_alpha) and 0 <= self.qk_clip_alpha <= 1, "0 to 1")

    def _check_effects(self) -> None:
        """A setting that nothing would read is a mistake."""
        idle: dict[str, tuple[Any, ...]] = {
            "without --muon-scalar-optimizer lion": (self.scalar_optimizer != "lion", "lion_beta1", "lion_beta2"),
            "without --muon-variant normuon or adamuon": (self.variant == "muon", "beta2"),
            "with --muon-variant adamuon, which has its own": (
                self.variant == "adamuon",
                *("nesterov", "scale_mode", "coefficient_type", "num_ns_steps"),
            ),
            "with --muon-match-adamw-rms, which sets the scale": (self.match_adamw_rms, "scale_mode"),
            "with --muon-split-per-head, which splits further": (self.split_per_head, "split_qkv"),
            "without --qk-clip": (not self.qk_clip, "qk_clip_threshold", "qk_clip_alpha", "qk_clip_interval"),
        }
        for reason, (applies, *names) in idle.items():
            for name in names:
                if applies and not self.is_default(name):
                    raise ValueError(f"{flag(name)} has no effect {reason}; remove it")

    def is_default(self, name: str) -> bool:
        return bool(getattr(self, name) == getattr(MuonConfig, name))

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


def is_finite(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
