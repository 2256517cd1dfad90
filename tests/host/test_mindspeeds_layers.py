"""MindSpeed's own Transformer Engine layers, on stand-ins for their kernels."""

from pathlib import Path

import pytest

from tests.host.launching import (
    FAKE_NPU,
    MINDSPEED,
    MOE,
    MUON,
    OURS,
    OVERLAP,
    ROPE,
    assert_same_run,
    launch,
    needs_mindspeed,
    pretrain,
    resuming,
)

pytestmark = needs_mindspeed
TE = f"{MUON} --transformer-impl transformer_engine --use-flash-attn --normalization RMSNorm --muon-tp-mode duplicated"
# The first update of each expert, read as the forward pass reads the weight.
SPREAD = """
import torch
from mindspeed_muon.mcore.optimizer import MuonOptimizer
def step(optimizer, real=MuonOptimizer.step):
    weights = {n: p for n, p in optimizer.model_chunks[0].named_parameters() if p.ndim == 3}
    before = {name: weight.detach().float() for name, weight in weights.items()}
    result = real(optimizer)
    optimizer.finish_weight_sync()
    for name, weight in weights.items():
        change = weight.detach().float() - before[name]
        read = change.view(len(weight), 64, -1) if "fc1" in name else change.view(len(weight), -1, 64)
        values = torch.linalg.svdvals(read)
        print(f"spread: {(values[:, 0] / values[:, 7]).max()} ", flush=True)
    return result
MuonOptimizer.step = step
"""


def has(path):
    return MINDSPEED and Path(MINDSPEED, "mindspeed/te/pytorch/module", path).is_file()


@pytest.mark.skipif(not has("performance_grouped_linear.py"), reason="this MindSpeed has no --te-gmm-mode")
def test_experts_that_are_viewed_in_another_order_get_orthogonal_updates_and_resume(tmp_path):
    experts = "--bf16 --moe-grouped-gemm --te-gmm-mode performance --expert-model-parallel-size 2"
    flags = f"{TE} {MOE} {OVERLAP} {experts} --moe-ffn-hidden-size 48 --weight-decay 0"
    refused = launch(2, f"{flags} --save {tmp_path}", FAKE_NPU + OURS)  # the host cannot load them from torch_dist
    assert refused.status != 0 and not refused.losses and "use --ckpt-format torch" in refused.text
    flags += " --ckpt-format torch"
    log = pretrain(2, f"{flags} --save {tmp_path}", FAKE_NPU + OURS + SPREAD)
    assert log.values("spread") and max(log.values("spread")) < 1.3
    assert_same_run(pretrain(2, f"{flags} {resuming(tmp_path)}", FAKE_NPU + OURS), log, skipped=3, exact=True)


@pytest.mark.skipif(not has("linear.py"), reason="this MindSpeed has no Transformer Engine layers")
def test_without_initialization_tp_2_goes_on_as_tp_1(tmp_path):
    flags = f"{TE} {ROPE} --swiglu --disable-bias-linear"
    expected = pretrain(1, f"{flags} --save {tmp_path}", FAKE_NPU + OURS)
    sharded = f"--tensor-model-parallel-size 2 --no-initialization --no-load-rng {resuming(tmp_path)}"
    assert_same_run(pretrain(2, f"{flags} {sharded}", FAKE_NPU + OURS), expected, skipped=3)
