"""The optimizer's settings."""

from mindspeed_muon.config.settings import MuonConfig

__all__ = ["MuonConfig"]
