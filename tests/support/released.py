"""What earlier releases wrote, and how. The samples are never regenerated: a new format version adds a folder."""

import json
import re

import torch

from tests.support.pool import ROOT

RELEASED = ROOT / "tests/released_checkpoints"

# pretrain_gpt.py of Megatron-LM 0.12.1 saved step 2 of these runs on four ranks. expected.json has steps 3 to 5.
_PRETRAIN = """--num-layers 1 --hidden-size 8 --ffn-hidden-size 16 --num-attention-heads 4 --group-query-attention
    --num-query-groups 2 --kv-channels 4 --seq-length 8 --max-position-embeddings 8 --position-embedding-type rope
    --swiglu --normalization RMSNorm --disable-bias-linear --hidden-dropout 0 --attention-dropout 0
    --init-method-std 0.3 --tokenizer-type NullTokenizer --vocab-size 15 --make-vocab-size-divisible-by 8
    --split 100,0,0 --micro-batch-size 2 --global-batch-size 8 --train-iters 5 --lr 3e-2 --lr-decay-style constant
    --weight-decay 0.1 --log-interval 1 --eval-iters 0 --eval-interval 100 --log-params-norm
    --optimizer muon --use-distributed-optimizer --muon-tp-mode duplicated --muon-fp32-matmul-prec high"""
PRETRAINED = {
    "tp": f"{_PRETRAIN} --tensor-model-parallel-size 2 --bf16 --muon-variant normuon",
    "ep": f"""{_PRETRAIN} --expert-model-parallel-size 2 --num-experts 4 --moe-ffn-hidden-size 8
        --moe-token-dispatcher-type alltoall --moe-router-load-balancing-type none""",
}


def expected_log(version, name):
    return json.loads((RELEASED / version / "pretrain_gpt/expected.json").read_text())[name]


def stand_alone(name, optim):
    """The optimizer whose state dict after two steps is in optim/NAME.pt, and its parameters."""
    shapes = [(6, 4), (2, 4, 6), (128, 128) if name == "DistMuonAdamW" else (5,)]
    *matrices, other = params = [torch.nn.Parameter(torch.zeros(shape)) for shape in shapes]
    groups = [{"params": matrices, "kind": "muon", "weight_decay": 0.1}, {"params": [other], "kind": "adamw"}]
    arguments = {"Muon": matrices, "AdaMuon": params}.get(name, groups)
    return getattr(optim, name)(arguments), matrices if name == "Muon" else params


def machine_paths(path):
    return re.findall(rb"/(?:home|opt|root|tmp|usr|work)/[\w./-]+", path.read_bytes())
