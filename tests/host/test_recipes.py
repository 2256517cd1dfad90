"""Variants and recipes through pretrain_gpt.py, at TP2 x DP2 with overlap."""

import pytest

from tests.host.launching import MOE, MUON, OURS, OVERLAP, ROPE, assert_same_run, needs_megatron, pretrain, resuming

pytestmark = needs_megatron
LAYOUT = f"--tensor-model-parallel-size 2 --sequence-parallel {OVERLAP} --no-load-rng"
CLIP = "--qk-clip --qk-clip-threshold 0.05 --qk-clip-alpha 0.3 --qk-clip-interval 2"
# Megatron's MLA needs an attention kernel that only Transformer Engine has.
PLAIN_ATTENTION = """
import sys
sys.argv.remove("--group-query-attention")  # which MLA does not take
from megatron.core.models.gpt import gpt_layer_specs
from tests.support.latent import PlainAttention
gpt_layer_specs.DotProductAttention = PlainAttention
"""
MLA = f"""{ROPE} --multi-latent-attention --num-query-groups 8 --q-lora-rank 24 --kv-lora-rank 16 --qk-head-dim 8
    --qk-pos-emb-head-dim 4 --v-head-dim 8"""


@pytest.mark.parametrize(
    ("flags", "set_up"),
    [
        (
            f"{MOE} --muon-tp-mode duplicated --muon-variant normuon --muon-split-glu --muon-match-adamw-rms "
            f"--muon-cautious-wd --muon-exclude *.router.* {CLIP} --recompute-granularity selective",
            OURS,
        ),
        (
            f"{ROPE} --muon-tp-mode distributed --muon-variant adamuon --muon-beta2 0.9 --muon-split-per-head "
            "--muon-lr 1e-3 --untie-embeddings-and-output-weights --muon-include output_layer.*",
            OURS,
        ),
        (f"{MLA} --muon-tp-mode distributed --muon-split-mla {CLIP}", OURS + PLAIN_ATTENTION),
    ],
    ids=["normuon on experts", "adamuon by head", "mla"],
)
def test_recipes_go_on_from_one_ranks_checkpoint_as_that_rank_does(tmp_path, flags, set_up):
    expected = pretrain(1, f"{MUON} {flags} --save {tmp_path}", set_up)
    log = pretrain(4, f"{MUON} {flags} {LAYOUT} {resuming(tmp_path)}", set_up)
    assert_same_run(log, expected, skipped=3)
    assert "update rule" not in log.text


def test_metrics_reach_megatrons_tensorboard_and_wandb_writers(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    # W&B's client would go online, so a recorder stands in for it.
    recorder = """
import sys, types
log = lambda values, step=None, **_: "muon/max-attention-logit" in values and print("to wandb at", step, flush=True)
sys.modules["wandb"] = types.ModuleType("wandb")
vars(sys.modules["wandb"]).update(init=lambda **_: None, log=log, finish=lambda: None)
"""
    writers = f"--tensorboard-dir {tmp_path} --wandb-project p --wandb-exp-name e --wandb-save-dir {tmp_path}"
    log = pretrain(4, f"{MUON} {ROPE} {LAYOUT} --muon-log-interval 3 {writers}", OURS + recorder)
    assert [line for line in log.text.splitlines() if line.startswith("to wandb")] == ["to wandb at 3", "to wandb at 6"]
    scalars = events.EventAccumulator(str(tmp_path)).Reload()
    for name in ("update-rms/linear_fc1", "orthogonality-error", "max-attention-logit", "seconds/inner-step"):
        assert [event.step for event in scalars.Scalars(f"muon/{name}")] == [3, 6]
    rate = log.values("learning rate")[1]  # as logged after step 2, for step 3
    assert scalars.Scalars("muon/update-rms/linear_fc1")[0].value == pytest.approx(rate, rel=0.2)
