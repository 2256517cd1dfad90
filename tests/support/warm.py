"""What every rank needs, imported once in the process that they are forked from."""

import importlib

from mindspeed_muon import cpu

cpu.enable()
for name in ("mindspeed_muon.megatron_adaptor", "torch._dynamo", "tests.support.runs"):
    importlib.import_module(name)
