"""`--muon-recipe` beside other flags."""

import dataclasses
from argparse import Namespace

import pytest

from mindspeed_muon.config.recipes import COVERED, RECIPES
from mindspeed_muon.config.settings import DEFAULTS, MuonConfig
from mindspeed_muon.hosts.megatron.settings import TYPED, config_from
from tests.support.flags import validated


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("before", ["", "--optimizer adam", "--optimizer muon"])
def test_it_switches_layer_wise_muon_on_as_the_same_name_does_in_a_config(name, before):
    args = validated(f"{before} --muon-recipe {name}")
    assert (args.optimizer, args.use_layer_wise_distributed_optimizer) == ("muon", True)
    assert config_from(args) == MuonConfig(recipe=name) and tuple(RECIPES[name]) == COVERED
    assert config_from(args).tp_mode == "duplicated" and config_from(args).given.isdisjoint(COVERED)


@pytest.mark.parametrize(
    ("recipe", "typed", "expected"),
    [
        ("moonlight", "--muon-no-nesterov --muon-tp-mode blockwise", {"nesterov": False, "tp_mode": "blockwise"}),
        ("moonlight", "--muon-extra-scale-factor 0.3", {"match_adamw_rms": False, "extra_scale_factor": 0.3}),
        ("standard", "--muon-extra-scale-factor 1.0", {"match_adamw_rms": False, "extra_scale_factor": 1}),
        ("standard", "--muon-scale-mode spectral", {"match_adamw_rms": True}),
        ("deepseek-v4", "--muon-scale-mode shape_scaling", {"scale_mode": "shape_scaling", "extra_scale_factor": 1}),
        ("deepseek-v4", "--muon-match-adamw-rms", {"match_adamw_rms": True, "extra_scale_factor": 1}),
        ("deepseek-v4", "--muon-coefficient-type cans", {"coefficient_type": "cans", "num_ns_steps": 5}),
        ("deepseek-v4", "--muon-variant adamuon", {"nesterov": False, "num_ns_steps": 5, "extra_scale_factor": 0.18}),
        ("standard", "--muon-variant hyperball", {"match_adamw_rms": False, "extra_scale_factor": 1, "nesterov": True}),
        ("kimi-k2", "--qk-clip-threshold 50", {"qk_clip": True, "qk_clip_threshold": 50}),
    ],
)
def test_a_typed_flag_wins_and_what_cannot_stand_beside_it_gives_way(recipe, typed, expected):
    for flags in (f"--muon-recipe {recipe} {typed}", f"{typed} --muon-recipe {recipe}"):
        config = config_from(validated(flags))
        assert {name: getattr(config, name) for name in expected} == expected


def test_a_later_optimizer_flag_wins_and_a_line_says_so(capsys):
    assert validated("--muon-recipe standard --optimizer adam").optimizer == "adam"
    assert "Muon is off, because --optimizer adam comes after --muon-recipe standard" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "host", "cause"),
    [
        ("--optimizer sgd --muon-recipe standard", {}, "takes the place of Adam only"),
        ("--muon-recipe standard --muon-to-adam", {}, "--muon-to-adam has no effect with --muon-recipe"),
        ("--muon-recipe kimi-k2", {"reset_attention_mask": True}, "kimi-k2 has --qk-clip; --no-qk-clip undoes that"),
    ],
)
def test_a_refusal_names_the_recipes_part_in_it(flags, host, cause):
    with pytest.raises(ValueError, match=cause):
        validated(flags, **host)


def test_the_defaults_that_a_framework_passes_do_not_undo_the_recipe_of_a_flag_file():
    passed = {f"muon_{name}": DEFAULTS[name] for name in ("nesterov", "extra_scale_factor", "tp_mode", "num_ns_steps")}
    config = dataclasses.make_dataclass("Config", [(name, object, value) for name, value in passed.items()])()
    setattr(config, TYPED, tuple(passed))
    flags = Namespace(muon_recipe="deepseek-v4", **{TYPED: ("muon_recipe",)})
    assert config_from(flags, config) == MuonConfig(recipe="deepseek-v4")


def test_muon_after_adam_has_the_recipe_again():
    args = validated("--muon-recipe standard --optimizer adam --optimizer muon")
    assert config_from(args) == MuonConfig(recipe="standard")


def test_a_clip_that_the_model_will_skip_is_no_cause_for_a_refusal():
    assert validated("--muon-recipe kimi-k2", reset_attention_mask=True, qk_layernorm=True).optimizer == "muon"


@pytest.mark.parametrize("recipe", [None, "moonlight"])
def test_replace_cannot_name_a_recipe_in_vain(recipe):
    with pytest.raises(ValueError, match=r"as dataclasses\.replace passes them"):
        dataclasses.replace(MuonConfig(recipe=recipe), recipe="standard")
