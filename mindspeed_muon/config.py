"""Every setting of the optimizer: its default, its flag's help, its checks, and whether it shapes the update."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, NamedTuple


def is_finite(value: Any) -> bool:
    try:
        return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    except OverflowError:  # an integer too large for a float
        return False


class Values(NamedTuple):
    """What a setting may hold."""

    described: str
    accepts: Callable[[Any], bool]
    plain: Callable[[Any], Any]  # to Python's own type: a NumPy number in a checkpoint would keep it from loading
    choices: tuple[str, ...] = ()


def one_of(*choices: str) -> Values:
    return Values(f"one of {', '.join(choices)}", choices.__contains__, str, choices)


def integer_from(least: int) -> Values:
    def accepts(value: Any) -> bool:
        return is_finite(value) and isinstance(value, Integral) and int(value) >= least

    return Values(f"an integer of {least} or more", accepts, int)


SWITCH = Values("True or False", lambda value: isinstance(value, bool), bool)
POSITIVE = Values("a finite number above 0", lambda value: is_finite(value) and value > 0, float)
NON_NEGATIVE = Values("a number of 0 or more", lambda value: is_finite(value) and value >= 0, float)
FRACTION = Values("a number from 0 up to, but not including, 1", lambda v: is_finite(v) and 0 <= v < 1, float)
_EXPONENT = Values("0 to 1", lambda value: is_finite(value) and 0 <= value <= 1, float)
_SHARE = Values("a number above 0, and at most 1", lambda value: is_finite(value) and 0 < value <= 1, float)
_MEBIBYTES = Values("a number above 0, and at most 1e12", lambda value: is_finite(value) and 0 < value <= 1e12, float)
STEP_COUNT = Values("an integer from 1 to 1000", lambda value: integer_from(1).accepts(value) and value <= 1000, int)
_PATTERNS = Values(
    "a list of name patterns", lambda v: isinstance(v, list | tuple) and all(isinstance(p, str) for p in v), tuple
)
_DECLARATIONS = Values(
    "words of the form PATTERN=ROWS,ROWS or PATTERN=ROWS,ROWS/GROUPS",
    lambda v: _PATTERNS.accepts(v) and all(re.fullmatch(r".+=[1-9]\d*(,[1-9]\d*)*(/[1-9]\d*)?", word) for word in v),
    tuple,
)


def _setting(default: Any, values: Values, text: str, shapes_update: bool = True) -> Any:
    return field(default=default, metadata={"values": values, "help": text, "shapes_update": shapes_update})


def _tuning(default: Any, values: Values, text: str) -> Any:
    """A setting that may change at a resume without a warning."""
    return _setting(default, values, text, shapes_update=False)


@dataclass(frozen=True, kw_only=True)
class MuonConfig:
    """One field for each flag in docs/flags.md, named without `--muon-`. A bad value raises ValueError.

    The scalar rule's learning rate and weight decay, and clipping, stay in Megatron's `OptimizerConfig`.
    """

    variant: str = _setting(
        "muon",
        one_of("muon", "normuon", "adamuon"),
        "The rule for matrices: Muon, Muon with per-neuron normalisation, or Muon on Adam's direction.",
    )
    momentum: float = _setting(0.95, FRACTION, "Weight of the old value in the gradient's moving average.")
    beta2: float = _setting(0.95, FRACTION, "Weight of the old value in the second moment of normuon and adamuon.")
    nesterov: bool = _setting(False, SWITCH, "Orthogonalise a look-ahead mix of gradient and momentum.")
    cautious_wd: bool = _setting(False, SWITCH, "Decay a matrix's weights only where the update also shrinks them.")
    scale_mode: str = _setting(
        "spectral", one_of("spectral", "unit_rms_norm", "shape_scaling"), "How the update grows with the shape."
    )
    extra_scale_factor: float = _setting(1.0, POSITIVE, "A further factor on the update of every matrix.")
    match_adamw_rms: bool = _setting(
        False, SWITCH, "Take steps of AdamW's size, so that its learning rate and weight decay carry over."
    )
    lr: float | None = _setting(None, POSITIVE, "Peak learning rate of the matrices, on the schedule of --lr.")
    weight_decay: float | None = _setting(None, NON_NEGATIVE, "A constant weight decay for the matrices alone.")

    split_qkv: bool = _setting(True, SWITCH, "Orthogonalise a fused QKV weight as one matrix, not as Q, K and V.")
    split_glu: bool = _setting(False, SWITCH, "Orthogonalise gate and up of a gated MLP apart, in experts too.")
    split_per_head: bool = _setting(False, SWITCH, "Orthogonalise each attention head's rows alone.")
    split_mla: bool = _setting(False, SWITCH, "Cut MLA's up-projections into their Q, rotary Q, K and V blocks.")
    exclude: tuple[str, ...] = _setting(
        (), _PATTERNS, "Give the scalar rule to matrices whose names match one of these shell patterns."
    )
    include: tuple[str, ...] = _setting(
        (), _PATTERNS, "Give Muon to 2-D parameters whose names match, even if excluded or an embedding."
    )
    blocks: tuple[str, ...] = _setting(
        (), _DECLARATIONS, "Cut the fused weights that match into matrices of these rows: PATTERN=ROWS,ROWS[/GROUPS]."
    )

    fp32_matmul_prec: str = _tuning(
        "medium",
        one_of("low", "medium", "high", "highest"),
        "The least precision allowed in Newton-Schulz: 16 bits (low, medium), TF32 (high) or fp32.",
    )
    coefficient_type: str = _setting(
        "quintic",
        one_of("aol", "cans", "deepseekv4", "polar_express", "quintic", "simple"),
        "Newton-Schulz coefficient table: aol, cans, deepseekv4, polar_express, quintic or simple.",
    )
    num_ns_steps: int = _setting(5, STEP_COUNT, "Number of Newton-Schulz steps.")
    ns_algorithm: str = _tuning(
        "auto", one_of("auto", "standard", "gram"), "Form of the iteration; auto chooses for each shape and device."
    )
    use_syrk: bool = _tuning(False, SWITCH, "Compute symmetric products with a Triton kernel (CUDA only).")
    fused_kernels: bool = _tuning(
        False, SWITCH, "Triton kernels for the passes around Newton-Schulz, and for QK-clip's maximum (CUDA only)."
    )
    panel_rows: int | None = _tuning(
        None, integer_from(16), "Least rows in a panel of a symmetric product (1024 on an accelerator, 128 on a CPU)."
    )
    scratch_mb: float | None = _tuning(
        None, _MEBIBYTES, "Cap on the temporary memory of a step, in MiB (default 1024 on an accelerator, 6 on a CPU)."
    )

    tp_mode: str = _tuning(
        "blockwise",
        one_of("blockwise", "duplicated", "distributed"),
        "Orthogonalise each tensor-parallel shard alone (blockwise), or the whole matrix.",
    )
    layer_wise: bool = _tuning(False, SWITCH, "")  # its flag is the host's
    grad_sync: str = _tuning(
        "reduce-scatter",
        one_of("reduce-scatter", "reduce", "all-reduce"),
        "In layer-wise training, scatter the gradients in equal slices as for Adam; or give each parameter to one "
        "rank, and reduce its gradient to that rank or to all.",
    )

    master_remainders: bool = _tuning(False, SWITCH, "Keep only the 16 bits of each master that its bf16 weight lacks.")
    state_dtype: str = _tuning(
        "fp32",
        one_of("fp32", "bf16", "bf16-first", "bf16-second"),
        "How the moments are stored: all of them, or the first or second ones alone. Arithmetic stays in fp32.",
    )
    offload: bool = _tuning(False, SWITCH, "Keep masters and moments in pinned host memory.")
    offload_fraction: float = _tuning(1.0, _SHARE, "The share of each rank's state that --muon-offload moves.")

    scalar_optimizer: str = _setting("adam", one_of("adam", "lion"), "The rule for all that is not a hidden matrix.")
    lion_beta1: float = _setting(0.95, FRACTION, "Weight of the momentum in Lion's update.")
    lion_beta2: float = _setting(0.98, FRACTION, "Weight of the old value in Lion's momentum.")
    apply_wd_to_qk_layernorm: bool = _setting(False, SWITCH, "Apply weight decay to q_layernorm and k_layernorm.")

    qk_clip: bool = _setting(
        False, SWITCH, "After each step, shrink the Q and K weights of heads whose logits passed the threshold."
    )
    qk_clip_threshold: float = _setting(100.0, POSITIVE, "The largest attention logit that QK-clip lets stand.")
    qk_clip_alpha: float = _setting(0.5, _EXPONENT, "Q's share of the shrinking, as an exponent; K takes the rest.")
    qk_clip_interval: int = _setting(1, integer_from(1), "Measure and clip on every Nth step only.")
    explain: bool = _tuning(False, SWITCH, "At start-up, print what is done with each kind of weight, and why.")
    log_interval: int = _tuning(
        0, integer_from(0), "Log update sizes, orthogonality, the largest logit and times every N steps (0: never)."
    )

    def __post_init__(self) -> None:
        for setting in fields(self):
            value, values = getattr(self, setting.name), setting.metadata["values"]
            if value is None and setting.default is None:
                continue
            if not values.accepts(value):
                unknown = f"unknown {value!r}; choose from {', '.join(values.choices)}"
                cause = unknown if values.choices else f"got {value!r}; give {values.described}"
                raise ValueError(f"{flag(setting.name)}: {cause}")
            object.__setattr__(self, setting.name, values.plain(value))
        self._check_effects()

    @property
    def is_sliced(self) -> bool:
        """Whether the state lies in equal slices of the host's buckets."""
        return self.layer_wise and self.grad_sync == "reduce-scatter"

    @property
    def saves_memory(self) -> bool:
        return self.master_remainders or self.offload or self.state_dtype != "fp32"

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
            "with --muon-use-syrk, which needs no panels": (self.use_syrk, "panel_rows"),
            "without --muon-offload": (not self.offload, "offload_fraction"),
            "without --qk-clip": (not self.qk_clip, "qk_clip_threshold", "qk_clip_alpha", "qk_clip_interval"),
        }
        for reason, (applies, *names) in idle.items():
            for name in names:
                if applies and getattr(self, name) != getattr(MuonConfig, name):
                    raise ValueError(f"{flag(name)} has no effect {reason}; remove it")


SETTINGS = {setting.name: setting.metadata for setting in fields(MuonConfig)}
CHOICES = {name: about["values"].choices for name, about in SETTINGS.items() if about["values"].choices}
_UNPREFIXED = ("lion_", "apply_wd_to_qk_layernorm", "qk_clip")


def destination(name: str) -> str:
    """The attribute of Megatron's `args` that holds a field."""
    if name == "layer_wise":
        return "use_layer_wise_distributed_optimizer"
    return name if name.startswith(_UNPREFIXED) else f"muon_{name}"


def flag(name: str) -> str:
    """The command-line flag that moves a field off its default."""
    irregular = {"layer_wise": "--use-distributed-optimizer", "split_qkv": "--muon-no-split-qkv"}
    return irregular.get(name, "--" + destination(name).replace("_", "-"))
