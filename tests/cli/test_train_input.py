"""What `train` makes of its text and its flags before any rank starts."""

import pytest

from mindspeed_muon.cli import main
from mindspeed_muon.cli.train.arguments import parse
from mindspeed_muon.cli.train.text import Text


def test_batches_are_windows_of_the_file_and_the_last_tenth_is_held_out(tmp_path):
    (tmp_path / "text").write_bytes(bytes(range(200)))
    text = Text.load(parse(f"--data-path {tmp_path}/text --seq-length 8 --global-batch-size 4096", 1))
    for batch, ends in ((text.training_batch(0), (0, 179)), (text.validation_batch(0), (180, 199))):
        assert batch.shape == (4096, 9) and (batch.diff() == 1).all() and (batch.min(), batch.max()) == ends


@pytest.mark.parametrize(
    "flags",
    [
        "--sequence-parallel",
        "--ckpt-format torch",
        "--min-lr 1e-4 --lr-decay-style constant",
    ],
)
def test_a_flag_that_changes_nothing_is_named(capsys, monkeypatch, flags):
    monkeypatch.setattr("mindspeed_muon.cli.ranks.run", lambda *_: 0)
    assert main(["train", *flags.split()]) == 0
    assert f"{flags.split()[0]} changes nothing" in capsys.readouterr().out


def test_zero_counts_as_given(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["train", "--compare-adam-warmup", "0"])
    assert "has no effect without --compare" in capsys.readouterr().err
