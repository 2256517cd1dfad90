"""The feature that adds `--optimizer muon` to Megatron-LM, with or without MindSpeed."""

from mindspeed_muon.plugin.feature import MuonOptimizerFeature

__all__ = ["MuonOptimizerFeature"]
