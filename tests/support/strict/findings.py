"""What the device has found. Nothing raises at once, or the other ranks would hang in their next collective."""

import contextlib
import sys
from collections import Counter

_faults = {}  # as an ordered set
_wait_counters = []
_NOT_THE_CALLER = ("torch.", "contextlib.", "tests.support.strict.")


def frames():
    frame = sys._getframe(1)
    while frame := frame.f_back:
        yield frame


def caller():
    """The file and line that asked torch for what is running."""
    for frame in frames():
        if not f"{frame.f_globals.get('__name__')}.".startswith(_NOT_THE_CALLER):
            return f"{'/'.join(frame.f_code.co_filename.split('/')[-2:])}:{frame.f_lineno}"


def require(holds, message):
    """`message` says what a real device would refuse, or get wrong."""
    if not holds:
        _faults[f"{caller()}: {message}"] = None


def take_faults():
    faults = list(_faults)
    _faults.clear()
    return faults


def note_wait(cause):
    for counter in _wait_counters:
        counter[f"{caller()}: {cause}"] += 1


@contextlib.contextmanager
def waits_during():
    """Counts each time that the CPU waits for the device, by its place and cause."""
    _wait_counters.append(counter := Counter())
    try:
        yield counter
    finally:
        _wait_counters.pop()
