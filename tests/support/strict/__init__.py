"""A strict accelerator, simulated on the CPU. `install("cuda")` or `install("npu")` changes torch for the process.

Tensors stay ordinary CPU tensors, so autograd, gloo and DTensor all work. A tag on each storage says where it would
be (`places`), and Python reads `tensor.device` from that (`torch_api`). Every operator is checked (`operators`,
`collectives`) and computes as that device does (`quirks`). Work is done at once, but each stream keeps a clock of what
a real device guarantees to have finished (`streams`), so a missing wait is found on every run, whatever the timing.

It cannot see inside kernels, device indices, waits that are made in C++, or CUDA graphs.
"""

from tests.support.strict.findings import take_faults, waits_during
from tests.support.strict.quirks import planted
from tests.support.strict.torch_api import install

__all__ = ["install", "planted", "take_faults", "waits_during"]
