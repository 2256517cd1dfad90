"""The optimizers whose state is in released_checkpoints/v2/optim, which commit 37303d5 wrote.

Each took two steps of `problems.train`. NAME-STORAGE.pt has the weights, the state dict (DistMuonAdamW's from two
ranks), and the weights after a third step. A folder of that name has `get_state_dict` of the same, saved by DCP.
"""

import torch

from mindspeed_muon import optim
from tests.optim.problems import start

STORAGES = {
    "fp32": (torch.float32, {}),
    "bf16": (torch.bfloat16, {}),
    "bf16-remainders": (torch.bfloat16, {"master_remainders": True}),
    "bf16-narrow": (torch.bfloat16, {"master_remainders": True, "state_dtype": torch.bfloat16}),
}
NAMES = ["Muon", "AdaMuon", "MuonAdamW", "DistMuonAdamW"]
THROUGH_DCP = [
    ("Muon", "fp32"),
    ("AdaMuon", "bf16"),
    ("MuonAdamW", "bf16"),
    ("MuonAdamW", "bf16-remainders"),
    ("Muon", "bf16-narrow"),
]


def model_and_optimizer(name, dtype, shard=None, **options):
    shapes = [(6, 4), (2, 4, 6), (5,)][: 2 if name == "Muon" else 3]
    weights = [0.02 * start(shape, index, dtype) for index, shape in enumerate(shapes)]
    model = torch.nn.ParameterList(map(shard, weights) if shard else weights)
    params = list(model)
    groups = [{"params": params[:2], "kind": "muon", "weight_decay": 0.1}, {"params": params[2:], "kind": "adamw"}]
    return model, getattr(optim, name)(groups if name.endswith("AdamW") else params, **options)
