"""The hosts' flags that save Adam's memory. Each becomes the same saving for Muon, and the host never acts on it."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import wraps
from typing import Any

import torch

from mindspeed_muon.config import MuonConfig
from mindspeed_muon.config.spelling import destination, flag, host_flag
from mindspeed_muon.core.device import setting
from mindspeed_muon.notices import notify

_HIDDEN = "muon_hidden_"
_MINDSPEEDS: dict[str, dict[str, Any]] = {
    "reuse_fp32_param": {"master_remainders": True},
    "swap_optimizer": {"offload": True},
    "o2_optimizer": {"state_dtype": "bf16"},
}
# Megatron's offloads, each with the option for its fraction. The last two are on its dev branch.
_OFFLOADS = {
    "optimizer_cpu_offload": "optimizer_offload_fraction",
    "chunked_optimizer_state_offload": "optimizer_state_offload_fraction",
    "offload_optimizer_states": "optimizer_state_offload_fraction",
}
_MEGATRONS = (*_OFFLOADS, "use_precision_aware_optimizer")
_SIZES = {"fp32": 32, "float32": 32, "bf16": 16, "bfloat16": 16, "fp16": 16, "float16": 16}
_DTYPES = ("main_params_dtype", "exp_avg_dtype", "exp_avg_sq_dtype")
# These tune the host's own offload: each with its default, and what we do in its place.
_TUNING = {
    "swap_optimizer_times": (16, "--swap-optimizer-times becomes batches of --muon-scratch-mb"),
    "optimizer_state_offload_chunk_size_mb": (
        0,
        "--optimizer-state-offload-chunk-size-mb becomes batches of --muon-scratch-mb",
    ),
    "overlap_cpu_optimizer_d2h_h2d": (False, "--overlap-cpu-optimizer-d2h-h2d is how our copies always run"),
    "use_torch_optimizer_for_cpu_offload": (False, "--use-torch-optimizer-for-cpu-offload: the device does the step"),
    "pin_cpu_grads": (True, "--no-pin-cpu-grads: gradients stay on the device"),
}
_STATE_DTYPES = {
    (False, False): "fp32",
    (True, True): "bf16",
    (True, False): "bf16-first",
    (False, True): "bf16-second",
}


def refusals(source: object) -> Iterator[str]:
    """Why these flags cannot be translated."""
    offloads = [name for name in _OFFLOADS if _is_set(source, name)]
    if offloads or _is_set(source, "swap_optimizer") or getattr(source, destination("offload"), False):
        if not getattr(source, "pin_cpu_params", True):
            yield "--no-pin-cpu-params: Muon's offloaded state is always pinned; remove it"
        for name in ("optimizer_cpu_offload", "chunked_optimizer_state_offload"):
            if _OFFLOADS[name] not in map(_OFFLOADS.get, offloads) and _fraction(source, name) not in (0, 1):
                yield f"{host_flag(_OFFLOADS[name])} needs {host_flag(name)}; use --muon-offload-fraction"
    if len(set(map(_OFFLOADS.get, offloads))) > 1:
        yield f"{host_flag(offloads[0])} and {host_flag(offloads[1])} both offload the state; remove one"
    for name in offloads:
        if not 0 <= _fraction(source, name) <= 1:
            yield f"{host_flag(_OFFLOADS[name])}: got {_fraction(source, name)}; give 0 to 1"
    for name in _DTYPES:
        if (dtype := _dtype(source, name)) not in _SIZES:
            yield f"{host_flag(name)} {dtype}: Muon keeps its state in 16 or 32 bits; give fp16 or bf16"
        elif _is_16_bit(source, name) and not _is_set(source, "use_precision_aware_optimizer"):
            yield f"{host_flag(name)} needs --use-precision-aware-optimizer; add it"


def translate(source: object) -> dict[str, dict[str, Any]]:
    """For each such flag in Megatron's arguments or config, the settings of ours that it stands for.

    If any is refused, none is translated, so that they are still there when all refusals are listed.
    """
    if any(refusals(source)):
        return {}
    found = {name: settings for name, settings in _MINDSPEEDS.items() if _is_set(source, name)}
    for name in _OFFLOADS:
        if _is_set(source, name):
            fraction = _fraction(source, name)
            found[name] = {"offload": True, "offload_fraction": fraction} if fraction else {}
    if _is_set(source, "use_precision_aware_optimizer"):
        master, *moments = (_is_16_bit(source, name) for name in _DTYPES)
        # Megatron's Adam keeps remainders too, unless it runs on the CPU.
        by_default = getattr(source, "bf16", False) and getattr(source, "store_param_remainders", True)
        found["use_precision_aware_optimizer"] = {
            "master_remainders": bool(master or (by_default and "optimizer_cpu_offload" not in found)),
            "state_dtype": _STATE_DTYPES[moments[0], moments[1]],
        }
    return {
        name: {key: value for key, value in settings.items() if value != getattr(MuonConfig, key)}
        for name, settings in found.items()
    }


def take_over(args: Any) -> list[str]:
    """Put our settings in the place of the host's flags. Returns what each became."""
    notes = []
    for name, settings in translate(args).items():
        for key, value in settings.items():
            if (given := getattr(args, destination(key), value)) not in (value, getattr(MuonConfig, key)):
                raise ValueError(f"{host_flag(name)} stands for {flag(key)} {value}, but that is {given}; remove one")
            setattr(args, destination(key), value)
        words = " ".join(flag(key) if value is True else f"{flag(key)} {value}" for key, value in settings.items())
        notes.append(f"{host_flag(name)} becomes {words}" if words else f"{host_flag(name)} has nothing to add")
        setattr(args, name, False)
        vars(args).pop(_HIDDEN + name, None)
        if name in _OFFLOADS:
            setattr(args, _OFFLOADS[name], 1.0)
    if not notes:
        return notes
    for name, (default, note) in _TUNING.items():
        if getattr(args, name, default) != default:
            notes.append(note)
    for name in _DTYPES:
        if _is_16_bit(args, name):
            setattr(args, name, "fp32" if isinstance(getattr(args, name), str) else torch.float32)
    return notes


