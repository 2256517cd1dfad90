"""From a parameter group to the core's records and rule."""

from dataclasses import replace

import torch
from torch import Tensor

from mindspeed_muon.config import MuonConfig
from mindspeed_muon.core.batching import Batcher
from mindspeed_muon.core.coefficients import Coefficients, needs_fp32
from mindspeed_muon.core.device import traits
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
    least = torch.float32 if needs_fp32(table) else default.iteration.dtype
    dtype = ns_dtype or (torch.float64 if like.dtype == torch.float64 else least)
    iteration = replace(default.iteration, coefficients=table, dtype=dtype, norm_margin=norm_margin)
    if dtype == torch.bfloat16 and not traits(like.device.type).fast_16_bit:
        iteration = replace(iteration, algorithm="standard")  # the Gram form would run in fp16, which is slower still
    return replace(default, iteration=iteration)
