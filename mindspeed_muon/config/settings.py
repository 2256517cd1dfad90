"""Every setting of the optimizer: its default, its flag's help, its checks, and whether it shapes the update."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from functools import wraps
from typing import Any

from mindspeed_muon.config.recipes import COVERED, RECIPES
from mindspeed_muon.config.spelling import flag
from mindspeed_muon.config.values import (
    DECLARATIONS,
    EXPONENT,
    FRACTION,
    MEBIBYTES,
    NON_NEGATIVE,
    PATTERNS,
    POSITIVE,
    SHARE,
    STEP_COUNT,
    SWITCH,
    Values,
    integer_from,
    one_of,
)

ADAMW_RMS = 0.2  # of AdamW's update at a learning rate of 1 (Moonlight, arXiv 2502.16982)


def _setting(default: Any, values: Values, text: str, shapes_update: bool = True) -> Any:
    return field(default=default, metadata={"values": values, "help": text, "shapes_update": shapes_update})


def _tuning(default: Any, values: Values, text: str) -> Any:
    """A setting that leaves the update as it is, so a resume does not take it from the checkpoint."""
    return _setting(default, values, text, shapes_update=False)


@dataclass(frozen=True, kw_only=True)
class MuonConfig:
    """Muon's settings for megatron.core, for `mindspeed_muon.mcore.build_optimizer`.

    Each field is a flag of docs/flags.md without its `--muon-`, and has its help text below. The scalar rule's
    learning rate and weight decay, and clipping, stay in Megatron's `OptimizerConfig`. At a resume, a field that
    shapes the update comes from the checkpoint unless it was passed here.

    Args:
        recipe: The name of a set of settings, which also turns `layer_wise` on. Those that are passed win over it.
        variant, momentum, beta2, nesterov, cautious_wd: The rule for matrices.
        scale_mode, extra_scale_factor, match_adamw_rms, lr, mup_rate, weight_decay: Their steps' size, and their decay.
        split_qkv, split_glu, split_per_head, split_mla, split_in_proj, blocks: How fused weights are cut up.
        exclude, include: Shell patterns that move parameters to the scalar rule, or to Muon.
        coefficient_type, num_ns_steps: Newton-Schulz's coefficient table and number of steps.
        fp32_matmul_prec, ns_algorithm, use_syrk, fused_kernels, panel_rows, scratch_mb: How it is computed.
        tp_mode: Whether tensor-parallel shards are orthogonalised alone or as a whole matrix.
        layer_wise, grad_sync: Whether and how data-parallel ranks share the state and the work.
        master_remainders, state_dtype, offload, offload_fraction: How the state is stored.
        scalar_optimizer, lion_beta1, lion_beta2, apply_wd_to_qk_layernorm: The rule for all other parameters.
        qk_clip, qk_clip_threshold, qk_clip_alpha, qk_clip_interval: The limit on attention logits.
        explain, check_interval, log_interval: What is printed, checked and logged.

    Raises:
        ValueError: If a value is bad, or would have no effect beside another.
    """

    recipe: str | None = _tuning(
        None, one_of(*RECIPES), "Train with layer-wise Muon and this set of settings. Typed flags win over it."
    )
    variant: str = _setting(
        "muon",
        one_of("muon", "normuon", "adamuon", "hyperball"),
        "The rule for matrices: Muon; with per-neuron normalisation; on Adam's direction; or at a constant norm.",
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
    mup_rate: bool = _setting(False, SWITCH, "Under --use-mup, give the matrices the rate of Adam's hidden weights.")
    weight_decay: float | None = _setting(None, NON_NEGATIVE, "A constant weight decay for the matrices alone.")

    split_qkv: bool = _setting(True, SWITCH, "Orthogonalise a fused QKV weight as one matrix, not as Q, K and V.")
    split_glu: bool = _setting(False, SWITCH, "Orthogonalise gate and up of a gated MLP apart, in experts too.")
    split_per_head: bool = _setting(False, SWITCH, "Orthogonalise each attention head's rows alone.")
    split_mla: bool = _setting(False, SWITCH, "Cut MLA's up-projections into their Q, rotary Q, K and V blocks.")
    split_in_proj: bool = _setting(
        False, SWITCH, "Orthogonalise each part of the fused in_proj of Mamba and gated DeltaNet alone."
    )
    exclude: tuple[str, ...] = _setting(
        (), PATTERNS, "Give the scalar rule to matrices whose names match one of these shell patterns."
    )
    include: tuple[str, ...] = _setting(
        (), PATTERNS, "Give Muon to 2-D parameters whose names match, even if excluded or an embedding."
    )
    blocks: tuple[str, ...] = _setting(
        (), DECLARATIONS, "Cut the fused weights that match into matrices of these rows: PATTERN=ROWS,ROWS[/GROUPS]."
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
    num_ns_steps: int = _setting(5, STEP_COUNT, "Number of Newton-Schulz steps (default: 5, or all of a longer table).")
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
        None, MEBIBYTES, "Cap on the temporary memory of a step, in MiB (default 1024 on an accelerator, 6 on a CPU)."
    )

    tp_mode: str = _setting(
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
    offload: bool = _tuning(False, SWITCH, "Keep masters and moments in pinned CPU memory.")
    offload_fraction: float = _tuning(1.0, SHARE, "The share of each rank's state that --muon-offload moves.")

    scalar_optimizer: str = _setting("adam", one_of("adam", "lion"), "The rule for all that is not a hidden matrix.")
    lion_beta1: float = _setting(0.95, FRACTION, "Weight of the momentum in Lion's update.")
    lion_beta2: float = _setting(0.98, FRACTION, "Weight of the old value in Lion's momentum.")
    apply_wd_to_qk_layernorm: bool = _setting(False, SWITCH, "Apply weight decay to q_layernorm and k_layernorm.")

    qk_clip: bool = _setting(
        False, SWITCH, "After each step, shrink the Q and K weights of heads whose logits passed the threshold."
    )
    qk_clip_threshold: float = _setting(100.0, POSITIVE, "The largest attention logit that QK-clip lets stand.")
    qk_clip_alpha: float = _setting(0.5, EXPONENT, "Q's share of the shrinking, as an exponent; K takes the rest.")
    qk_clip_interval: int = _setting(1, integer_from(1), "Measure and clip on every Nth step only.")
    explain: bool = _tuning(False, SWITCH, "At start-up, print what is done with each kind of weight, and why.")
    check_interval: int | None = _tuning(
        None,
        integer_from(0),
        "Check every Nth step against a plain computation, besides the first and the first after a load (0: none).",
    )
    log_interval: int = _tuning(
        0, integer_from(0), "Log update sizes, orthogonality, the largest logit and times every N steps (0: never)."
    )

    def __post_init__(self) -> None:
        for name in SETTINGS:
            object.__setattr__(self, name, checked(name, getattr(self, name)))
        for name, cause, reason in conflicts(vars(self)):
            if (name, cause) == ("extra_scale_factor", "match_adamw_rms"):
                raise ValueError(
                    f"--muon-match-adamw-rms and --muon-extra-scale-factor {self.extra_scale_factor:g} both scale "
                    "the step; keep one. verl's muon_match_adamw_update_rms sets that factor too. "
                    f"Together they equal --muon-extra-scale-factor {ADAMW_RMS * self.extra_scale_factor:g} alone"
                )
            way_out = "add that, or remove it" if reason.startswith("without") else "remove it"
            raise ValueError(f"{flag(name)} has no effect {reason}; {way_out}")

    @property
    def given(self) -> frozenset[str]:
        """The settings that were typed or passed, even at their defaults."""
        return vars(self)["_given"]  # type: ignore[no-any-return]

    def is_from_recipe(self, name: str) -> bool:
        """Such a setting is skipped where the model has no use for it. One that was given is an error there."""
        return self.recipe is not None and name in COVERED and name not in self.given

    @property
    def awaiting_load(self) -> Mapping[str, Any]:
        """Given values that are held back, because they need another setting that the checkpoint may supply."""
        return vars(self).get("_awaiting_load", {})  # type: ignore[no-any-return]

    @property
    def is_sliced(self) -> bool:
        """Whether the state lies in equal slices of the host's buckets."""
        return self.layer_wise and self.grad_sync == "reduce-scatter"

    @property
    def saves_memory(self) -> bool:
        return self.master_remainders or self.offload or self.state_dtype != "fp32"


