"""`MuonAdamW(model, recipe=...)`."""

from functools import partial

import pytest
import torch
from torch import nn

from mindspeed_muon.config import recipes
from mindspeed_muon.optim import MuonAdamW
from tests.optim.problems import history, through_a_file
from tests.support import formulas
from tests.support.named_recipes import RULES


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(9, 16), nn.Linear(16, 24), nn.Linear(24, 16), nn.Linear(16, 9)).double()


def train(model, optimizer, steps):
    for step in steps:
        for index, parameter in enumerate(model.parameters()):
            parameter.grad = history(parameter.shape, index)[step].double()
        optimizer.step()
    return model[1].weight.detach()


@pytest.mark.parametrize(("recipe", "given"), [*((name, {}) for name in RULES), ("moonlight", {"momentum": 0.5})])
def test_a_recipe_gives_its_update_and_a_given_setting_wins(recipe, given, capsys):
    model, first = network(), network()[1].weight.detach()
    clip = False if recipe == "kimi-k2" else None  # this model has no attention
    weight = train(model, MuonAdamW(model, recipe=recipe, lr=0.01, weight_decay=2.0, qk_clip=clip, **given), range(3))
    expected = partial(RULES[recipe], **given)(first, history(first.shape, 1)[:3], 0.01, 2.0)
    formulas.assert_moved_to(weight, expected, first, 1e-6)
    (line,) = (line for line in capsys.readouterr().out.splitlines() if f"recipe {recipe}" in line)
    assert "nesterov=True" in line and "split" not in line and "qk_clip" not in line


def test_a_state_dict_keeps_what_the_recipe_was_and_a_line_says_so(monkeypatch, capsys):
    whole, model = network(), network()
    expected = train(whole, MuonAdamW(whole, recipe="deepseek-v4"), range(3))
    train(model, first := MuonAdamW(model, recipe="deepseek-v4"), range(2))
    monkeypatch.setitem(recipes.RECIPES, "deepseek-v4", recipes.RECIPES["moonlight"])
    second = MuonAdamW(model, recipe="deepseek-v4")
    second.load_state_dict(through_a_file(first.state_dict()))
    assert train(model, second, [2]).equal(expected)
    assert "replace the recipe's: coefficients='deepseekv4', ns_steps=10, update_rms=0.18" in capsys.readouterr().out


def test_kimi_k2_stops_where_it_finds_no_attention_to_clip():
    with pytest.raises(ValueError, match=r"finds no attention layer.*qk_clip=False leaves it out"):
        MuonAdamW(network(), recipe="kimi-k2")


def test_a_group_of_hyperball_can_be_added():
    optimizer, added = MuonAdamW(network(), recipe="standard"), nn.Linear(8, 8, bias=False).double()
    optimizer.add_param_group({"params": added.parameters(), "kind": "muon", "variant": "hyperball", "lr": 0.1})
    before, added.weight.grad = added.weight.detach().clone(), history((8, 8), 0)[0].double()
    optimizer.step()
    assert not added.weight.equal(before) and added.weight.norm().item() == pytest.approx(before.norm().item())


def test_a_split_that_is_asked_for_must_still_match_and_a_recipe_must_exist():
    with pytest.raises(ValueError, match="split_glu: nothing in this model"):
        MuonAdamW(network(), recipe="standard", split_glu=True)
    with pytest.raises(ValueError, match="recipe: got 'kimi'; give one of 'standard'"):
        MuonAdamW(network(), recipe="kimi")


@pytest.mark.parametrize(
    ("family", "given", "clips"), [("llama", {}, True), ("llama", {"qk_clip": False}, False), ("qwen3", {}, False)]
)
def test_kimi_k2_clips_where_no_norm_bounds_the_logits(family, given, clips):
    pytest.importorskip("transformers")
    from tests.support import hugging_face

    model, tokens = hugging_face.tiny(family), hugging_face.tokens(0)
    query = model.model.layers[0].self_attn.q_proj.weight
    before = query.detach().mul_(100).clone()
    optimizer = MuonAdamW(model, recipe="kimi-k2", lr=0.0, **given)
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    assert (optimizer.clip is not None) == clips == bool(query.norm() < 0.9 * before.norm())
