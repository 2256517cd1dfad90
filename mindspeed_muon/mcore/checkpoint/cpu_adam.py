"""A temporary Adam of the host's that can only be loaded. Its state is in CPU memory, and all in fp32."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mindspeed_muon.core.device import setting
from mindspeed_muon.core.rules.adamw import EXP_AVG, EXP_AVG_SQ
from mindspeed_muon.core.weights.readings import is_quantized
from mindspeed_muon.mcore.buckets.buffers import buffers_of
from mindspeed_muon.mcore.checkpoint.header import START_AFRESH, CheckpointError


def build_on_cpu(build: Callable[[], Any], chunks: Sequence[Any]) -> Any:
    """`build` is the host's factory, for these chunks."""
    with _MastersOnCpu(), _with_initial_values(chunks):
        adam = build()
    for link in links_of(adam):
        link.optimizer = _StateOnCpu(link.optimizer)
    return adam


def links_of(adam: Any) -> list[Any]:
    """A rank that has nothing to train has a link with no optimizer."""
    return [link for link in getattr(adam, "chained_optimizers", [adam]) if link.optimizer is not None]


@contextmanager
def buffers_as_saved(chunks: Sequence[Any], saved_args: object) -> Iterator[None]:
    """The distributed Adam names its saved state after the buffers' dtypes, which a switch from fp16 changes."""
    with ExitStack() as stack:
        for buffer in (buffer for chunk in chunks for buffer in buffers_of(chunk)):
            is_fp16 = getattr(saved_args, "fp16", False) and buffer.params[0].dtype == torch.bfloat16
            weights = torch.float16 if is_fp16 else buffer.params[0].dtype
            if is_fp16 and buffer.param_dtype == torch.bfloat16:
                stack.enter_context(setting(buffer, "param_dtype", weights))
            if (in_fp32 := getattr(saved_args, "accumulate_allreduce_grads_in_fp32", None)) is not None:
                stack.enter_context(setting(buffer, "grad_dtype", torch.float32 if in_fp32 else weights))
        yield


class _MastersOnCpu(TorchFunctionMode):
    """Megatron makes each master by widening a 16-bit weight. The load will fill it, so its values do not matter."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        is_cast = getattr(function, "__name__", "") in ("float", "to")
        if is_cast and args[0].itemsize == 2 and result.dtype == torch.float32:
            return _zeros(result.shape)
        return result


@contextmanager
def _with_initial_values(chunks: Sequence[Any]) -> Iterator[None]:
    """Megatron asks a quantised weight for its first values, which our own masters have used up."""
    with ExitStack() as stack:
        for weight in (weight for chunk in chunks for weight in chunk.parameters()):
            if is_quantized(weight) and hasattr(weight, "get_high_precision_init_val"):
                values = partial(torch.empty, weight.shape, dtype=weight.dtype, device="cpu")
                stack.enter_context(setting(weight, "get_high_precision_init_val", values))
        yield


class _StateOnCpu(torch.optim.Optimizer):
    """It has its moments from the start, so the host makes none on the device, and it never moves them there."""

    def __init__(self, adam: torch.optim.Optimizer) -> None:
        # The distributed Adam's master of an fp32 weight is a view of it that autograd tracks, and so forbids to fill.
        for group in adam.param_groups:
            group["params"] = [master if master.is_leaf else master.detach() for master in group["params"]]
        super().__init__(adam.param_groups, adam.defaults)
        for master in (master for group in self.param_groups for master in group["params"]):
            self.state[master] = {name: _zeros(master.shape) for name in (EXP_AVG, EXP_AVG_SQ)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved_groups, state = state_dict["param_groups"], state_dict["state"]
        masters = [master for group in self.param_groups for master in group["params"]]
        for group, saved in zip(self.param_groups, saved_groups, strict=True):
            # For groups that it cannot tell apart, as muP's, the host passes one dict with the last one's parameters.
            is_shared = sum(other is saved for other in saved_groups) > 1
            if len(state) > len(masters) or not (is_shared or len(saved["params"]) == len(group["params"])):
                raise CheckpointError(
                    "the checkpoint's Adam has other parameters in its groups than this run's; keep the flags that "
                    f"freeze or group parameters as they were until the next save, or {START_AFRESH}"
                )
            group.update({name: value for name, value in saved.items() if name != "params"})
        for index, master in enumerate(masters):
            self.state[master] = dict(state.get(index, {}))


def _zeros(shape: torch.Size) -> Tensor:
    return torch.zeros(shape, dtype=torch.float32, device="cpu")
