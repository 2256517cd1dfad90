"""Timing several things side by side."""

import time
from collections.abc import Callable, Mapping

from mindspeed_muon.core.device import synchronize


def interleaved(
    actions: Mapping[str, Callable[[], object]], repeats: int, device_type: str, before: Callable[[], object] = int
) -> dict[str, list[float]]:
    """Seconds for each repeat. The actions take turns, so that a noisy moment hits them all; a first turn warms up."""
    seconds: dict[str, list[float]] = {name: [] for name in actions}
    for _ in range(1 + repeats):
        for name, action in actions.items():
            before()
            synchronize(device_type)
            started = time.perf_counter()
            action()
            synchronize(device_type)
            seconds[name].append(time.perf_counter() - started)
    return {name: times[1:] for name, times in seconds.items()}
