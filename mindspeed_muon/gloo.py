"""A pause for gloo's threads, which enter Python to free a collective's tensors after its caller has moved on."""

import time

import torch.distributed as dist


def let_gloo_settle(group: dist.ProcessGroup | None = None) -> None:
    """Call it between a collective and a fork or an exit. There is no way to wait for those threads but time.

    Before Python 3.12, a child that is forked as they enter inherits a held lock and hangs (CPython's gh-112275).
    In torch 2.7, a group that is destroyed at that moment deadlocks with them.
    """
    if dist.is_initialized() and "gloo" in dist.get_backend(group):
        time.sleep(0.02)
