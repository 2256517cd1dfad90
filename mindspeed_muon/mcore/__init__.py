"""Muon for megatron.core. It needs no patches: `build_optimizer` adapts the model chunks that it is given."""

from mindspeed_muon.host_version import require_supported_megatron

require_supported_megatron()  # first, or another release would fail on some import with no hint why

from mindspeed_muon.mcore.build import build_optimizer  # noqa: E402

__all__ = ["build_optimizer"]
