"""A save that fails leaves the last checkpoint whole, and a bad checkpoint stops every rank with its cause."""

import itertools
import os
import re
import resource
import shutil
import signal
import sys
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from mindspeed_muon.cli.train import checkpoints
from mindspeed_muon.mcore.checkpoint.directory import TRACKER, AtomicText
from mindspeed_muon.mcore.checkpoint.header import CheckpointError
from tests.support import runs
from tests.support.ascend import load_of_torch_npu_7
from tests.support.pool import RankFailure
from tests.support.runs import FORMATS, LAYER_WISE, run, saving, tp

FLAGS = f"--bf16 --num-layers 1 {LAYER_WISE}"


@pytest.fixture(scope="module")
def originals(ranks, tmp_path_factory):
    """For each format: a checkpoint at step 1, the run that wrote it, and another run's checkpoint."""
    made = {}
    for form in FORMATS:
        directory, other = tmp_path_factory.mktemp(form), tmp_path_factory.mktemp(form)
        run(ranks, 2, f"{FLAGS} {saving(other, form, 1)} --seed 7", 1)
        made[form] = directory, run(ranks, 2, f"{FLAGS} {saving(directory, form, 1)}", 1), other
    return made


def copy_of(originals, form, tmp_path):
    shutil.copytree(originals[form][0], tmp_path, dirs_exist_ok=True)
    return tmp_path / "iter_0000001"


def _refusal(flags):
    trainer = runs.make_trainer(flags)
    with pytest.raises(CheckpointError) as error:
        checkpoints.load(trainer)
    return str(error.value)


def assert_refused(ranks, flags, *parts):
    for message in ranks(2, _refusal, flags):
        assert all(str(part) in message for part in parts), message


FILES = [
    ("torch", "mp_rank_00/muon_rank_00001.pt"),
    ("torch", "mp_rank_00/model_optim_rng.pt"),
    ("torch_dist", "__1_0.distcp"),
    ("torch_dist", ".metadata"),
    ("torch_dist", "common.pt"),
    ("torch_dist", "metadata.json"),
]


