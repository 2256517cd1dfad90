"""The command-line flags. Defaults, choices and destinations come from MuonConfig."""

from argparse import SUPPRESS, ArgumentParser, Namespace
from typing import Any

from mindspeed_muon.config import CHOICES, MuonConfig, destination, flag

OPTIMIZER_NAMES = ("muon", "dist_muon")

_HELP = {
    "variant": "The rule for matrices: Muon, Muon with per-neuron normalisation, or Muon on Adam's direction.",
    "momentum": "Weight of the old value in the gradient's moving average.",
    "beta2": "Weight of the old value in the second moment of normuon and adamuon.",
    "nesterov": "Orthogonalise a look-ahead mix of gradient and momentum.",
    "cautious_wd": "Decay a matrix's weights only where the update also shrinks them.",
    "scale_mode": "How the update grows with the matrix's shape.",
    "extra_scale_factor": "A further factor on the update of every matrix.",
    "match_adamw_rms": "Take steps of AdamW's size, so that its learning rate and weight decay carry over.",
    "lr": "Peak learning rate of the matrices, on the schedule of --lr.",
    "split_qkv": "Orthogonalise a fused QKV weight as one matrix, not as Q, K and V.",
    "split_glu": "Orthogonalise gate and up of a gated MLP apart, in experts too.",
    "split_per_head": "Orthogonalise each attention head's rows alone.",
    "split_mla": "Cut MLA's up-projections into their Q, rotary Q, K and V blocks.",
    "exclude": "Give the scalar rule to matrices whose names match one of these shell patterns.",
    "include": "Give Muon to 2-D parameters whose names match, even if excluded or an embedding.",
    "fp32_matmul_prec": "The least precision allowed in Newton-Schulz: 16 bits (low, medium), TF32 (high) or fp32.",
    "coefficient_type": f"Newton-Schulz coefficient table: {', '.join(CHOICES['coefficient_type'])}.",
    "num_ns_steps": "Number of Newton-Schulz steps.",
    "ns_algorithm": "Form of the iteration; auto takes whichever needs fewer FLOPs for each shape.",
    "use_syrk": "Compute symmetric products with a Triton kernel (CUDA only; not yet timed on a GPU).",
    "scratch_mb": "Cap on the temporary memory of a step, in MiB (default 1024 on an accelerator, 16 on a CPU).",
    "tp_mode": "Orthogonalise each tensor-parallel shard alone (blockwise), or the whole matrix.",
    "grad_sync": "In layer-wise training, reduce each gradient to its owner only, or to all ranks.",
    "scalar_optimizer": "The rule for everything that is not a hidden matrix.",
    "lion_beta1": "Weight of the momentum in Lion's update.",
    "lion_beta2": "Weight of the old value in Lion's momentum.",
    "apply_wd_to_qk_layernorm": "Apply weight decay to q_layernorm and k_layernorm.",
    "qk_clip": "After each step, shrink the Q and K weights of heads whose logits passed the threshold.",
    "qk_clip_threshold": "The largest attention logit that QK-clip lets stand.",
    "qk_clip_alpha": "Q's share of the shrinking, as an exponent; K takes the rest.",
    "qk_clip_interval": "Measure and clip on every Nth step only.",
    "log_interval": "Log update sizes, orthogonality, the largest logit and phase times every N steps (0: never).",
}


def add_arguments(parser: ArgumentParser) -> list[str]:
    """Add what the parser lacks. Returns the fields whose flags were already there, and so are the host's."""
    existing = {option: action for action in parser._actions for option in action.option_strings}
    if (optimizer := existing.get("--optimizer")) and optimizer.choices is not None:
        optimizer.choices = list(dict.fromkeys([*optimizer.choices, *OPTIMIZER_NAMES]))
    group = parser.add_argument_group(title="muon_optimizer")
    for field, text in _HELP.items():
        if flag(field) not in existing:
            group.add_argument(flag(field), dest=destination(field), help=text, **_kind(field))
    return [field for field, text in _HELP.items() if flag(field) in existing and existing[flag(field)].help != text]


def _kind(field: str) -> dict[str, Any]:
    default = getattr(MuonConfig, field)
    if isinstance(default, bool):
        return {"action": "store_false" if default else "store_true"}
    if isinstance(default, tuple):
        return {"action": "extend", "nargs": "+", "default": [], "metavar": "PATTERN"}
    # MindSpeed's flag for the coefficients lists no choices; MuonConfig checks the name.
    choices = list(CHOICES[field]) if field in CHOICES and field != "coefficient_type" else None
    return {"type": float if default is None else type(default), "default": default, "choices": choices}


def read_command_line() -> Namespace:
    """`--optimizer`, if it is there, and our flags, before the host has parsed anything."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--optimizer", default=SUPPRESS)
    add_arguments(parser)
    return parser.parse_known_args()[0]


def is_selected(args: object) -> bool:
    return getattr(args, "optimizer", None) in OPTIMIZER_NAMES


def changed_fields(args: object) -> list[str]:
    values = {field: getattr(args, destination(field)) for field in _HELP if hasattr(args, destination(field))}
    return [field for field, value in values.items() if value not in (getattr(MuonConfig, field), [])]
