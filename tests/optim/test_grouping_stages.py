"""Parts of a model. Each is built here with one head, so the expected rule of every other matrix is Muon."""

import pytest
from torch import nn

from mindspeed_muon.optim import parameter_groups

WIDTH, INNER, VOCABULARY = 8, 32, 32  # a vocabulary as large as a hidden width must not hide the head


def module_of(**members):
    module = nn.Module()
    for name, member in members.items():
        setattr(module, name, member)
    return module


def gated_block():
    mlp = module_of(w1=nn.Linear(WIDTH, INNER), w2=nn.Linear(INNER, WIDTH), w3=nn.Linear(WIDTH, INNER))
    return module_of(attention=module_of(wqkv=nn.Linear(WIDTH, 3 * WIDTH), wo=nn.Linear(WIDTH, WIDTH)), ffn=mlp)


def block_with_the_names_of_heads():
    return module_of(out=nn.Linear(WIDTH, WIDTH), fc=nn.Linear(WIDTH, INNER), output=nn.Linear(INNER, WIDTH))


def plain_block():
    return nn.Sequential(nn.Linear(WIDTH, INNER), nn.GELU(), nn.Linear(INNER, WIDTH))


def block_of_experts():
    return module_of(experts=nn.ModuleList([plain_block(), plain_block()]), router=nn.Linear(WIDTH, 2))


def torchs_block():
    return nn.TransformerEncoderLayer(WIDTH, 2, INNER)


def assert_only_the_head_and_tables_take_adamw(model, head):
    stages = nn.ModuleList(model) if isinstance(model, list) else model
    tables = {module.weight for module in stages.modules() if isinstance(module, nn.Embedding)}
    expected = {id(p) for p in stages.parameters() if p.ndim == 2 and p not in tables and p is not head.weight}
    assert {id(p) for group in parameter_groups(model) if group["kind"] == "muon" for p in group["params"]} == expected


@pytest.mark.parametrize(
    "block", [gated_block, block_with_the_names_of_heads, plain_block, block_of_experts, torchs_block]
)
@pytest.mark.parametrize("name", ["output", "head", "to_words"])
@pytest.mark.parametrize("depth", [1, 2])
def test_a_weight_has_one_rule_on_every_stage_and_in_any_list_of_them(block, name, depth):
    table, head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
    layers = [nn.ModuleDict({str(depth * stage + i): block() for i in range(depth)}) for stage in range(3)]
    first = module_of(table=table, layers=layers[0])
    middle = module_of(layers=layers[1])
    last = module_of(layers=layers[2], norm=nn.LayerNorm(WIDTH), **{name: head})
    lists = [first, middle], [first, middle, last], nn.ModuleList([first, last]), nn.Sequential(first, middle, last)
    for model in (first, middle, last, *lists):
        assert_only_the_head_and_tables_take_adamw(model, head)


def test_slices_of_a_sequential_model():
    head = nn.Linear(WIDTH, 5)
    flat = [*plain_block(), *plain_block(), nn.Linear(WIDTH, WIDTH)]
    whole = nn.Sequential(nn.Embedding(50, WIDTH), *flat, gated_block(), gated_block(), head)
    for start, stop in [(0, 3), (0, 4), (4, 7), (7, 8), (0, 9), (8, 10), (8, 11), (10, 11), (0, 11)]:
        assert_only_the_head_and_tables_take_adamw(whole[start:stop], head)


@pytest.mark.parametrize("emptied", [None, nn.Identity()])
def test_a_backbone_whose_head_was_taken_off(emptied):
    head = nn.Linear(16, 5)
    model = module_of(stem=nn.Linear(4, 8), features=nn.Linear(8, 16), fc=head)
    model.fc = emptied
    assert_only_the_head_and_tables_take_adamw(model, head)


def test_a_convolutional_backbone_that_ends_in_a_norm():
    backbone = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16))
    assert [group["names"] for group in parameter_groups(backbone) if group["kind"] == "muon"] == [
        ["0.weight", "2.weight"]
    ]


def test_parameters_in_place_of_a_model_are_refused():
    with pytest.raises(ValueError, match="model: got a generator"):
        parameter_groups(nn.Linear(4, 4).parameters())
