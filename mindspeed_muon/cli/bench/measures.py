"""What a step costs besides time, and what the device can do."""

import platform
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from mindspeed_muon.cli.bench.timing import interleaved

_PEAK_SIDE = 8192  # of the product by which an accelerator's peak rate is measured


def machine(device_type: str) -> str:
    if device_type == "cpu":
        return f"torch {torch.__version__} on {torch.get_num_threads()} {platform.machine()} CPU threads"
    return f"torch {torch.__version__} on {getattr(torch, device_type).get_device_name()}"


class Allocations(TorchDispatchMode):
    """Counts dispatched operations, and the most bytes that the tensors they make hold at one time."""

    def __init__(self) -> None:
        super().__init__()
        self.operations = self.held = self.peak = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        self.operations += 1
        given = _storages((args, kwargs))
        for address, storage in _storages(result).items():
            if address not in given:
                self._change(storage.nbytes())
                weakref.finalize(storage, self._change, -storage.nbytes())
        return result

    def _change(self, size: int) -> None:
        self.held += size
        self.peak = max(self.peak, self.held)


def _storages(tree: Any) -> dict[int, torch.UntypedStorage]:
    storages = (leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))
    return {storage._cdata: storage for storage in storages}


def flops_and_scratch(step: Callable[[], object]) -> tuple[int, int]:
    """Of one step in eager mode. A custom kernel's FLOPs are not seen."""
    with torch.compiler.set_stance("force_eager"), FlopCounterMode(display=False) as flops, Allocations() as memory:
        step()
    return flops.get_total_flops(), memory.peak


def matmul_rate(dtype: torch.dtype, device_type: str) -> float:
    """FLOPs per second of a square product, in the memory order that suits the device best."""
    size = 512 if device_type == "cpu" else _PEAK_SIDE
    matrix = torch.randn(size, size, device=device_type).to(dtype)
    orders = {"rows": (matrix, matrix), "inner first": (matrix.mT, matrix), "inner last": (matrix, matrix.mT)}
    seconds = interleaved({name: partial(torch.mm, *pair) for name, pair in orders.items()}, 5, device_type)
    return 2 * size**3 / min(map(min, seconds.values()))
