"""Plain torch, and the only place that computes an update. docs/architecture.md follows a gradient through it."""

import torch

# Checked here and not by pip, which would replace a cluster's own build of torch to satisfy a bound.
if tuple(int(part) for part in torch.__version__.split(".")[:2]) < (2, 6):
    raise ImportError(f"mindspeed_muon needs torch 2.6 or later, and this environment has {torch.__version__}")
