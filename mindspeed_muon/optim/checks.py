"""Checks on a parameter group. Each raises a ValueError that names the option and its value."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from mindspeed_muon.config import is_finite

Group = dict[str, Any]


def require(holds: bool, name: str, value: object, expected: str) -> None:
    if not holds:
        raise ValueError(f"{name}: got {value!r}; give {expected}")


def learning_rate(group: Group) -> float | Tensor:
    lr: float | Tensor = group["lr"]
    return lr.reshape(()) if isinstance(lr, Tensor) else lr


def check_rates(group: Group) -> None:
    lr = group["lr"].item() if isinstance(group["lr"], Tensor) and group["lr"].numel() == 1 else group["lr"]
    require(is_finite(lr) and lr >= 0, "lr", group["lr"], "a number of 0 or more, or a tensor of one")
    check_non_negative("weight_decay", group["weight_decay"])


def check_non_negative(name: str, value: Any) -> None:
    require(is_finite(value) and value >= 0, name, value, "a number of 0 or more")


def check_fraction(name: str, value: Any) -> None:
    require(is_finite(value) and 0 <= value < 1, name, value, "a number from 0 up to, but not including, 1")


def check_betas(betas: Any) -> None:
    require(isinstance(betas, tuple | list) and len(betas) == 2, "betas", betas, "two numbers")
    for beta in betas:
        check_fraction("betas", beta)


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    require(any(value == choice for choice in choices), name, value, f"one of {', '.join(map(repr, choices))}")


def check_ns_dtype(dtype: object) -> None:
    check_choice("ns_dtype", dtype, (None, torch.float16, torch.bfloat16, torch.float32, torch.float64))


def check_parameters(group: Group, least_dimensions: int = 0) -> None:
    for parameter in group["params"]:
        if hasattr(parameter, "device_mesh"):
            raise ValueError("a DTensor parameter is sharded, and these optimizers need whole ones; use DDP, not FSDP")
        if not parameter.is_floating_point():
            raise ValueError(f"a parameter has dtype {parameter.dtype}; give real floating-point parameters")
        if parameter.ndim < least_dimensions or not parameter.numel():
            raise ValueError(
                f"a parameter of shape {tuple(parameter.shape)} is not a matrix; give it to AdamW, "
                "or let mindspeed_muon.optim.parameter_groups sort the model's parameters"
            )
