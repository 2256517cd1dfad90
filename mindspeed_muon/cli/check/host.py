"""Versions, and whether the host still has the symbols that we rely on."""

import importlib.resources
import importlib.util
import inspect
import pkgutil
import platform
import sys

import torch
import torch.distributed as dist

import mindspeed_muon

_LIBRARIES = ("torch", "torch_npu", "megatron.core", "mindspeed", "transformer_engine", "apex")


def versions(device_type: str) -> str:
    found = [f"mindspeed_muon {mindspeed_muon.__version__}", f"Python {platform.python_version()}"]
    for name in filter(sys.modules.__contains__, _LIBRARIES):
        version = vars(sys.modules[name]).get("__version__")
        if version or name == "mindspeed":  # MindSpeed states no version, and puts stand-ins under the others' names
            found.append(f"{name} {version or sys.modules[name].__path__[0]}")
    device = platform.machine() if device_type == "cpu" else getattr(torch, device_type).get_device_name()
    return f"      {', '.join(found)}\n      {dist.get_world_size()} ranks on {device}, over {dist.get_backend()}"


def listed_seams() -> dict[str, list[str]]:
    text = importlib.resources.files("mindspeed_muon.plugin").joinpath("seams.txt").read_text()
    lines = (line.partition("(") for line in text.splitlines() if line and not line.startswith("#"))
    return {name: parameters.rstrip(")").replace(",", " ").split() for name, _, parameters in lines}


def seams() -> str:
    has_training = importlib.util.find_spec("megatron.training") is not None
    listed = {name: wanted for name, wanted in listed_seams().items() if has_training or ".training." not in name}
    if faults := [fault for name, wanted in listed.items() if (fault := _fault(name, wanted))]:
        raise RuntimeError("; ".join(faults))
    return f"{len(listed)} match" + ("" if has_training else "; put Megatron-LM on PYTHONPATH to check the rest")


def _fault(name: str, wanted: list[str]) -> str | None:
    try:
        symbol = pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return f"{name} is missing"
    actual = list(inspect.signature(symbol).parameters) if wanted else []
    return None if actual[: len(wanted)] == wanted else f"{name} takes {actual}, not {wanted}"
