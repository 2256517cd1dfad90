"""Lets an unmodified Megatron, 0.12 to 0.21, run with no accelerator, over gloo.

Only the launcher and the built-in commands turn this on. It changes torch for the whole process.
"""

from functools import cache

from mindspeed_muon.cpu import checkpoint_writers, fake_cuda, megatron_fixes

NOTICE = "mindspeed_muon: no accelerator found, so Megatron runs on the CPU over gloo"


@cache
def enable() -> None:
    """Call it before Megatron is imported."""
    fake_cuda.install()
    megatron_fixes.install()
    checkpoint_writers.install()
