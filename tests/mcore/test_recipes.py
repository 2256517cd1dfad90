"""Variants, splits, rates and routing patterns: against formulas, across layouts and across a resume."""

from functools import partial

import pytest

from tests.support import formulas, latent, runs
from tests.support.builds import printed_and_held, refusal_of
from tests.support.latent import LATENT, NO_POSITIONS
from tests.support.named_recipes import RULES
from tests.support.runs import (
    GROUPED,
    LAYER_WISE,
    LLAMA,
    LR,
    MOE,
    NO_CLIP,
    OVERLAP,
    QKV_ROWS,
    SHARED,
    SP,
    WD,
    ep,
    pp,
    run,
    saving,
    scaled,
    tp,
)


def runs_of(length, period, first, size):
    """The rows that lie `first` to `first + size` into each period."""
    return [row for row in range(length) if first <= row % period < first + size]


def pieces(rows, size):
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def assert_matrices_follow(result, blocks=None, rule=formulas.muon, lr=LR, scalar=()):
    """`blocks` gives, for a word in a key, the rows of each separate matrix."""
    blocks = {"qkv": QKV_ROWS, **(blocks or {})}
    for key, weight in result.weights.items():
        start = runs.initial_weight(key, weight.shape)
        gradients = [runs.gradient(key, weight.shape, step) for step in range(3)]
        if key not in result.tensors["momentum_buffer"]:
            assert any(word in key for word in ("norm", "embedding", "bias", *scalar))
            expected = formulas.adamw(start, gradients, LR, WD * ("norm" not in key and "bias" not in key))
        else:
            assert not any(word in key for word in scalar)
            expected = start.double()
            for rows in next((rows for word, rows in blocks.items() if word in key), [slice(None)]):
                expected[..., rows, :] = rule(start[..., rows, :], [g[..., rows, :] for g in gradients], lr, WD)
        formulas.assert_moved_to(weight, expected, start, 2e-3, key)


HALVES = {"shared_experts.linear_fc1": pieces(range(32), 16), "linear_fc1": pieces(range(48), 24)}
RECIPES = {
    "normuon": ("--muon-variant normuon --muon-beta2 0.8", {"rule": partial(formulas.normuon, beta2=0.8)}),
    "adamuon": ("--muon-variant adamuon --muon-momentum 0.8", {"rule": formulas.adamuon}),
    "hyperball": (f"{runs.HYPERBALL} --muon-split-glu", {"blocks": HALVES, "rule": formulas.hyperball}),
    "cautious": ("--muon-cautious-wd", {"rule": partial(formulas.normuon, cautious=True, evened=False)}),
    "match": ("--muon-match-adamw-rms", {"rule": partial(formulas.muon, extra=0.2)}),
    "lr": ("--muon-lr 0.05", {"lr": 0.05}),
    "glu": ("--muon-split-glu --muon-variant normuon", {"blocks": HALVES, "rule": formulas.normuon}),
    "heads": ("--muon-split-per-head", {"blocks": {"qkv": pieces(range(64), 4)}}),
    "exclude": (
        "--muon-exclude *.router.* *.experts.linear_fc2.weight *.weight2",
        {"scalar": ("router", ".experts.linear_fc2")},
    ),
    "include": ("--muon-exclude * --muon-include *qkv* embedding.*", {"scalar": ("router", "proj", "fc")}),
}


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    ("layout", "config"),
    [(f"{tp(2)} {SP} {ep(2)}", {}), (f"{tp(2, 'distributed')} {SP} {pp(2)}", GROUPED)],
    ids=["duplicated ep2", "distributed pp2 grouped"],
)
def test_each_recipe_follows_its_formula_for_whole_matrices(ranks, recipe, layout, config):
    flags, expected = RECIPES[recipe]
    flags = flags.replace(" *.experts.linear_fc2.weight" if config else " *.weight2", "")
    result = run(ranks, 4, f"{SHARED} {NO_CLIP} {OVERLAP} {layout} {flags}", gradients=runs.gradient, config=config)
    assert_matrices_follow(result, **expected)
    assert ("embedding.word_embeddings.weight" in result.tensors["momentum_buffer"]) == (recipe == "include")


