"""Checkpoints that `train` wrote under earlier releases.

Each was written on two ranks by `write`, which must be called from inside its folder so that no path is stored.
"""

import os

import pytest
import torch

from tests.support import runs
from tests.support.released import RELEASED, machine_paths

MODEL = f"""--num-layers 1 --hidden-size 8 --ffn-hidden-size 8 --num-attention-heads 2 --num-query-groups 1 --bf16
    {runs.LLAMA} {runs.LAYER_WISE}"""
FLAGS = f"{MODEL} --muon-variant normuon"


def write(ranks, version):
    ranks(2, os.chdir, RELEASED / version)
    for form in ("torch", "torch_dist"):
        result = runs.run(ranks, 2, f"{FLAGS} --save {form} --ckpt-format {form} --save-interval 2", 2, runs.gradient)
    torch.save(result.tensors, RELEASED / version / "expected.pt")


@pytest.mark.parametrize("version", ["v1", "v2", "v3"])
@pytest.mark.parametrize("form", ["torch", "torch_dist"])
@pytest.mark.parametrize("size", [1, 2])
def test_a_released_checkpoint_opens_whole_and_trains_on_under_its_own_settings(ranks, version, form, size):
    flags, expected = f"{MODEL} --load {RELEASED / version / form}", RELEASED / version / "expected.pt"
    torch.testing.assert_close(runs.run(ranks, size, flags, 0).tensors, torch.load(expected), rtol=0, atol=0)
    resumed, uninterrupted = (
        runs.run(ranks, size, flags, 1, runs.gradient),
        runs.run(ranks, size, FLAGS, 3, runs.gradient),
    )
    torch.testing.assert_close(resumed.tensors["fp32_param"], uninterrupted.tensors["fp32_param"])


def test_they_hold_no_path_of_the_machine_that_wrote_them():
    assert [found for path in RELEASED.rglob("*") if path.is_file() for found in machine_paths(path)] == []
