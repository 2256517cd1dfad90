"""From a parameter group to the core's records and rule."""

from dataclasses import replace

import torch
from torch import Tensor

from mindspeed_muon.config import MuonConfig
from mindspeed_muon.core.batching import Batcher
from mindspeed_muon.core.coefficients import Coefficients
from mindspeed_muon.core.records import Blocks, Record
from mindspeed_muon.optim.checks import Group


def matrix_record(parameter: Tensor, group: Group) -> Record:
    """Three axes are a stack of matrices, and more are a convolution: outputs first, the rest its inputs."""
    if parameter.ndim > 3 or group.get("flatten"):
        return stacked_record(parameter, 1, len(parameter), parameter.numel() // len(parameter))
    rows, columns = parameter.shape[-2:]
    return stacked_record(
        parameter, parameter.numel() // (rows * columns), rows, columns, group.get("input_first", False)
    )


def stacked_record(parameter: Tensor, count: int, rows: int, columns: int, input_first: bool = False) -> Record:
    outputs, inputs = (columns, rows) if input_first else (rows, columns)
    return Record("", tuple(parameter.shape), (Blocks(outputs, inputs, count, input_first=input_first),))


def batcher(
    like: Tensor, table: Coefficients, ns_dtype: torch.dtype | None, norm_margin: tuple[float, float] = (1, 0)
) -> Batcher:
    """Without an `ns_dtype`: fp64 for fp64 parameters, else 16 bits on an accelerator and fp32 on a CPU."""
    default = Batcher.configured(MuonConfig(), like.device.type)
    dtype = ns_dtype or (torch.float64 if like.dtype == torch.float64 else default.iteration.dtype)
    iteration = replace(default.iteration, coefficients=table, dtype=dtype, norm_margin=norm_margin)
    return replace(default, iteration=iteration)
