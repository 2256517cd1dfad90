"""What a user should know but need not act on. It is printed, because many clusters silence Python's warnings."""

import os

import torch.distributed as dist


def notify(text: str) -> None:
    """On the first rank only, also before the ranks have connected."""
    rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else int(os.environ.get("RANK", 0))
    if rank == 0:
        print(f"mindspeed_muon: {text}", flush=True)
