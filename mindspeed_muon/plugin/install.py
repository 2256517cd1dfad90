"""Finding out which host is there, and joining it."""

from functools import cache

from mindspeed_muon.plugin import mindspeed, mindspeed_llm
from mindspeed_muon.plugin.feature import MuonOptimizerFeature
from mindspeed_muon.plugin.plain import PlainHost


@cache
def install() -> MuonOptimizerFeature:
    if not mindspeed.is_available():
        return PlainHost().install()
    if mindspeed_llm.is_the_host():
        return mindspeed_llm.join()
    mindspeed_llm.refuse_late_import()
    return mindspeed.join()
