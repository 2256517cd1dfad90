"""The header of a saved state: the format's version, and the settings that shape the update."""

import warnings
from typing import Any

import torch.distributed as dist

from mindspeed_muon.config import SETTINGS, MuonConfig, flag
from mindspeed_muon.mcore.shards import RankState

KEY = "mindspeed_muon"
FORMAT_VERSION = 2

RULE_FIELDS = [name for name, about in SETTINGS.items() if about["shapes_update"]]
START_AFRESH = "add --no-load-optim to keep the weights and start the optimizer's state afresh"


class CheckpointError(RuntimeError):
    """A checkpoint cannot be written or read. It is raised on every rank."""


def make_header(owned: RankState) -> dict[str, Any]:
    settings = {name: getattr(owned.config, name) for name in (*RULE_FIELDS, "tp_mode")}
    sizes = {"tp_size": owned.topology.tp.size(), "expert_tp_size": owned.topology.expert_tp.size()}
    return {"version": FORMAT_VERSION, "steps": owned.steps, "settings": settings | sizes}


def read_header(state: object, where: str) -> dict[str, Any]:
    if not isinstance(state, dict) or KEY not in state:
        raise CheckpointError(
            f"{where} holds the state of another optimizer, not Muon's. If that is Adam, add --muon-from-adam to go on "
            f"from it; else {START_AFRESH}, and the schedule too"
        )
    header: dict[str, Any] = state[KEY]
    if header["version"] > FORMAT_VERSION:
        raise CheckpointError(
            f"{where} has format version {header['version']}, but this release reads up to {FORMAT_VERSION}; "
            "upgrade mindspeed_muon"
        )
    return header


def warn_if_rule_changed(header: dict[str, Any], owned: RankState) -> None:
    # A setting that the writer did not have yet stood at its default.
    saved = {name: getattr(MuonConfig, name) for name in RULE_FIELDS} | header["settings"]
    current = make_header(owned)["settings"]
    changes = [
        f"{name} ({flag(name)}) was {saved[name]} and is now {current[name]}"
        for name in RULE_FIELDS
        if saved[name] != current[name]
    ]
    if _shards(saved) != _shards(current):
        changes.append(f"--muon-tp-mode was {_describe_tp(saved)} and is now {_describe_tp(current)}")
    if changes and dist.get_rank() == 0:
        warnings.warn(f"this resume changes Muon's update rule: {'; '.join(changes)}", stacklevel=2)


def _shards(settings: dict[str, Any]) -> tuple[int, int]:
    """Into how many pieces a dense and an expert matrix are cut before they are orthogonalised."""
    return (settings["tp_size"], settings["expert_tp_size"]) if settings["tp_mode"] == "blockwise" else (1, 1)


def _describe_tp(settings: dict[str, Any]) -> str:
    return f"{settings['tp_mode']} at TP={settings['tp_size']}, expert-TP={settings['expert_tp_size']}"
