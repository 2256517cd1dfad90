"""Streams and events. Each is a vector clock: for every stream, how much of its work is known to have finished."""

import weakref
from collections import Counter, defaultdict
from types import SimpleNamespace

from tests.support.strict.findings import note_wait

# `placing` is where the factory that is running puts its tensor. A kernel's own code sees plain CPU tensors.
now = SimpleNamespace(device=None, stream=None, placing=None, in_kernel=False)
_all = weakref.WeakSet()


class Using:
    """Sets one field of `now`. It is no generator, because Megatron enters one stream's context twice."""

    def __init__(self, name, value):
        self._name, self._value = name, value

    def __enter__(self):
        self._before = getattr(now, self._name)
        setattr(now, self._name, self._value)

    def __exit__(self, *error):
        setattr(now, self._name, self._before)


class Stream:
    """It serves as an event too."""

    def __init__(self, *args, name="a side stream", **kwargs):
        self.name, self.clock, self.device = name, Counter(), now.device
        self.freed = []  # other streams' last uses of the memory that has gone back to this stream's pool
        _all.add(self)

    def wait_stream(self, other):
        self.clock |= other.clock

    wait_event = wait_stream

    def record(self, stream=None):
        self.clock = Counter((stream or now.stream).clock)
        return self

    def record_event(self, event=None):
        return (event or Stream()).record(self)

    def wait(self, stream=None):
        (stream or now.stream).wait_stream(self)

    def synchronize(self, cause="synchronize"):
        CPU.wait_stream(self)
        note_wait(cause)


CPU = Stream(name="the CPU")
of_group = defaultdict(lambda: Stream(name="a collective"))


def synchronize_all(*_):
    for stream in list(_all):
        CPU.wait_stream(stream)
    note_wait("synchronize")
