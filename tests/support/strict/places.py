"""Where each storage would be, and which streams have used which of its elements."""

import weakref
from collections import defaultdict
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves

from tests.support.strict import streams
from tests.support.strict.findings import caller, require
from tests.support.strict.streams import now

PAGEABLE, PINNED, DEVICE = "pageable", "pinned", "device"
UNDECIDED = "undecided"  # made by torch's C++ beside a tensor that it takes for the CPU's; it goes with what it meets
allocated = SimpleNamespace(now=0, peak=0)  # bytes on the device


class _View(NamedTuple):
    offset: int
    shape: tuple
    strides: tuple
    itemsize: int

    @property
    def end(self):
        last = self.offset + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.itemsize

    def bytes_of(self, memory):
        strides = [stride * self.itemsize for stride in self.strides]
        return memory.as_strided((*self.shape, self.itemsize), (*strides, 1), self.offset * self.itemsize)

    def overlaps(self, other):
        """Exactly, so that interleaved views do not count."""
        memory = torch.zeros(max(self.end, other.end), dtype=torch.bool)
        self.bytes_of(memory).fill_(True)
        return bool(other.bytes_of(memory).any())


@dataclass
class _Tag:
    place: str
    # For each stream: the time and the caller of its last use of each view, as a read and as a write.
    uses: dict = field(default_factory=lambda: defaultdict(dict))
    recorded: set = field(default_factory=set)  # the streams that `record_stream` was called with


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def tag_of(tensor):
    while is_traceable_wrapper_subclass(tensor):  # such as a DTensor
        tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "strict", None) if torch._C._has_storage(tensor) else None


def place_of(tensor):
    tag = None if now.in_kernel else tag_of(tensor)
    return tag.place if tag else PAGEABLE


def is_on_cpu(tensor):
    return place_of(tensor) in (PAGEABLE, PINNED)


def put(tensor, place):
    storage, pool = tensor.untyped_storage(), now.stream
    storage.strict = None if place == PAGEABLE else _Tag(place)
    if place != DEVICE:
        return
    allocated.now += storage.nbytes()
    allocated.peak = max(allocated.peak, allocated.now)
    weakref.finalize(storage, _free, storage.strict, pool, storage.nbytes()).atexit = False
    while pool.freed:  # the allocator may hand out again whatever was taken on this stream and freed
        other, time, where = pool.freed.pop()
        has_finished = time <= (pool.clock | streams.CPU.clock)[other]
        require(has_finished, f"race: it may be given memory that {other.name} still uses at {where}")


def _free(tag, pool, size):
    allocated.now -= size
    safe = {pool, *tag.recorded, *streams.of_group.values()}  # NCCL holds on to its tensors
    for other in tag.uses.keys() - safe:
        pool.freed.append((other, *max(tag.uses[other].values())))


def launch(stream, name, reads, writes):
    """One piece of work on a stream. It must come after all that other streams do to the same elements."""
    stream.wait_stream(streams.CPU)
    stream.clock[stream] += 1
    here = caller()
    for tensor, is_write in [(each, False) for each in reads] + [(each, True) for each in writes]:
        tag = tag_of(tensor)
        if tag is None or tag.place == UNDECIDED or not tensor.numel():
            continue
        view = _View(tensor.storage_offset(), tuple(tensor.shape), tensor.stride(), tensor.itemsize)
        for other in tag.uses.keys() - {stream}:
            for (its_view, wrote), (time, where) in list(tag.uses[other].items()):
                races = time > stream.clock[other] and (is_write or wrote) and view.overlaps(its_view)
                require(not races, f"race: {name} on {stream.name} has not waited for {other.name} at {where}")
        tag.uses[stream][view, is_write] = stream.clock[stream], here
