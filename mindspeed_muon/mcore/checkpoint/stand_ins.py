"""What a Megatron-style save or load is handed in place of the optimizer, because it never says where the files are."""

from pathlib import Path
from typing import Any

from mindspeed_muon.core.agreement import failing_together
from mindspeed_muon.mcore.checkpoint import from_mindspeed, rank_files, sharded
from mindspeed_muon.mcore.checkpoint.data_files import DataFiles
from mindspeed_muon.mcore.checkpoint.header import KEY, CheckpointError, read_header
from mindspeed_muon.mcore.optimizer import MuonOptimizer


class _StandIn:
    def __init__(self, optimizer: MuonOptimizer) -> None:
        self._optimizer = optimizer
        optimizer.finish_weight_sync()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._optimizer, name)


class Saving(_StandIn):
    """Make it on all ranks. Given a directory, it writes the rank files of the `torch` format there."""

    def __init__(self, optimizer: MuonOptimizer, torch_directory: Path | None) -> None:
        super().__init__(optimizer)
        self._index = None if torch_directory is None else rank_files.write(optimizer.owned, torch_directory)

    def state_dict(self) -> dict[str, Any]:
        if self._index is None:
            raise CheckpointError("Muon saves with --ckpt-format torch or torch_dist only")
        return self._index


class Loading(_StandIn):
    """Make it on all ranks, and call `found` before the state is asked for."""

    def found(self, path: Path, checkpoint: dict[str, Any]) -> None:
        """`path` is this rank's model file (`torch`), or the directory (`torch_dist`) with its common state."""
        self._path, self._checkpoint = path, checkpoint
        with failing_together(CheckpointError):
            if path.is_dir():
                self._files = DataFiles(path)
                self._files.check()

    def sharded_state_dict(self, model_state: Any, **_: Any) -> dict[str, Any]:
        if from_mindspeed.wrote(self._checkpoint):
            stored = from_mindspeed.stored_keys(self._files.keys)
            self._header = from_mindspeed.sharded_header(self._checkpoint, stored)
        else:
            self._header = read_header(self._checkpoint.get("optimizer"), str(self._path))
            saved = self._header["parameters"]
            stored = {key: {name: sharded.state_key(name, key) for name in saved[key]["checksums"]} for key in saved}
        return sharded.to_load(self._optimizer.owned, model_state, stored)

    def load_state_dict(self, state: Any) -> None:
        if sharded.is_sharded(state):
            state = {**state, KEY: self._header}
        else:
            with failing_together(CheckpointError):
                state = self._read_torch(state)
        try:
            self._optimizer.load_state_dict(state)
        except sharded.DamagedState as error:
            files = ", ".join(self._files.holding(error.key))
            raise CheckpointError(f"{error}, so one of these files is damaged or foreign: {files}") from None
        except CheckpointError as error:
            raise CheckpointError(f"{self._path}: {error}") from error

    def _read_torch(self, state: Any) -> dict[str, Any]:
        if from_mindspeed.wrote(self._checkpoint):
            return from_mindspeed.read_torch(self._optimizer.owned, self._path, self._checkpoint)
        return rank_files.read(self._optimizer.owned, self._path, read_header(state, str(self._path)))
