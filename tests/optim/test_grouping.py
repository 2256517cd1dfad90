import pytest
import torch
from torch import nn

from mindspeed_muon.optim import MuonAdamW, parameter_groups


def names(groups, **options):
    return {name for group in groups if options.items() <= group.items() for name in group["names"]}


def test_a_hugging_face_model_is_sorted_and_learns():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=50, n_embd=32, n_layer=1, n_head=2))
    groups = parameter_groups(model, adamw_lr=0.01, weight_decay=0.1)
    layers = ["attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"]
    assert names(groups, kind="muon", input_first=True) == {f"transformer.h.0.{layer}.weight" for layer in layers}
    assert names(groups, kind="adamw", weight_decay=0.1) == {"transformer.wte.weight", "transformer.wpe.weight"}
    assert names(groups) == dict(model.named_parameters()).keys()

    optimizer, tokens, losses = MuonAdamW(groups), torch.randint(50, (4, 16)), []
    for _ in range(20):
        optimizer.zero_grad()
        losses.append(model(tokens, labels=tokens).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2


def vision_model():
    model = nn.Module()
    model.pos_embed = nn.Parameter(torch.zeros(9, 8))
    model.stem, model.depthwise = nn.Conv1d(3, 8, 3), nn.Conv2d(8, 8, 3, groups=8)
    model.frozen, model.attention = nn.Linear(8, 8).requires_grad_(False), nn.MultiheadAttention(8, 2)
    model.experts = nn.Parameter(torch.zeros(4, 8, 16))
    model.last = nn.Linear(8, 10)
    return model


def test_any_module_is_sorted_by_what_its_parameters_are():
    groups = parameter_groups(vision_model(), exclude=["*.out_proj.*"])
    assert names(groups, kind="muon") == {"stem.weight", "attention.in_proj_weight", "experts"}
    assert names(groups, flatten=True) == {"stem.weight"}
    assert {"pos_embed", "depthwise.weight", "last.weight", "attention.out_proj.weight"} < names(groups, kind="adamw")
    assert "frozen.weight" not in names(groups)


def test_a_pattern_that_matches_nothing_is_refused():
    with pytest.raises(ValueError, match="exclude: got 'out_proj'"):
        parameter_groups(vision_model(), exclude=["out_proj"])
