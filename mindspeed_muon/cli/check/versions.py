"""The versions of what is installed."""

import platform
import sys

import torch
import torch.distributed as dist

import mindspeed_muon

_LIBRARIES = ("torch", "torch_npu", "megatron.core", "mindspeed", "transformer_engine", "apex")


def describe(device_type: str) -> str:
    found = [f"mindspeed_muon {mindspeed_muon.__version__}", f"Python {platform.python_version()}"]
    for name in filter(sys.modules.__contains__, _LIBRARIES):
        version = vars(sys.modules[name]).get("__version__")
        if version or name == "mindspeed":  # MindSpeed states no version, and puts stand-ins under the others' names
            found.append(f"{name} {version or sys.modules[name].__path__[0]}")
    device = platform.machine() if device_type == "cpu" else getattr(torch, device_type).get_device_name()
    return f"      {', '.join(found)}\n      {dist.get_world_size()} ranks on {device}, over {dist.get_backend()}"