@pytest.mark.parametrize(
    "flags", ["--muon-split-mla", "--muon-split-per-head", "--muon-split-mla --muon-split-per-head"]
)
def test_mla_up_projections_are_cut_into_their_real_matrices(ranks, flags):
    blocks = {}
    for layer, parts in {"q_up": (latent.NOPE, latent.ROPE), "kv_up": (latent.NOPE, latent.VALUE)}.items():
        period = sum(parts)
        places = [(0, parts[0]), (parts[0], parts[1])] if "mla" in flags else [(0, period)]
        rows = [(runs_of(8 * period, period, first, size), size) for first, size in places]
        blocks[layer] = [block for each, size in rows for block in (pieces(each, size) if "head" in flags else [each])]
    result = run(ranks, 4, f"{NO_POSITIONS} {NO_CLIP} {tp(2)} {OVERLAP} {flags}", gradients=runs.gradient, **LATENT)
    assert_matrices_follow(result, blocks)


@pytest.mark.parametrize("variant", ["normuon", "adamuon", "muon --muon-cautious-wd"])
def test_a_zero_gradient_only_decays_in_every_variant(ranks, variant):
    result = run(ranks, 2, f"{tp(2)} --muon-variant {variant}", 1, partial(scaled, 0))
    for key in result.tensors["momentum_buffer"]:
        start = runs.initial_weight(key, result.weights[key].shape)
        formulas.assert_moved_to(result.weights[key], (1 - LR * WD) * start, start)


def test_normuons_update_has_muons_rms(ranks):
    flags = "--hidden-size 64 --ffn-hidden-size 256 --weight-decay 0 --muon-variant"
    key = "decoder.layers.mlp.linear_fc2.weight"
    muon, normuon = (
        run(ranks, 1, f"{flags} {variant}", 1, runs.gradient).weights[key] for variant in ("muon", "normuon")
    )
    start = runs.initial_weight(key, muon.shape)
    assert float((normuon - start).norm()) == pytest.approx(float((muon - start).norm()), rel=1e-4)


def _learning_rates(flags):
    trainer, seen = runs.make_trainer(flags), []
    for _ in range(12):
        trainer.scheduler.step(increment=1)
        groups = trainer.optimizer.param_groups
        seen.append((next(group["lr"] for group in groups if group["is_matrix"]), groups[-1]["lr"]))
    return seen


def test_muon_lr_keeps_its_ratio_through_the_schedule(ranks):
    schedule = "--train-iters 10 --lr-warmup-iters 3 --lr-decay-style cosine --min-lr 0.002"
    matrices, scalars = zip(*ranks(1, _learning_rates, f"{schedule} --muon-lr {4 * LR}")[0], strict=True)
    assert matrices == pytest.approx([4 * lr for lr in scalars]) and (max(scalars), scalars[-1]) == (LR, 0.002)


@pytest.mark.parametrize(
    ("flags", "line"),
    [
        ("", "about 5 times as large as AdamW's"),
        ("--muon-extra-scale-factor 0.1", "about 0.5 times"),
        ("--muon-scale-mode unit_rms_norm", "about 0.59 to 0.88 times"),
        ("--muon-match-adamw-rms", None),
        ("--muon-lr 0.1", None),
    ],
)
def test_the_table_compares_the_steps_with_adamws_unless_a_flag_has_set_them(ranks, flags, line):
    ((text, _),) = ranks(1, printed_and_held, flags)
    assert line in text if line else "as large as" not in text


EVERYTHING = "--muon-split-glu --muon-cautious-wd --muon-exclude *.layers.1.mlp.* --qk-clip --qk-clip-threshold 0.5"


