"""The two flags of MindSpeed-MM's own Muon, as settings of ours."""

from argparse import ArgumentParser
from typing import Any

from mindspeed_muon.config.resolving import adjusted
from mindspeed_muon.config.settings import ADAMW_RMS, STEP_SIZE, MuonConfig
from mindspeed_muon.config.spelling import destination, flag, host_flag
from mindspeed_muon.config.values import POSITIVE, STEP_COUNT
from mindspeed_muon.hosts.megatron.settings import TYPED

_VALUES = {"matched_adamw_rms": POSITIVE, "ns_steps": STEP_COUNT}
# What its Muon always does. Our defaults differ.
FIXED = {"nesterov": True, "coefficient_type": "simple", "split_qkv": False}


def without_defaults(parser: ArgumentParser) -> dict[str, Any]:
    """So that a value shows that its flag was typed. Returns the defaults."""
    defaults = {action.dest: action.default for action in parser._actions if action.dest in _VALUES}
    parser.set_defaults(**dict.fromkeys(defaults))
    return defaults


def as_settings(name: str, value: float) -> dict[str, Any]:
    if name == "ns_steps":
        return {"num_ns_steps": value}
    matches = value == ADAMW_RMS
    return {"match_adamw_rms": matches, "extra_scale_factor": 1.0 if matches else value, "scale_mode": "spectral"}


def take_over(args: Any) -> None:
    """Those that were typed count as our flags, typed."""
    for name, values in _VALUES.items():
        if (value := getattr(args, name, None)) is None:
            continue
        if not values.accepts(value):
            raise ValueError(f"{host_flag(name)}: got {value!r}; give {values.described}")
        for setting, ours in as_settings(name, value).items():
            attribute, typed = destination(setting), getattr(args, TYPED, ())
            if attribute in typed and getattr(args, attribute) != ours:
                raise ValueError(f"{host_flag(name)} {value} contradicts {flag(setting)}; remove one")
            vars(args).update({attribute: ours, TYPED: (*typed, attribute)})


def with_its_defaults(muon: MuonConfig) -> MuonConfig:
    """Its steps have AdamW's size. That is only a default, so a checkpoint's size still wins at a resume."""
    has_own_size = muon.recipe or muon.variant == "hyperball" or muon.given.intersection(STEP_SIZE)
    return muon if has_own_size else adjusted(muon, match_adamw_rms=True)
