"""From a parameter group to the core's records and batches."""

from dataclasses import replace

import torch
from torch import Tensor

from mindspeed_muon.core.device import scratch_bytes
from mindspeed_muon.core.orthogonalize.coefficients import Coefficients
from mindspeed_muon.core.orthogonalize.newton_schulz import NewtonSchulz
from mindspeed_muon.core.plan.batching import Batcher
from mindspeed_muon.core.plan.records import Blocks, Record
from mindspeed_muon.optim.checks import Group


def matrix_record(parameter: Tensor, group: Group, most_stacked_axes: int = 3) -> Record:
    """The last two axes are a matrix. With more than `most_stacked_axes` it is a convolution: one axis by the rest."""
    rows, columns = parameter.shape[-2:]
    if parameter.ndim > most_stacked_axes or group.get("flatten"):
        rows, columns = len(parameter), parameter.numel() // len(parameter)
    input_first, count = bool(group.get("input_first")), parameter.numel() // (rows * columns)
    outputs, inputs = (columns, rows) if input_first else (rows, columns)
    return Record("", tuple(parameter.shape), (Blocks(outputs, inputs, count, input_first=input_first),))


def batcher(
    like: Tensor, table: Coefficients, ns_dtype: torch.dtype | None, norm_margin: tuple[float, float] = (1, 0)
) -> Batcher:
    """Without an `ns_dtype`: fp64 for fp64 parameters, else 16 bits on an accelerator and fp32 on a CPU."""
    dtype = ns_dtype or (torch.float64 if like.dtype == torch.float64 else None)
    iteration = NewtonSchulz.for_device(like.device.type, table, dtype=dtype)
    return Batcher(replace(iteration, norm_margin=norm_margin, allow_tf32=False), scratch_bytes(like.device.type))