def checked(name: str, value: Any) -> Any:
    """The value in Python's own type, if the setting may hold it."""
    values = SETTINGS[name]["values"]
    if value is None and DEFAULTS[name] is None:
        return None
    if not values.accepts(value):
        unknown = f"unknown {value!r}; choose from {', '.join(values.choices)}"
        cause = unknown if values.choices else f"got {value!r}; give {values.described}"
        raise ValueError(f"{flag(name)}: {cause}")
    return values.plain(value)


def _noting_what_is_given(init: Callable[..., None]) -> Callable[..., None]:
    @wraps(init)
    def __init__(self: MuonConfig, **settings: Any) -> None:
        if settings.get("recipe") and settings.keys() >= {*COVERED}:
            raise ValueError(
                "recipe has no effect when all of its settings are passed too, as dataclasses.replace passes them; "
                "call MuonConfig(recipe=...) with only those that you change"
            )
        init(self, **added_by_recipe(settings) | settings)
        vars(self)["_given"] = frozenset(settings)
        if "coefficient_type" in settings and "num_ns_steps" not in settings:
            from mindspeed_muon.core.orthogonalize.coefficients import usual_steps  # imports torch

            vars(self)["num_ns_steps"] = usual_steps(self.coefficient_type)

    return __init__


MuonConfig.__init__ = _noting_what_is_given(MuonConfig.__init__)  # type: ignore[method-assign]


