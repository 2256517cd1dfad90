"""Ranks that hold the same parameters, and share out their state and their updates."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_muon.core.agreement import gather
from mindspeed_muon.core.exchange import send
from mindspeed_muon.core.plan.schedule import gradient_messages, weight_messages
from mindspeed_muon.core.plan.storage import BufferLayout, Shard, Storage

_BUCKET_ELEMENTS = 2**25  # for each rank


def default_group(process_group: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
    if process_group is None and dist.is_available() and dist.is_initialized():
        return dist.group.WORLD
    return process_group


def require_same(parameters: Sequence[Tensor], group: dist.ProcessGroup) -> None:
    prints = [(tuple(p.shape), str(p.dtype), p.detach().flatten()[:8].tolist()) for p in parameters]
    if len(set(gather(repr(prints), group))) > 1:
        raise ValueError(
            "the ranks of the process group hold different parameters, so they cannot share the work; "
            "start them from the same weights, as DDP does, or pass the group of ranks that are replicas"
        )


def where_state_is(plan: Sequence[Storage], has_state: Sequence[bool], group: dist.ProcessGroup) -> list[Storage]:
    """A parameter that has replaced another, and taken over its state, stays with the rank that holds that state."""
    kept = []
    for storage, holds in zip(plan, zip(*gather(has_state, group), strict=True), strict=True):
        is_elsewhere = len(storage) == 1 and any(holds) and not holds[storage[0].rank]
        kept.append((Shard(holds.index(True), 0, storage[0].stop),) if is_elsewhere else storage)
    return kept


def on_any_rank(flags: Sequence[bool], device: torch.device, group: dist.ProcessGroup) -> list[bool]:
    counts = torch.tensor(flags, dtype=torch.float32, device=device)
    dist.all_reduce(counts, group=group)
    return counts.bool().tolist()


def buckets(parameters: list[Tensor], group: dist.ProcessGroup | None) -> Iterator[list[Tensor]]:
    """Several buckets let one be computed while the next is still on the wire."""
    start = filled = 0
    for stop, parameter in enumerate(parameters, start=1):
        filled += parameter.numel()
        if stop == len(parameters) or (group and filled >= _BUCKET_ELEMENTS * group.size()):
            yield parameters[start:stop]
            start, filled = stop, 0


class Bucket:
    """Parameters that travel in one flat buffer. Each method starts its messages, and returns how to await them."""

    def __init__(self, parameters: list[Tensor], plan: Mapping[Tensor, Storage], group: dist.ProcessGroup) -> None:
        self._parameters, self._group = parameters, group
        self._layout = BufferLayout.by_owner([plan[parameter] for parameter in parameters])

    def average_gradients(self) -> Callable[[], list[Tensor]]:
        dtype = torch.promote_types(self._parameters[0].dtype, torch.float32)
        buffer, views = self._filled([parameter.grad for parameter in self._parameters], dtype)
        pending = send(gradient_messages(self._layout), buffer.div_(self._group.size()), self._group)
        return lambda: pending.wait() or views  # type: ignore[func-returns-value]

    def broadcast_weights(self) -> Callable[[], object]:
        buffer, views = self._filled(self._parameters, self._parameters[0].dtype)
        pending = send(weight_messages(self._layout), buffer, self._group)
        return lambda: pending.wait() or torch._foreach_copy_(self._parameters, views)  # type: ignore[func-returns-value]

    def _filled(self, tensors: Sequence[Tensor | None], dtype: torch.dtype) -> tuple[Tensor, list[Tensor]]:
        buffer = torch.zeros(self._layout.size, dtype=dtype, device=self._parameters[0].device)
        views = self._layout.views(buffer, self._parameters)
        if pairs := [(view, tensor) for view, tensor in zip(views, tensors, strict=True) if tensor is not None]:
            torch._foreach_copy_([view for view, _ in pairs], [tensor for _, tensor in pairs])
        return buffer, views


def whole_state(
    own: Mapping[str, Any], shape: torch.Size, storage: Storage, group: dist.ProcessGroup
) -> dict[str, Any]:
    """One parameter's state from all its owners, on the CPU of every rank."""
    parts = []
    for shard in storage:
        box = [{name: value.cpu() if isinstance(value, Tensor) else value for name, value in own.items()}]
        dist.broadcast_object_list(box, dist.get_global_rank(group, shard.rank), group)
        parts += box
    if len(parts) == 1:
        return parts[0]
    return {n: value if n == "step" else torch.cat([p[n] for p in parts]).view(shape) for n, value in parts[0].items()}
