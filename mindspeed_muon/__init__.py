"""Muon for Megatron-LM 0.12 and MindSpeed. Importing this package patches nothing and imports no host."""

from mindspeed_muon.config import MuonConfig

__all__ = ["MuonConfig"]
__version__ = "0.1.0"
