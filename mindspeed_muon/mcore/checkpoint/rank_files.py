"""The `torch` format. Megatron writes one file per model shard, so each rank puts its state in a file beside them."""

import os
import uuid
import zipfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from mindspeed_muon.core.agreement import failing_together, gather
from mindspeed_muon.mcore.checkpoint.header import KEY, CheckpointError, make_header, read_header
from mindspeed_muon.mcore.checkpoint.local import Piece, checksum, pieces_of
from mindspeed_muon.mcore.holdings import RankState


def write(owned: RankState, directory: Path) -> dict[str, Any]:
    """Write this rank's file. Returns what the model's file must hold as its optimizer state: a header and an index."""
    save_id, rank = gather(uuid.uuid4().hex)[0], dist.get_rank()
    header = {**make_header(owned), "save_id": save_id, "model_shard": _model_shard(owned)}
    holdings = [holding for holding in owned.holdings if holding.speaks]
    pieces = pieces_of(holdings)
    for (piece,) in pieces.values():  # copies, because saving a view writes all of its buffer
        piece["tensors"] = {name: tensor.to("cpu", copy=True) for name, tensor in piece["tensors"].items()}
    with failing_together(CheckpointError):
        checksums = {name: _checksums(piece) for name, (piece,) in pieces.items()}
        state = {KEY: {**header, "rank": rank, "checksums": checksums}, "parameters": pieces}
        save_tensors(state, _path(directory, rank))

    index = defaultdict(list)
    for expert, group in ((False, owned.topology.dp), (True, owned.topology.expert_dp)):
        mine = [(h.record.name, rank, h.share.start, h.share.stop) for h in holdings if h.record.expert == expert]
        for written in gather(mine, group):
            for name, *place in written:
                index[name].append(place)
    return {KEY: {**header, "index": dict(index)}}


def read(owned: RankState, model_file: Path, header: dict[str, Any]) -> dict[str, Any]:
    """Open only the files that hold something of this rank's."""
    if header["model_shard"] != _model_shard(owned):
        raise CheckpointError(
            f"{model_file} holds model shard {header['model_shard']}, but this rank has {_model_shard(owned)}; "
            "the torch format loads at another data-parallel size only, so use --ckpt-format torch_dist"
        )
    files: dict[int, dict[str, Any]] = {}
    parameters = defaultdict(list)
    for holding in owned.holdings:
        name = holding.record.name
        for rank, start, stop in header["index"].get(name, []):
            if start < holding.share.stop and holding.share.start < stop:
                path = _path(model_file.parent.parent, rank)
                if rank not in files:
                    files[rank] = _open(path, header["save_id"], rank)
                (piece,) = files[rank]["parameters"][name]
                if _checksums(piece) != files[rank][KEY]["checksums"][name]:
                    raise CheckpointError(f"{path} is damaged: the state of {name} does not match its checksum")
                parameters[name].append(piece)
    return {KEY: header, "parameters": parameters}


def _checksums(piece: Piece) -> dict[str, int]:
    return {name: checksum(tensor) for name, tensor in piece["tensors"].items()}


def archive_fault(path: Path) -> str | None:
    if not path.is_file():
        return f"{path} is missing"
    return None if zipfile.is_zipfile(path) else f"{path} is truncated, or was not written by torch.save"


def load_tensors(path: Path) -> Any:
    """Mapped, so that only what is used is read."""
    if fault := archive_fault(path):
        raise CheckpointError(fault)
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:
        raise CheckpointError(f"{path} is damaged or foreign: {error}") from error


def _open(path: Path, save_id: str, rank: int) -> dict[str, Any]:
    state: dict[str, Any] = load_tensors(path)
    header = read_header(state, str(path))
    if (header.get("save_id"), header.get("rank")) != (save_id, rank):
        raise CheckpointError(f"{path} belongs to another save or another rank")
    return state


def save_tensors(state: dict[str, Any], path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())  # a network file system may report a full disk only now
    except (OSError, RuntimeError) as error:
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise CheckpointError(f"cannot write {path}: {cause}") from error


def _path(directory: Path, rank: int) -> Path:
    return directory / "muon" / f"rank_{rank:05d}.pt"


def _model_shard(owned: RankState) -> dict[str, list[int]]:
    """Rank and size along each axis that decides which weights a rank holds."""
    groups = {
        "tp": owned.topology.tp,
        "pp": parallel_state.get_pipeline_model_parallel_group(),
        "ep": parallel_state.get_expert_model_parallel_group(),
        "expert_tp": owned.topology.expert_tp,
    }
    # An encoder with its own TP size gives a rank several pipeline groups.
    firsts = {axis: group[0] if isinstance(group, list) else group for axis, group in groups.items()}
    return {axis: [group.rank(), group.size()] for axis, group in firsts.items()}