@pytest.mark.parametrize(("form", "name"), FILES)
@pytest.mark.parametrize("damage", ["missing", "truncated", "overwritten"])
def test_a_damaged_file_is_named_on_every_rank(ranks, originals, tmp_path, form, name, damage):
    path = copy_of(originals, form, tmp_path) / name
    content = path.read_bytes()
    path.unlink()
    if damage != "missing":
        path.write_bytes(content[: len(content) // 2] if damage == "truncated" else b"x" * len(content))
    assert_refused(ranks, f"{FLAGS} --load {tmp_path}", path, {"overwritten": ""}.get(damage, damage))


@pytest.mark.parametrize(("form", "name"), [FILES[0], FILES[2]])
def test_the_same_file_of_another_run_is_found_out(ranks, originals, tmp_path, form, name):
    path = copy_of(originals, form, tmp_path) / name
    shutil.copy(originals[form][2] / "iter_0000001" / name, path)
    assert_refused(ranks, f"{FLAGS} --load {tmp_path}", path)


@pytest.mark.parametrize("files", ["*", "model_optim_rng.pt"])
def test_a_model_shard_of_another_run_is_found_out(ranks, tmp_path, files):
    flags = f"{FLAGS} {tp(2)}"
    for seed in (1, 2):
        run(ranks, 2, f"{flags} {saving(tmp_path / str(seed), 'torch', 1)} --seed {seed}", 1)
    for path in (tmp_path / "2/iter_0000001/mp_rank_01").glob(files):
        shutil.copy(path, tmp_path / "1/iter_0000001/mp_rank_01")
    assert_refused(ranks, f"{flags} --load {tmp_path / '1'}", "mp_rank_01")


def test_two_files_that_change_places_are_found_out(ranks, tmp_path):
    flags = f"--bf16 --num-layers 1 {tp(4)}"
    run(ranks, 4, f"{flags} {saving(tmp_path, 'torch_dist', 1)}", 1)
    one, other = (next(tmp_path.glob(f"iter_*/__{rank}_0.distcp")) for rank in (1, 2))
    content = one.read_bytes()
    assert len(content) == other.stat().st_size
    one.write_bytes(other.read_bytes()), other.write_bytes(content)
    for message in ranks(4, _refusal, f"{flags} --load {tmp_path}"):
        assert "does not match the checksum" in message and (one.name in message or other.name in message)


@pytest.mark.parametrize("axis", [0, 1])
def test_state_whose_rows_or_columns_change_places_in_a_rank_file_is_found_out(ranks, originals, tmp_path, axis):
    path = copy_of(originals, "torch", tmp_path) / "mp_rank_00/muon_rank_00000.pt"
    state = torch.load(path)
    tensors = next(
        shard["tensors"] for (shard,) in state["parameters"].values() if "momentum_buffer" in shard["tensors"]
    )
    tensors["momentum_buffer"] = tensors["momentum_buffer"].view(-1, 32).flip(axis).flatten()
    torch.save(state, path)
    assert_refused(ranks, f"{FLAGS} --load {tmp_path}", path, "does not match its checksum")


def _load_as_on_ascend(flags):
    trainer = runs.make_trainer(flags)
    with patch("torch.load", load_of_torch_npu_7):
        checkpoints.load(trainer)
    return runs.snapshot(trainer)


def test_the_torch_format_resumes_with_the_load_of_torch_npu_7(ranks, originals):
    loaded = runs.merge(ranks(2, _load_as_on_ascend, f"{FLAGS} --load {originals['torch'][0]}"))
    torch.testing.assert_close(loaded, originals["torch"][1].tensors, rtol=0, atol=0)


@pytest.mark.parametrize(("form", "name"), [FILES[1], FILES[2]])
def test_a_damaged_file_of_a_release_checkpoint_is_named(ranks, originals, tmp_path, form, name):
    path = copy_of(originals, form, tmp_path).rename(tmp_path / "release") / name
    (tmp_path / TRACKER).write_text("release\n")
    path.write_bytes(path.read_bytes()[:1000])
    assert_refused(ranks, f"{FLAGS} --load {tmp_path}", path, "truncated")


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(
    ("other", "named"),
    [("--num-attention-heads 4 --num-query-groups 2", "heads is 8, not 4"), ("--position-embedding-type rope", "rope")],
)
def test_another_model_with_weights_of_the_same_shapes_is_refused(ranks, originals, form, other, named):
    assert_refused(ranks, f"{FLAGS} {other} --load {originals[form][0]}", named)


def test_state_that_was_zeroed_inside_a_rank_file_is_found_out(ranks, originals, tmp_path):
    path = copy_of(originals, "torch", tmp_path) / "mp_rank_00/muon_rank_00001.pt"
    content = bytearray(path.read_bytes())
    middle = len(content) // 2
    content[middle : middle + 512] = bytes(512)
    path.write_bytes(content)
    assert_refused(ranks, f"{FLAGS} --load {tmp_path}", path, "damaged")


@pytest.mark.parametrize("form", FORMATS)
def test_a_changed_shape_is_refused_with_the_parameter(ranks, originals, form):
    assert_refused(ranks, f"{FLAGS} --ffn-hidden-size 64 --load {originals[form][0]}", originals[form][0], "linear_fc")


@pytest.mark.parametrize(("form", "name"), [FILES[1], FILES[4]])
def test_a_newer_format_is_refused(ranks, originals, tmp_path, form, name):
    path = copy_of(originals, form, tmp_path) / name
    state = torch.load(path, weights_only=True)
    state["optimizer"]["mindspeed_muon"]["version"] = 99
    torch.save(state, path)
    assert_refused(ranks, f"{FLAGS} --load {tmp_path}", tmp_path, "format version 99", "upgrade")


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("written", ["--optimizer adam", "--no-save-optim"])
def test_a_checkpoint_without_muons_state_is_refused_with_the_way_out(ranks, tmp_path, form, written):
    run(ranks, 2, f"{written} {saving(tmp_path, form, 1)}", 1)
    assert_refused(ranks, f"{LAYER_WISE} --load {tmp_path}", tmp_path, "--no-load-optim")


def test_the_torch_format_at_another_tp_size_is_refused(ranks, originals):
    assert_refused(ranks, f"{FLAGS} {tp(2)} --load {originals['torch'][0]}", "mp_rank_01", "missing")


def _save_and_die(flags, victim, fatal_event, steps):
    """The victim is killed just before its `fatal_event`-th change to the directory, if it makes that many."""
    trainer, events, armed = runs.make_trainer(flags), [], [os.getpid()]
    checkpoints.load(trainer)
    for _ in range(steps):
        trainer.step()

    def watch(event, arguments):
        writes = event in ("os.rename", "os.mkdir", "shutil.rmtree") or (event == "open" and "w" in str(arguments[1]))
        if armed == [os.getpid()] and writes and str(trainer.args.save) in str(arguments[0]):
            events.append(event)
            if len(events) == fatal_event:
                os.kill(os.getpid(), signal.SIGKILL)

    if dist.get_rank() == victim:
        sys.addaudithook(watch)
    checkpoints.save(trainer)
    armed.clear()
    return runs.snapshot(trainer)


@pytest.mark.parametrize(
    ("form", "victim", "steps"),
    [("torch", 0, 1), ("torch", 1, 1), ("torch_dist", 0, 1), ("torch_dist", 1, 1), ("torch", 0, 0)],
    ids=lambda value: str(value),
)
def test_a_rank_killed_at_any_point_of_a_save_leaves_a_complete_checkpoint(
    ranks, originals, tmp_path, form, victim, steps
):
    """With no step in between, the save overwrites the very checkpoint that the tracker names."""

    def attempt(fatal_event):
        directory = tmp_path / str(fatal_event)
        copy_of(originals, form, directory)
        flags = f"{FLAGS} {saving(directory, form)} --load {directory}"
        return ranks(2, _save_and_die, flags, victim, fatal_event, steps)

    complete = {1: originals[form][1].tensors, 1 + steps: runs.merge(attempt(0))}
    # The number of changes varies, since the ranks race to make the same folders. So go on until a save survives.
    for fatal_event in itertools.count(1):
        try:
            attempt(fatal_event)
            break
        except RankFailure as failure:
            assert re.search("died|Connection (closed|reset)|Broken pipe", str(failure))
        loaded = run(ranks, 2, f"{FLAGS} --load {tmp_path / str(fatal_event)}", 0)
        torch.testing.assert_close(loaded.tensors, complete[loaded.iteration], rtol=0, atol=0)
    assert fatal_event > 2


def _with_file_size_limit(limit, action):
    """Writes beyond the limit fail, as they do on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
    try:
        action()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def _save_on_a_full_disk(flags):
    trainer = runs.make_trainer(flags)
    checkpoints.load(trainer)
    trainer.step()
    _with_file_size_limit(8000 if dist.get_rank() == 1 else 2**30, lambda: checkpoints.save(trainer))


@pytest.mark.parametrize("form", FORMATS)
def test_a_full_disk_fails_the_save_and_keeps_the_last_checkpoint(ranks, originals, tmp_path, form):
    copy_of(originals, form, tmp_path)
    with pytest.raises(RankFailure, match=r"File too large|Worker failure|unexpected pos"):
        ranks(2, _save_on_a_full_disk, f"{FLAGS} {saving(tmp_path, form)} --load {tmp_path}")
    runs.assert_identical(run(ranks, 2, f"{FLAGS} --load {tmp_path}", 0), originals[form][1])


def _write_tracker_on_a_full_disk(path):
    def write():
        with AtomicText(path) as tracker:
            tracker.write("2")

    with pytest.raises(OSError):
        _with_file_size_limit(0, write)


def test_a_full_disk_does_not_empty_the_tracker(ranks, tmp_path):
    (tmp_path / TRACKER).write_text("1")
    ranks(1, _write_tracker_on_a_full_disk, tmp_path / TRACKER)
    assert (tmp_path / TRACKER).read_text() == "1"
