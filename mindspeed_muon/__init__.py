"""Muon for Megatron-LM and MindSpeed. Importing this package patches nothing and imports no host."""

from mindspeed_muon.config import MuonConfig

__all__ = ["MuonConfig"]
__version__ = "0.1.0"
