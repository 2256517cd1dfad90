"""Checks on a parameter group. Each raises a ValueError that names the option and its value."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mindspeed_muon.config.values import FRACTION, NON_NEGATIVE, SWITCH, Values, integer_from
from mindspeed_muon.core.weights.readings import is_quantized
from mindspeed_muon.optim.distributed import dtensors
from mindspeed_muon.optim.grouping.named import names_of

Group = dict[str, Any]
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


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
ROWS = Values(
    "a list of positive integers, the outputs of each matrix",
    lambda rows: isinstance(rows, Sequence) and len(rows) > 0 and all(map(integer_from(1).accepts, rows)),
    lambda rows: tuple(map(int, rows)),
)
MATRIX_LAYOUT = {
    "flatten": FLAG,
    "input_first": FLAG,
    "stacked": FLAG,
    "muon_blocks": ROWS._replace(accepts=lambda rows: rows is None or ROWS.accepts(rows), plain=_same),
}


def require(holds: bool, name: str, value: object, expected: str) -> None:
    if not holds:
        raise ValueError(f"{name}: got {value!r}; give {expected}")


def check(name: str, value: object, values: Values) -> Any:
    require(values.accepts(value), name, value, values.described)
    return values.plain(value)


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
    parameter, names = group["params"][index], names_of(group)
    if len(names) == len(group["params"]):
        return str(names[index])
    inside = f" ({parameter._fqns[0]}, ...)" if getattr(parameter, "_fqns", None) else ""
    return f"parameter {index} of its group{inside}, of shape {tuple(parameter.shape)},"


def is_flattened(parameter: Tensor) -> bool:
    """FSDP1 marks its flat parameter and, with use_orig_params, the pieces of it that stand in for the originals."""
    return getattr(parameter, "_is_flat_param", False) or getattr(parameter, "_fsdp_flattened", False)


def flattened_error(name: str) -> ValueError:
    return ValueError(f"FSDP has flattened {name.rstrip(',')}, and Muon needs its shape; use fully_shard (FSDP2)")


def zero_error(cause: str) -> ValueError:
    return ValueError(
        f"{cause}: a framework has flattened the parameters, as DeepSpeed's ZeRO does, and Muon needs their shapes; "
        "use DDP, DistMuonAdamW or fully_shard (FSDP2) in its place"
    )


def check_still_matrices(group: Group) -> None:
    """For a group that had only matrices when it was added."""
    for index, parameter in enumerate(group["params"]):
        if parameter.ndim < 2 and not is_flattened(parameter):
            raise zero_error(f"{name_of(group, index)} has taken the place of a matrix")


def quantized_error(name: str, parameter: Tensor) -> ValueError:
    return ValueError(
        f"{name} is a {type(parameter).__name__}, and its rounding would lose the updates; "
        "keep trainable weights in bf16 or fp32, or freeze it"
    )


def check_parameters(group: Group, only_matrices: bool, why_no_dtensors: str | None) -> None:
    for index, parameter in enumerate(group["params"]):
        if is_flattened(parameter):
            raise flattened_error(name_of(group, index))
        if hasattr(parameter, "ds_id"):
            raise zero_error(f"{name_of(group, index)} is partitioned")
        if dtensors.is_dtensor(parameter) and (reason := why_no_dtensors or dtensors.why_not_followed(parameter)):
            raise ValueError(f"{name_of(group, index)} is a DTensor, and {reason}")
        if parameter.requires_grad and is_quantized(parameter):
            raise quantized_error(name_of(group, index), parameter)
        if parameter.dtype not in _DTYPES:
            raise ValueError(f"{name_of(group, index)} has dtype {parameter.dtype}; give fp32, bf16, fp16 or fp64")
        if (only_matrices and parameter.ndim < 2) or not parameter.numel():
            raise ValueError(
                f"a parameter of shape {tuple(parameter.shape)} is not a matrix; give it to AdamW, "
                "or let mindspeed_muon.optim.parameter_groups sort the model's parameters"
            )
