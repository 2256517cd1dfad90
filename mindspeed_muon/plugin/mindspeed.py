"""Joining MindSpeed's feature list, in place of its own Muon where it has one."""

import importlib
import importlib.util
import os
import sys
from argparse import ArgumentParser
from typing import Any

from mindspeed_muon.plugin.feature import MuonOptimizerFeature

_ADAPTOR = "mindspeed.megatron_adaptor"


def is_available() -> bool:
    """The package of that name on PyPI is another project, and the real one cannot run without torch_npu."""
    spec = importlib.util.find_spec("mindspeed")
    folders = (spec and spec.submodule_search_locations) or []
    is_real = any(os.path.isdir(os.path.join(folder, "features_manager")) for folder in folders)
    return is_real and importlib.util.find_spec("torch_npu") is not None


def join() -> MuonOptimizerFeature:
    base = importlib.import_module("mindspeed.features_manager.feature").MindSpeedFeature
    manager = importlib.import_module("mindspeed.features_manager.features_manager").MindSpeedFeaturesManager
    feature: MuonOptimizerFeature = type("MuonOptimizerFeature", (MuonOptimizerFeature, base), {})()
    features = manager.FEATURES_LIST
    names = [other.feature_name for other in features]
    if feature.feature_name in names:
        features[names.index(feature.feature_name)] = feature
        if os.environ.get("RANK", "0") == "0":
            print("mindspeed_muon: taking the place of MindSpeed's built-in Muon", flush=True)
    else:
        features.insert(1, feature)
    adaptor: Any = sys.modules.get(_ADAPTOR)
    if adaptor is None:
        importlib.import_module(_ADAPTOR)
    else:
        parser = ArgumentParser(add_help=False, allow_abbrev=False)
        feature.register_args(parser)
        adaptor.repatch(vars(parser.parse_known_args()[0]))
    return feature
