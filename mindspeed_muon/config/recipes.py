"""The named sets of `MuonConfig`'s settings. docs/recipes.md gives the source of each value.

Every recipe names the same settings, so that none is left to a host's default or to another recipe's checkpoint.
"""

from typing import Any

# Moonlight, arXiv 2502.16982, on which the others build.
_MOONLIGHT: dict[str, Any] = {
    "variant": "muon",
    "momentum": 0.95,
    "nesterov": True,
    "match_adamw_rms": True,
    "scale_mode": "spectral",
    "extra_scale_factor": 1.0,
    "mup_rate": True,
    "coefficient_type": "simple",
    "num_ns_steps": 5,
    "split_qkv": True,
    "split_glu": True,
    "split_per_head": False,
    "split_mla": False,
    "split_in_proj": False,
    "tp_mode": "duplicated",
    "qk_clip": False,
}

RECIPES: dict[str, dict[str, Any]] = {
    "standard": {**_MOONLIGHT, "split_mla": True, "split_in_proj": True},
    "moonlight": _MOONLIGHT,
    "kimi-k2": {**_MOONLIGHT, "qk_clip": True},  # arXiv 2507.20534; its threshold and exponent are our defaults
    "deepseek-v4": {  # arXiv 2606.19348
        **_MOONLIGHT,
        "match_adamw_rms": False,
        "extra_scale_factor": 0.18,
        "coefficient_type": "deepseekv4",
        "num_ns_steps": 10,
    },
}
COVERED = tuple(_MOONLIGHT)
