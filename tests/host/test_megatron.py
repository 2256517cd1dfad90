"""Through the unmodified pretrain_gpt.py, on plain Megatron."""

import ast
import shutil
import sys
from pathlib import Path

import pytest

from tests.host.launching import (
    LAYER_WISE,
    MEGATRON_LM,
    MOE,
    MUON,
    ON_CPU,
    OURS,
    OVERLAP,
    ROPE,
    Log,
    assert_same_run,
    launch,
    needs_megatron,
    pretrain,
    resuming,
)
from tests.support.pool import ROOT
from tests.support.processes import execute
from tests.support.released import RELEASED

pytestmark = needs_megatron
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
TORCHRUN += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
WHOLE = f"{MUON} --muon-tp-mode duplicated --decoupled-lr 1e-2"
DENSE = f"{WHOLE} {ROPE} --swiglu --num-layers 4"


def test_torchrun_and_the_launcher_train_from_a_flag_file():
    flags = f"@{ROOT}/configs/tiny.args {ON_CPU} --split 100,0,0 --train-iters 12 --log-interval 4 --eval-iters 0"
    log = Log(*execute([*TORCHRUN, "-m", "mindspeed_muon", Path(MEGATRON_LM, "pretrain_gpt.py"), *flags.split()]))
    assert log.status == 0, log.text[-4000:]
    assert log.text.count("no accelerator found") == log.text.count("layer-wise over DP=2") == 1
    assert log.losses[-1] < log.losses[0] - 0.1


def test_another_optimizer_runs_bit_for_bit_as_without_the_plugin():
    # One string, or the two ranks' words could interleave.
    report = "print('mcore ' + str('mindspeed_muon.mcore' in sys.modules))"
    unpatched = OURS + f"import sys, atexit; atexit.register(lambda: {report})"
    by_default, log = (pretrain(2, f"{OVERLAP} {typed}", unpatched) for typed in ("", "--optimizer adam"))
    for each in (by_default, log):
        assert_same_run(each, pretrain(2, OVERLAP, set_up=""), exact=True)
    assert log.text.count("mcore False") == 2


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    """A fresh model depends on the layout, so layouts are compared from this run's checkpoint."""
    known = {}

    def get(flags):
        if flags not in known:
            directory = tmp_path_factory.mktemp("one_rank")
            known[flags] = directory, pretrain(1, f"{flags} --save {directory}")
        return known[flags]

    return get


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        (DENSE, "--tensor-model-parallel-size 2 --sequence-parallel"),
        (DENSE, "--pipeline-model-parallel-size 2 --ckpt-fully-parallel-load"),
        (DENSE, "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1 --optimizer dist_muon"),
        (f"{WHOLE} {MOE}", "--expert-model-parallel-size 2"),
    ],
    ids=["tp2", "pp2", "virtual pp2", "ep2"],
)
def test_each_layout_with_dp_2_and_overlap_goes_on_as_one_rank_does(one_rank, model, layout):
    directory, expected = one_rank(model)
    overlap = OVERLAP.replace(LAYER_WISE, "") if "dist_muon" in layout else OVERLAP
    log = pretrain(4, f"{model} {layout} {overlap} {resuming(directory)} --no-load-rng")
    assert_same_run(log, expected, skipped=3)
    assert log.values("num zeros") == pytest.approx(expected.values("num zeros")[3:], abs=2)


def test_a_resume_that_megatron_would_end_with_status_0_fails_with_the_way_out(one_rank):
    log = launch(2, f"{DENSE} --tensor-model-parallel-size 2 {resuming(one_rank(DENSE)[0])}")
    assert log.status != 0 and "add --no-load-rng" in log.text


@pytest.mark.parametrize(
    "flags",
    [
        f"--ckpt-format torch --bf16 {OVERLAP}",
        "--ckpt-format torch --muon-scalar-optimizer lion",
        f"--async-save --ckpt-fully-parallel-load {OVERLAP}",
        f"--no-ckpt-fully-parallel-save --bf16 {LAYER_WISE} --muon-scalar-optimizer lion",
    ],
)
def test_a_resume_is_bit_identical_even_when_it_saves_over_the_tracked_checkpoint(tmp_path, flags):
    flags = f"{MUON} {flags} --save {tmp_path} --hidden-dropout 0.1 --check-weight-hash-across-dp-replicas-interval 1"
    uninterrupted = pretrain(2, flags)
    assert_same_run(pretrain(2, f"{flags} {resuming(tmp_path)}"), uninterrupted, skipped=3, exact=True)
    assert sorted(path.name for path in tmp_path.glob("*") if path.name != "progress.txt") == [
        "iter_0000003",
        "iter_0000006",
        "latest_checkpointed_iteration.txt",
    ]
    assert (tmp_path / "latest_checkpointed_iteration.txt").read_text() == "6"


