"""Checkpoints that pretrain_gpt.py wrote under earlier releases, through the host's real load path."""

import sys
from pathlib import Path

import pytest

from tests.host.launching import MEGATRON_LM, ON_CPU, OURS, Log, needs_megatron
from tests.support.processes import execute
from tests.support.released import PRETRAINED, RELEASED, expected_log


@needs_megatron
@pytest.mark.parametrize("form", ["torch", "torch_dist"])
@pytest.mark.parametrize("name", PRETRAINED)
def test_a_released_checkpoint_goes_on_as_its_run_did(tmp_path, name, form):
    data = f"--data-path {RELEASED}/tokens --data-cache-path {tmp_path}"
    flags = f"{ON_CPU.partition('--tokenizer-type')[0]} {PRETRAINED[name]} {data} --ckpt-format {form}"
    start = [sys.executable, Path(__file__).with_name("start.py"), 2, OURS, Path(MEGATRON_LM, "pretrain_gpt.py")]
    log = Log(*execute([*start, *flags.split(), "--load", RELEASED / f"v1/pretrain_gpt/{name}-{form}"]))
    assert log.status == 0 and "fresh state" not in log.text, log.text[-4000:]
    for label, expected in expected_log("v1", name).items():
        assert log.values(label) == pytest.approx(expected, abs=1e-2 if "--bf16" in flags else 1e-3)
