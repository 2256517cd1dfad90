"""How a setting is spelled on the command line and in Megatron's `args`."""

import shlex
from typing import Any

from mindspeed_muon.config.of_host import HOST_DEFAULTS

_UNPREFIXED = ("lion_", "apply_wd_to_qk_layernorm", "qk_clip")


def destination(name: str) -> str:
    """The attribute of Megatron's `args` that holds a field."""
    if name == "layer_wise":
        return "use_layer_wise_distributed_optimizer"
    return name if name.startswith(_UNPREFIXED) else f"muon_{name}"


def host_flag(name: str) -> str:
    """The flag that sets this attribute of Megatron's `args`."""
    return "--" + name.replace("_", "-")


def flag(name: str) -> str:
    """The command-line flag that moves a field off its default."""
    if name in HOST_DEFAULTS:
        return host_flag(name)
    irregular = {"layer_wise": "--use-distributed-optimizer", "split_qkv": "--muon-no-split-qkv"}
    return irregular.get(name, host_flag(destination(name)))


def off_flag(name: str) -> str:
    """The flag that puts a switch or a list back at its default, over what a checkpoint has."""
    if name == "split_qkv":
        return "--muon-split-qkv"
    return flag(name).replace("--muon-", "--muon-no-") if "--muon-" in flag(name) else f"--no-{flag(name)[2:]}"


def as_typed(name: str, value: Any) -> str:
    """The command-line words that give a setting this value."""
    if isinstance(value, bool):
        default = name == "split_qkv"  # the only switch that is on
        return off_flag(name) if value == default else flag(name)
    if isinstance(value, tuple):
        return f"{flag(name)} {shlex.join(value)}" if value else off_flag(name)
    return f"{flag(name)} {'default' if value is None else value}"
