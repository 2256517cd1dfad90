"""What every rank needs, imported once in the process that they are forked from."""

import importlib

from mindspeed_muon import cpu
from tests.support.pool import DEVICE

if DEVICE == "cpu":
    cpu.enable()


def import_hosts():
    for name in ("mindspeed_muon.megatron_adaptor", "tests.support.runs"):
        importlib.import_module(name)


importlib.import_module("torch._dynamo")
if DEVICE == "cpu":  # importing Megatron can start CUDA, which does not survive a fork
    import_hosts()