@pytest.mark.parametrize("form", ["torch", "torch_dist"])
@pytest.mark.parametrize("variant", ["normuon", "adamuon --muon-split-per-head"])
def test_all_recipes_together_resume_exactly_and_reshard(ranks, tmp_path, form, variant):
    flags = f"{SHARED} {EVERYTHING} --qk-clip-interval 2 --muon-variant {variant} --adam-eps 1e-4"
    layout = f"{flags} {tp(2, 'distributed')} {SP} {ep(2, 1)} {OVERLAP}"
    saved = run(ranks, 4, f"{layout} {saving(tmp_path, form)}")
    runs.assert_identical(run(ranks, 4, f"{layout} --load {tmp_path}"), uninterrupted := run(ranks, 4, layout, 6))
    other = f"{flags} {tp(2)} {SP} {ep(2, 1)}" if form == "torch" else f"{flags} {tp(1)} {pp(2)} {LAYER_WISE}"
    runs.assert_identical(run(ranks, 2, f"{other} --load {tmp_path}", 0), saved)
    assert run(ranks, 2, f"{other} --load {tmp_path}").losses == pytest.approx(uninterrupted.losses[3:], rel=1e-3)


def test_a_pattern_numbers_layers_through_the_whole_pipeline(ranks):
    result = run(ranks, 2, f"{LLAMA} {pp(2)} --muon-exclude decoder.layers.1.mlp.*", 1, runs.gradient)
    for name, holders in {"momentum_buffer": [True, False], "exp_avg": [False, True]}.items():
        state = result.tensors[name]["decoder.layers.mlp.linear_fc1.weight"]
        assert [not layer.isnan().any() for layer in state] == holders


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{MOE} --muon-exclude *.router.* router", "--muon-exclude 'router' matches nothing on any rank"),
        ("--muon-include *norm*", "--muon-include '*norm*' matches nothing"),
        ("--muon-split-glu", "--muon-split-glu matches nothing"),
        ("--muon-split-mla", "--muon-split-mla matches nothing"),
        ("--muon-use-syrk", "--muon-use-syrk selects a CUDA kernel"),
        ("--qk-clip --qk-layernorm", "--qk-clip has no effect under --qk-layernorm"),
    ],
)
def test_a_recipe_that_would_do_nothing_is_refused_on_every_rank(ranks, flags, message):
    assert all(message in said for said in ranks(2, refusal_of, f"{pp(2)} {flags}"))


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("layout", ["", f"--tensor-model-parallel-size 2 {SP} {ep(2, 1)}"], ids=["DP", "TP and EP"])
def test_a_named_recipe_alone_turns_an_adam_run_into_its_update_at_every_layout(ranks, name, layout):
    result = run(ranks, 2, f"{SHARED} {NO_CLIP} {layout} --optimizer adam --muon-recipe {name}", 3, runs.gradient)
    assert_matrices_follow(result, HALVES, RULES[name])


MUP = "--muon-mup-rate"


@pytest.mark.parametrize(
    ("flags", "in_force", "unused"),
    [
        (f"{LLAMA} --muon-recipe kimi-k2", "--muon-split-glu --muon-coefficient-type simple", MUP),
        ("--qk-layernorm --muon-recipe kimi-k2", "--muon-match-adamw-rms", f"{MUP} --muon-split-glu --qk-clip"),
        (f"{LLAMA} --muon-recipe moonlight --muon-momentum 0.5", "--muon-momentum 0.5", f"--muon-momentum 0.95 {MUP}"),
        (f"{LLAMA} --muon-recipe standard", "--muon-nesterov", f"{MUP} --muon-split-mla --muon-split-in-proj"),
    ],
)
def test_start_up_says_what_a_named_recipe_has_become(ranks, flags, in_force, unused):
    first, *lines = ranks(2, printed_and_held, flags)[0][0].splitlines()
    assert "layer-wise" in first and lines[0].startswith("  recipe ") and in_force in lines[0]
    assert [line for line in lines if "not used" in line] == [f"  of the recipe, not used here: {unused}"]


def test_a_bare_muon_names_the_recipe_and_a_typed_split_must_still_match(ranks):
    assert "--muon-recipe standard" in ranks(2, printed_and_held, LLAMA)[0][0]
    assert "--muon-split-mla matches nothing" in ranks(2, refusal_of, "--muon-recipe standard --muon-split-mla")[0]
    assert "it needs --use-mup" in ranks(2, refusal_of, "--muon-recipe standard --muon-mup-rate")[0]
