"""Finding out which host is there, and joining it."""

from functools import cache

from mindspeed_muon.plugin import mindspeed
from mindspeed_muon.plugin.feature import MuonOptimizerFeature
from mindspeed_muon.plugin.plain import PlainHost


@cache
def install() -> MuonOptimizerFeature:
    return mindspeed.join() if mindspeed.is_available() else PlainHost().install()
