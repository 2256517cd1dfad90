"""Input past a limit is refused in one line that states it, and real use is well within the limits."""

import sys

import pytest

from mindspeed_muon.cli import limits, main
from tests.support import real_shapes
from tests.support.pool import ROOT
from tests.support.processes import execute

BILLION = 10**9
PLAN = f"plan @{ROOT}/configs/qwen3-30b-a3b.args --world-size 64"


def under_3_gb(flags):
    command = ["sh", "-c", 'ulimit -v 3000000 && exec "$@"', "sh", sys.executable, "-m", "mindspeed_muon"]
    status, output = execute([*command, *flags.split()])
    assert status == 2 and len(output.splitlines()) == 1, output
    return output


@pytest.mark.parametrize(
    ("flags", "limit"),
    [
        (f"{PLAN} --num-layers {BILLION}", "1,024"),
        (f"{PLAN} --world-size={BILLION}", "131,072"),
        (f"{PLAN} --num-experts 1_000_000_000", "8,192"),
        (f"{PLAN} --num-experts 8192 --num-layers 1000", "32,768"),
        (f"{PLAN} --mtp-num-layers {BILLION}", "64"),
        (f"{PLAN} --vocab-size {'9' * 5000}", "16,777,216"),
        (f"{PLAN} --moe-layer-freq [1]*{BILLION}", "1,024"),
        (f"{PLAN} --moe-layer-freq [1]*1000*1000*1000", "1,024"),
        ("plan pretrain_gpt.py --moe-layer-freq [1]*10**9 --world-size 64", "1,024"),
        (f"plan pretrain_gpt.py --pipeline-model-parallel-layout Et*{BILLION}|L --world-size 2", "1,024"),
        (f"{PLAN} {'--bf16 ' * 5000}", "4,096"),
        (f"train --nproc-per-node {BILLION}", "64"),
        (f"train --train-iters {10**400}", "1,000,000,000,000,000,000"),
        (f"check --hidden-size {BILLION}", "131,072"),
        (f"bench --repeats {BILLION}", "8,192"),
        ("plan @/dev/zero", "4 MiB"),
    ],
    ids=lambda value: value.removeprefix(PLAN)[:50],
)
def test_a_size_past_its_limit_is_refused(flags, limit):
    assert f"the limit is {limit}" in under_3_gb(flags)


def test_a_flag_file_of_a_gigabyte_is_refused(tmp_path):
    with (tmp_path / "run.args").open("wb") as file:
        file.truncate(BILLION)
    assert "the limit is 4 MiB" in under_3_gb(f"plan @{tmp_path}/run.args")


@pytest.mark.parametrize(
    ("text", "limit"),
    [("@leaf " * 300, "256"), ("x" * 300_000, "262,144"), ("1\n" * 140_000, "131,072")],
    ids=["files", "line", "words"],
)
def test_a_small_flag_file_that_would_take_long_is_refused(tmp_path, capsys, text, limit):
    (tmp_path / "leaf").touch()
    (tmp_path / "run.args").write_text(text)
    assert main(["plan", f"@{tmp_path}/run.args"]) == 2
    assert f"the limit is {limit}\n" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "limit"),
    [
        (f"{PLAN} --num-layers 200 --num-attention-heads 1024 --muon-split-per-head", "the limit is 131,072"),
        (f"{PLAN} --world-size 4096 --ddp-bucket-size 1", "the limit is 1,048,576"),
        (f"{PLAN} --world-size 131072 --pipeline-model-parallel-size 16 --muon-explain", "the limit is 1,048,576"),
        ("train --hidden-size 131072 --num-layers 1000", "the limit here is"),
        ("train --seq-length 60000000 --data-path {large}", "the limit here is"),
        (f"train --global-batch-size {16 * BILLION}", "the limit here is"),
        ("check --hidden-size 131072", "the limit here is"),
        ("bench --hidden-size 131072", "the limit here is"),
        (f"bench --qk-clip {BILLION}", "the limit here is"),
    ],
    ids=lambda value: value.removeprefix(PLAN)[:50],
)
def test_sizes_that_are_too_large_together_are_refused(tmp_path, capsys, monkeypatch, flags, limit):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with (tmp_path / "large").open("wb") as file:
        file.truncate(100 * BILLION)  # sparse; it would not fit in memory if it were read whole
    with pytest.raises(SystemExit, match="2"):
        main(flags.format(large=tmp_path / "large").split())
    (line,) = capsys.readouterr().err.splitlines()
    assert limit in line


@pytest.mark.parametrize("model", real_shapes.MODELS)
def test_published_models_are_within_the_limits_on_a_hundred_thousand_ranks(model):
    limits.check(real_shapes.flags(model, 100_000, "--train-samples 10000000000 --seq-length 10000000"))


def test_the_manual_states_every_limit():
    section = (ROOT / "docs/commands.md").read_text().partition("## Limits")[2].partition("\n## ")[0]
    values = [value for name, value in vars(limits).items() if isinstance(value, int) and name != "INTEGER"]
    assert [value for value in (*values, *limits.BY_FLAG.values()) if f" {value:,}" not in section] == []
