"""Checks on a parameter group. Each raises a ValueError that names the option and its value."""

import difflib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from mindspeed_muon.config import FRACTION, NON_NEGATIVE, SWITCH, Values
from mindspeed_muon.optim import dtensors

Group = dict[str, Any]

# Options of other optimizers, with the value at which each asks for nothing. torch keeps any key, read or not.
_FOREIGN_OPTIONS: Group = {
    **dict.fromkeys(["amsgrad", "capturable", "differentiable", "flatten", "input_first", "nesterov"], False),
    **dict.fromkeys(["adjust_lr_fn", "backend", "backend_steps", "beta1", "beta2", "betas", "cautious"]),
    **dict.fromkeys(["coefficients", "compile", "eps", "kind", "momentum", "ns_coefficients", "ns_dtype"]),
    **dict.fromkeys(["ns_steps", "num_ns_steps", "process_group", "scale_mode", "shard", "use_muon", "wd"]),
    **{"state_dtype": None, "master_remainders": False},
    # Our own names for Megatron, and Emerging-Optimizers'.
    **dict.fromkeys(["cautious_wd", "match_adamw_rms", "qk_clip", "split_glu", "split_per_head", "split_qkv"], False),
    **dict.fromkeys(["coefficient_type", "fp32_matmul_prec", "momentum_beta", "use_nesterov", "variant"]),
    "extra_scale_factor": 1,
    "dampening": 0,
    "decoupled_weight_decay": True,
}


def among(*choices: object) -> Values:
    return Values(f"one of {', '.join(map(repr, choices))}", lambda v: any(v == choice for choice in choices), _same)


def _same(value: Any) -> Any:
    return value


def _is_rate(lr: Any) -> bool:
    return NON_NEGATIVE.accepts(lr.item() if isinstance(lr, Tensor) and lr.numel() == 1 else lr)


BETAS = Values(
    f"two numbers, each {FRACTION.described}",
    lambda betas: isinstance(betas, tuple | list) and len(betas) == 2 and all(map(FRACTION.accepts, betas)),
    _same,
)
NS_DTYPE = among(None, torch.float16, torch.bfloat16, torch.float32, torch.float64)
FLAG = SWITCH._replace(accepts=lambda value: value in (None, False, True), plain=_same)
COMMON = {
    "lr": Values("a number of 0 or more, or a tensor of one", _is_rate, _same),
    "weight_decay": NON_NEGATIVE,
    "maximize": FLAG,
}
MATRIX_LAYOUT = {"flatten": FLAG, "input_first": FLAG}


def require(holds: bool, name: str, value: object, expected: str) -> None:
    if not holds:
        raise ValueError(f"{name}: got {value!r}; give {expected}")


def check(name: str, value: object, values: Values) -> Any:
    require(values.accepts(value), name, value, values.described)
    return values.plain(value)


def unread_options(group: Group, read: Collection[str], implied: Mapping[str, Any]) -> Iterator[str]:
    """A message for each option that asks for something and would not get it. `implied` is what we do anyway."""
    for name in sorted(group.keys() & _FOREIGN_OPTIONS.keys() - set(read)):
        if group[name] is not None and group[name] != implied.get(name, _FOREIGN_OPTIONS[name]):
            yield f"{name}: got {group[name]!r}, which this group would never read; its options are {', '.join(read)}"


def misspelt_options(group: Group, read: Collection[str]) -> Iterator[str]:
    for name in group.keys() - _FOREIGN_OPTIONS.keys() - set(read):
        for meant in difflib.get_close_matches(str(name), read, n=1, cutoff=0.85):
            yield f"{name} is no option of this optimizer, and has no effect; did you mean {meant}?"


def learning_rate(group: Group) -> float | Tensor:
    lr = group["lr"]
    return lr.reshape(()) if isinstance(lr, Tensor) else float(lr)


def without_numpy(value: Any) -> Any:
    """`torch.load` refuses NumPy's numbers, and a schedule can put them into a group at any step."""
    if type(value) is dict:
        return {name: without_numpy(item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(without_numpy, value))
    return value.tolist() if type(value).__module__ == "numpy" else value


def name_of(group: Group, index: int) -> str:
    """`parameter_groups` lists the names, and so does torch when it is given `named_parameters()`."""
    parameter, names = group["params"][index], group.get("names") or group.get("param_names") or ()
    if len(names) == len(group["params"]):
        return str(names[index])
    inside = f" ({parameter._fqns[0]}, ...)" if getattr(parameter, "_fqns", None) else ""
    return f"parameter {index} of its group{inside}, of shape {tuple(parameter.shape)},"


def is_flattened(parameter: Tensor) -> bool:
    """FSDP1 marks its flat parameter and, with use_orig_params, the pieces of it that stand in for the originals."""
    return getattr(parameter, "_is_flat_param", False) or getattr(parameter, "_fsdp_flattened", False)


def flattened_error(name: str) -> ValueError:
    return ValueError(f"FSDP has flattened {name.rstrip(',')}, and Muon needs its shape; use fully_shard (FSDP2)")


def check_storage(group: Group, why_no_dtensors: str | None) -> None:
    for index, parameter in enumerate(group["params"]):
        if is_flattened(parameter):
            raise flattened_error(name_of(group, index))
        if dtensors.is_dtensor(parameter) and (reason := why_no_dtensors or dtensors.why_not_followed(parameter)):
            raise ValueError(f"{name_of(group, index)} is a DTensor, and {reason}")


def check_parameters(group: Group, least_dimensions: int = 0) -> None:
    for index, parameter in enumerate(group["params"]):
        if is_flattened(parameter):
            raise flattened_error(name_of(group, index))
        if getattr(parameter, "muon_blocks", None) is not None and group.get("kind") != "adamw":
            raise ValueError(f"{name_of(group, index)} sets muon_blocks, which only Muon for Megatron reads; delete it")
        if not parameter.is_floating_point():
            raise ValueError(f"a parameter has dtype {parameter.dtype}; give real floating-point parameters")
        if parameter.ndim < least_dimensions or not parameter.numel():
            raise ValueError(
                f"a parameter of shape {tuple(parameter.shape)} is not a matrix; give it to AdamW, "
                "or let mindspeed_muon.optim.parameter_groups sort the model's parameters"
            )
