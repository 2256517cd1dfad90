"""The limit of the commands that really train: this machine's memory."""

import os
import resource

from mindspeed_muon import units

_PROCESS_BYTES = 200 * 2**20  # of a Python that has imported torch


def require(flags: str, rank_bytes: float, ranks: int) -> None:
    """`rank_bytes` is a lower bound on a rank's CPU memory, so that nothing is refused that could run."""
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if "RANK" in os.environ else ranks
    most = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // local_ranks
    if (ulimit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        most = min(most, ulimit)
    if (needed := rank_bytes + _PROCESS_BYTES) > most:
        raise ValueError(
            f"each rank needs at least {units.size(needed)} of memory, and the limit here is {units.size(most)}; "
            f"lower {flags}"
        )


def exhaustion(error: BaseException) -> str | None:
    """One line, if the error is that an allocation failed. torch's CPU allocator raises a plain RuntimeError."""
    text = str(error).partition("\n")[0]
    if isinstance(error, MemoryError) or "out of memory" in text or "can't allocate memory" in text:
        return f"mindspeed-muon: past the limit of this machine's memory; use smaller sizes ({text or 'MemoryError'})"
    return None
