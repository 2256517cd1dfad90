"""Streams for a CPU. They track the order that a device guarantees, and report the accesses that race."""

import contextlib
import weakref
from collections import Counter, defaultdict

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Streams(TorchDispatchMode):
    """Each stream has a vector clock. `skips(waiting, recorded)` drops waits, to show that each one is needed."""

    def __init__(self, skips=lambda waiting, recorded: False):
        super().__init__()
        self.skips, self.names, self.current = skips, iter(["upload", "download"]), "compute"
        self.clocks, self.accesses, self.races, self.log = defaultdict(Counter), {}, [], []
        self.held = self.peak = 0  # bytes of the buffers that the side streams use

    def Stream(self):
        return next(self.names)

    def Event(self):
        return _Event(self)

    def current_stream(self):
        return self.current

    @contextlib.contextmanager
    def stream(self, name):
        self.current = name
        yield
        self.current = "compute"

    def host_has_seen_all(self):
        return all(self.clocks["host"][name] == self.clocks[name][name] for name in ("upload", "download"))

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if operator is torch.ops.aten.empty.memory_format and result.dtype == torch.uint8:
            self._watch(result.untyped_storage())
        elif not operator.is_view:
            self.clocks[self.current][self.current] += 1
            self.log.append((self.current, operator.__name__, Counter(self.clocks[self.current])))
            for argument, value in zip(operator._schema.arguments, args, strict=False):
                for tensor in (leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)):
                    span = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
                    writes = bool(argument.alias_info and argument.alias_info.is_write)
                    self._access(tensor.untyped_storage().data_ptr(), *span, writes)
        return result

    def _watch(self, storage):
        """The allocator hands out memory in the computing stream's order, as if that stream wrote it."""
        start, size = storage.data_ptr(), storage.nbytes()

        def change_hands(change):
            self.clocks["compute"]["compute"] += 1
            self._access(start, start, start + size, True)
            self.held += change
            self.peak = max(self.peak, self.held)

        self.accesses[start] = []
        change_hands(size)
        weakref.finalize(storage, lambda: (change_hands(-size), self.accesses.pop(start)))

    def _access(self, storage, start, stop, writes):
        if storage in self.accesses:
            known = self.clocks[self.current] | self.clocks["host"]
            for stream, time, first, last, wrote in self.accesses[storage]:
                if (writes or wrote) and first < stop and start < last and known[stream] < time:
                    self.races.append((stream, self.current))
            self.accesses[storage].append((self.current, known[self.current], start, stop, writes))


class _Event:
    def __init__(self, streams):
        self._streams = streams

    def record(self, stream):
        self._stream, self._clock = stream, Counter(self._streams.clocks[stream])

    def wait(self, stream):
        if not self._streams.skips(stream, self._stream):
            self._streams.clocks[stream] |= self._clock

    def synchronize(self):
        self.wait("host")