def test_the_torch_format_resumes_at_another_dp_size_and_names_a_damaged_file(tmp_path):
    flags = f"{MUON} --ckpt-format torch {MOE} --expert-model-parallel-size 2"
    expected = pretrain(4, f"{flags} {OVERLAP} --save {tmp_path}")
    assert_same_run(pretrain(2, f"{flags} {resuming(tmp_path)}"), expected, skipped=3)
    damaged = tmp_path / "iter_0000006/mp_rank_00_001/model_optim_rng.pt"
    damaged.write_bytes(damaged.read_bytes()[:1000])
    log = launch(2, f"{flags} --load {tmp_path}")
    assert log.status != 0 and f"{damaged} is truncated" in log.text


@pytest.mark.parametrize("form", ["torch", "torch_dist"])
def test_an_adam_checkpoint_is_refused_and_then_loads_without_its_state(tmp_path, form):
    flags = f"--bf16 --ckpt-format {form} {LAYER_WISE}"
    adam = pretrain(2, f"{flags} --save {tmp_path}")
    log = launch(2, f"{flags} {MUON} {resuming(tmp_path)}")
    assert log.status != 0 and "another optimizer, not Muon's. If that is Adam, add --muon-from-adam" in log.text
    log = pretrain(2, f"{flags} {MUON} {resuming(tmp_path)} --no-load-optim --save {tmp_path}/new --no-save-optim")
    assert log.losses[0] == adam.losses[3]
    assert log.values("params norm")[0] == pytest.approx(adam.values("params norm")[2], rel=0.01)
    assert not any(b"momentum_buffer" in path.read_bytes() for path in tmp_path.glob("new/iter_*/**/*.*"))


def test_a_damaged_file_of_a_release_checkpoint_is_named(tmp_path):
    source = shutil.copytree(RELEASED / "v1/pretrain_gpt/tp-torch/iter_0000002", tmp_path / "release")
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("release")
    damaged = source / "mp_rank_00/model_optim_rng.pt"
    damaged.write_bytes(damaged.read_bytes()[:1000])
    log = launch(1, f"{MUON} --ckpt-format torch --load {tmp_path}")
    assert log.status != 0 and f"{damaged} is truncated" in log.text


FULL_DISK_AT_THE_SECOND_TRACKER = """
import resource, sys
def fill(event, arguments, seen=[]):
    if event == "open" and "latest_checkpointed" in str(arguments[0]) and "w" in str(arguments[1]):
        seen.append(event)
        if len(seen) == 2:
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
sys.addaudithook(fill)
"""


def test_a_disk_that_fills_at_the_tracker_leaves_it_naming_the_last_checkpoint(tmp_path):
    assert launch(2, f"{MUON} {LAYER_WISE} --save {tmp_path}", OURS + FULL_DISK_AT_THE_SECOND_TRACKER).status != 0
    assert (tmp_path / "latest_checkpointed_iteration.txt").read_text() == "3"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{MUON} --fp16", "AssertionError: --fp16"),
        (f"{MUON} --muon-coefficient-type quintik", "unknown 'quintik'"),
        (f"{MUON} --ckpt-format zarr --save runs", "--ckpt-format zarr"),
        ("--muon-nesterov", "--muon-nesterov has no effect without --optimizer muon"),
    ],
)
def test_bad_flags_stop_the_script_at_start_up(flags, message):
    log = launch(1, flags)
    assert log.status != 0 and message in log.text and "building GPT model" not in log.text


@pytest.mark.parametrize("patch", sorted((ROOT / "patches").glob("*.diff")), ids=lambda path: path.name)
def test_each_patch_puts_the_import_before_megatrons(tmp_path, patch):
    script = Path(shutil.copy(Path(MEGATRON_LM, f"{patch.stem}.py"), tmp_path))
    assert execute(["git", "apply", "--unidiff-zero", patch], cwd=tmp_path).status == 0
    imports = [ast.unparse(node) for node in ast.parse(script.read_text()).body if "megatron" in ast.unparse(node)]
    assert imports[0] == "import mindspeed_muon.megatron_adaptor"
