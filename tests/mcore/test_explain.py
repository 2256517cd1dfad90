"""`--muon-explain`, and blocks that are declared by pattern."""

import contextlib
import io
import re

import pytest

from mindspeed_muon import MuonConfig
from tests.support import runs
from tests.support.runs import LAYER_WISE, LLAMA, run, tp


def _explained(flags):
    def freeze(model):
        model.module.decoder.final_layernorm.weight.requires_grad_(False)

    with contextlib.redirect_stdout(io.StringIO()) as output:
        runs.make_trainer(f"--bf16 {LLAMA} {LAYER_WISE} --muon-explain {flags}", prepare=freeze)
    rows = [re.split(r"  +", line.strip()) for line in output.getvalue().splitlines() if ".weight " in line]
    return {name.removeprefix("decoder.").removesuffix(".weight"): cells for name, *cells in rows}


def test_each_kind_of_weight_has_a_row_with_its_rule_blocks_rates_and_shares(ranks):
    flags = f"{tp(2)} --muon-lr 0.04 --muon-weight-decay 0.3 --muon-exclude *.0.mlp.linear_fc2.weight"
    rows, *silent = ranks(4, _explained, flags)
    qkv, fc1 = rows["layers.*.self_attention.linear_qkv"], rows["layers.*.mlp.linear_fc1"]
    assert qkv[:6] == ["Muon", "hidden matrix", "32x32, 2 of 16x32", "joined on one rank", "0.04", "0.3"]
    assert rows["layers.*.mlp.linear_fc2.weight (1 of 2)"][0] in ("Muon", "AdamW")
    embedding = rows["embedding.word_embeddings"]
    assert embedding[1:6] == ["embedding or output layer", "-", "-", "0.01", "0.1"] and embedding[7] == "-"
    assert rows["final_layernorm"][0] == "frozen" and not any(silent)
    # Bytes: 8 for a matrix's element, and 12 for the others. Each TP rank has a copy of the four norms.
    total = 8 * (2 * (64 + 32 + 96) + 48) * 32 + 12 * (256 + 48 + 2 * 4) * 32
    assert (fc1[6], embedding[6]) == (f"{8 * 2 * 96 * 32 / total:.1%}", f"{12 * 256 * 32 / total:.1%}")


@pytest.mark.parametrize("size", [1, 2])
def test_the_same_blocks_cut_glu_and_qkv_as_their_own_flags_do_at_every_tp_size(ranks, size):
    flags = f"{LLAMA} {tp(size)}"
    blocks = "--muon-no-split-qkv --muon-blocks *.linear_fc1.weight=48,48 *.linear_qkv.weight=32,16,16/4"
    declared = run(ranks, 2, f"{flags} {blocks}", 1, runs.gradient)
    runs.assert_identical(declared, run(ranks, 2, f"{flags} --muon-split-glu", 1, runs.gradient))


def _refusal(flags):
    with pytest.raises(ValueError) as error:
        runs.make_trainer(flags)
    return str(error.value)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--muon-blocks *.linear_fc9.weight=8", "--muon-blocks '*.linear_fc9.weight=8' matches nothing"),
        ("--muon-blocks *.linear_fc1.weight=12,12", "must add up to its 48 outputs"),
        (f"{tp(2)} --muon-blocks *.linear_fc1.weight=12,12", "must add up to its 48 outputs"),
        (f"{tp(2)} --muon-blocks *.linear_fc1.weight=25,23", "cannot share those rows out evenly"),
        (f"{tp(2)} --muon-blocks *.linear_fc1.weight=24,24/3", "cannot share those rows out evenly"),
        ("--muon-blocks *.word_embeddings.weight=128,128", "needs --muon-include too"),
        ("--muon-blocks *.linear_fc1.weight=24,24 *fc1.weight=8", "matches more than one"),
        ("--muon-blocks *.linear_fc1.weight=24,24 --muon-exclude *fc1.weight", "matches nothing"),
    ],
)
def test_blocks_that_cannot_be_cut_are_refused(ranks, flags, message):
    assert message in ranks(2, _refusal, flags)[0]


@pytest.mark.parametrize("word", ["*.weight", "*.weight=", "*.weight=0", "*.weight=8,", "=8", "*.weight=8/0"])
def test_a_malformed_declaration_is_refused(word):
    with pytest.raises(ValueError, match=r"--muon-blocks: .*PATTERN=ROWS"):
        MuonConfig(blocks=(word,))