def announce(notes: list[str]) -> None:
    if notes:
        notify("; ".join(notes))


def hide_from_mindspeed(early_args: Any) -> bool:
    """Call it before MindSpeed's patches, some of which replace the Adam that we use. True if any flag was set."""
    found = [name for name in _MINDSPEEDS if getattr(early_args, name, False)]
    vars(early_args).update(dict.fromkeys(found, False) | {_HIDDEN + name: True for name in found})
    return bool(found)


def config_check() -> str:
    config = importlib.import_module("megatron.core.optimizer").OptimizerConfig
    method = "__post_init__" if hasattr(config, "__post_init__") else "validate"  # from 0.21
    return f"megatron.core.optimizer.optimizer_config.OptimizerConfig.{method}"


def config_check_wrapper(host_check: Callable[[Any], None]) -> Callable[[Any], None]:
    """An OptimizerConfig allows these flags only for Transformer Engine's Adam."""

    @wraps(host_check)
    def check(config: Any) -> None:
        with ExitStack() as hidden:
            if config.optimizer in ("muon", "dist_muon"):
                for name in (*_MEGATRONS, *_DTYPES, "main_grads_dtype"):
                    if hasattr(config, name):
                        hidden.enter_context(setting(config, name, False if name in _MEGATRONS else torch.float32))
            host_check(config)

    return check


def _is_set(source: object, name: str) -> bool:
    return bool(getattr(source, name, False) or getattr(source, _HIDDEN + name, False))


def _fraction(source: object, offload: str) -> float:
    return float(getattr(source, _OFFLOADS[offload], 1))


def _dtype(source: object, name: str) -> str:
    return str(getattr(source, name, "fp32")).removeprefix("torch.")


def _is_16_bit(source: object, name: str) -> bool:
    return _SIZES.get(_dtype(source, name)) == 16
