"""One rank's view of a saved state: pieces of parameters, by name. Every format is read into this form."""

import warnings
from collections.abc import Iterable
from typing import Any, TypedDict

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_muon.core.agreement import failing_together, gather
from mindspeed_muon.mcore.checkpoint.header import (
    KEY,
    START_AFRESH,
    CheckpointError,
    make_header,
    read_header,
    warn_if_rule_changed,
)
from mindspeed_muon.mcore.holdings import MASTER, Holding, RankState


class Piece(TypedDict):
    """The state of elements `start` to `stop` of a flattened parameter of this `shape`."""

    shape: list[int]
    start: int
    stop: int
    steps: int
    tensors: dict[str, Tensor]


def pieces_of(holdings: Iterable[Holding]) -> dict[str, list[Piece]]:
    return {
        h.record.name: [
            Piece(
                shape=list(h.record.shape), start=h.share.start, stop=h.share.stop, steps=h.steps, tensors=h.tensors()
            )
        ]
        for h in holdings
    }


def checksum(tensor: Tensor) -> int:
    """The sum of the bit patterns, which is the same however the tensor is cut up or transposed."""
    bits = tensor.reshape(-1).view(torch.int32)
    return sum(int(part.long().sum().cpu()) for part in bits.split(2**22))


def state_dict(owned: RankState) -> dict[str, Any]:
    return {KEY: make_header(owned), "parameters": pieces_of(owned.holdings)}


def restore(owned: RankState, state: dict[str, Any]) -> None:
    """Nothing is copied, on any rank, until all of them have found all that they need."""
    with failing_together(CheckpointError):
        header = read_header(state, "the checkpoint")
        found = [_covering(holding, state["parameters"].get(holding.record.name, [])) for holding in owned.holdings]
    fresh = [h.record.name for h, pieces in zip(owned.holdings, found, strict=True) if not _copy(h, pieces)]
    owned.steps = header["steps"]
    warn_if_rule_changed(header, owned)
    names = sorted({name for names in gather(fresh) for name in names})
    if names and dist.get_rank() == 0:
        warnings.warn(
            "these parameters were saved under another update rule, so they keep their master weights and start "
            f"with fresh state: {', '.join(names)}",
            stacklevel=2,
        )


def _covering(holding: Holding, pieces: list[Piece]) -> list[Piece]:
    name, shape, (_, start, stop) = holding.record.name, holding.record.shape, holding.share
    for piece in pieces:
        if tuple(piece["shape"]) != shape:
            raise CheckpointError(f"{name} was saved with shape {tuple(piece['shape'])}, but the model has {shape}")
    needed = sorted((p for p in pieces if p["start"] < stop and start < p["stop"]), key=lambda piece: piece["start"])
    reached = start
    for piece in needed:
        if piece["start"] <= reached:
            reached = max(reached, piece["stop"])
    if reached < stop:
        raise CheckpointError(f"the checkpoint has no state for elements {reached} to {stop} of {name}; {START_AFRESH}")
    return needed


def _copy(holding: Holding, pieces: list[Piece]) -> bool:
    """Returns whether the saved state was of the kind that the parameter's rule keeps."""
    saved = pieces[0]["tensors"]
    same_rule = saved.keys() - {MASTER} == holding.state.keys()
    holding.steps = pieces[0]["steps"] if same_rule else 0
    _, start, stop = holding.share
    targets = holding.tensors()
    for name, target in targets.items():
        if name == MASTER and name not in saved:
            target.copy_(holding.weight)
        elif name != MASTER and not same_rule:
            target.zero_()
        else:
            for piece in pieces:
                first, last, offset = max(start, piece["start"]), min(stop, piece["stop"]), piece["start"]
                source = piece["tensors"][name].reshape(-1)[first - offset : last - offset]
                target.view(-1)[first - start : last - start].copy_(source)
    holding.take_back(targets)
    return same_rule