def added_by_recipe(chosen: Mapping[str, Any]) -> dict[str, Any]:
    """What the chosen recipe adds. A value of its that cannot stand beside a chosen one gives way to the default."""
    if not isinstance(chosen.get("recipe"), str) or chosen["recipe"] not in RECIPES:
        return {}
    added = {name: value for name, value in RECIPES[chosen["recipe"]].items() if name not in chosen}
    is_resized = any(chosen.get(name, DEFAULTS[name]) != DEFAULTS[name] for name in STEP_SIZE)
    has_own_size = is_resized or "extra_scale_factor" in chosen  # a factor of 1 is a size too
    giving_way = set(STEP_SIZE if has_own_size else ())
    for name, cause, _ in conflicts(DEFAULTS | added | dict(chosen)):
        giving_way.add(name if name in added else cause)
    if "coefficient_type" in chosen:
        added.pop("num_ns_steps", None)  # it follows the table
    return {name: DEFAULTS[name] if name in giving_way else added[name] for name in added} | {"layer_wise": True}


def conflicts(values: Mapping[str, Any]) -> Iterator[tuple[str, str, str]]:
    """Yields each changed setting that would have no effect: its name, the setting that causes that, and why."""
    for cause, blocking, reason, names in _CONFLICTS:
        for name in names:
            if values[cause] == blocking and values[name] != getattr(MuonConfig, name):
                yield name, cause, reason


# While the first setting has that value, those at the end must keep their defaults.
_CONFLICTS = (
    ("scalar_optimizer", "adam", "without --muon-scalar-optimizer lion", ("lion_beta1", "lion_beta2")),
    ("variant", "muon", "without --muon-variant normuon or adamuon", ("beta2",)),
    (
        "variant",
        "adamuon",
        "with --muon-variant adamuon, which has its own",
        ("nesterov", "scale_mode", "coefficient_type", "num_ns_steps"),
    ),
    ("variant", "hyperball", "with --muon-variant hyperball, which has no second moment", ("beta2",)),
    (
        "variant",
        "hyperball",
        "with --muon-variant hyperball, whose rate is a share of each matrix's norm, and which has no decay",
        ("scale_mode", "extra_scale_factor", "match_adamw_rms", "weight_decay", "cautious_wd"),
    ),
    (
        "match_adamw_rms",
        True,
        "with --muon-match-adamw-rms, which sets the scale",
        ("scale_mode", "extra_scale_factor"),
    ),
    ("split_per_head", True, "with --muon-split-per-head, which splits further", ("split_qkv",)),
    ("use_syrk", True, "with --muon-use-syrk, which needs no panels", ("panel_rows",)),
    ("offload", False, "without --muon-offload", ("offload_fraction",)),
    ("qk_clip", False, "without --qk-clip", ("qk_clip_threshold", "qk_clip_alpha", "qk_clip_interval")),
)

SETTINGS = {setting.name: setting.metadata for setting in fields(MuonConfig)}
DEFAULTS = {name: getattr(MuonConfig, name) for name in SETTINGS}
CHOICES = {name: about["values"].choices for name, about in SETTINGS.items() if about["values"].choices}
UPDATE_SETTINGS = [name for name, about in SETTINGS.items() if about["shapes_update"]]
STEP_SIZE = ("match_adamw_rms", "extra_scale_factor", "scale_mode")
