"""A save directory whose tracker file names a complete checkpoint at every instant."""

import io
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch.distributed as dist

from mindspeed_muon.core.agreement import failing_together, gather
from mindspeed_muon.mcore.checkpoint.header import CheckpointError

TRACKER = "latest_checkpointed_iteration.txt"


def iteration_directory(root: Path, iteration: int) -> Path:
    return root / f"iter_{iteration:07d}"


def tracked_iteration(root: Path) -> int | None:
    tracker = root / TRACKER
    text = tracker.read_text().strip() if tracker.is_file() else ""
    return int(text) if text.isdigit() else None


class AtomicText(io.StringIO):
    """A text file that appears whole or not at all. Writing in place would empty the tracker on a full disk."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            partial = self._path.with_name(self._path.name + ".partial")
            with partial.open("w") as file:
                file.write(self.getvalue())
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self._path)


@contextmanager
def save_root(root: Path, iteration: int) -> Iterator[Path]:
    """Where to save. That is `root`, unless the save would overwrite the very checkpoint that the tracker names.

    Then it goes to a staging directory, and is swapped in when complete.
    """
    target, staging = iteration_directory(root, iteration), root / ".staging"
    if not gather(dist.get_rank() == 0 and tracked_iteration(root) == iteration and target.is_dir())[0]:
        yield root
        return
    with failing_together(CheckpointError):
        if dist.get_rank() == 0:
            shutil.rmtree(staging, ignore_errors=True)
    yield staging
    with failing_together(CheckpointError):
        if dist.get_rank() == 0:
            target.rename(staging / "replaced")
            iteration_directory(staging, iteration).rename(target)
            shutil.rmtree(staging)


def finish_interrupted_swap(root: Path) -> None:
    """A kill between the two renames of `save_root` leaves the complete new checkpoint in staging."""
    with failing_together(CheckpointError):
        if dist.get_rank() == 0 and (root / ".staging" / "replaced").is_dir():
            iteration = tracked_iteration(root)
            if iteration is not None and not iteration_directory(root, iteration).exists():
                iteration_directory(root / ".staging", iteration).rename(iteration_directory(root, iteration))
