"""What every rank needs, imported once in the process that they are forked from."""

import importlib
import os

from mindspeed_muon import cpu
from tests.support.pool import DEVICE, IS_STRICT, TEST_DEVICE

if IS_STRICT:
    os.environ["TRITON_INTERPRET"] = "1"
    importlib.import_module("tests.support.strict").install(DEVICE)
    cpu.megatron_fixes.install()
    cpu.checkpoint_writers.install()
elif DEVICE == "cpu":
    cpu.enable()


def import_hosts():
    for name in ("mindspeed_muon.megatron_adaptor", "tests.support.runs"):
        importlib.import_module(name)


importlib.import_module("torch._dynamo")
if TEST_DEVICE != "cuda":  # importing Megatron can start CUDA, which does not survive a fork
    import_hosts()
