"""The header of a saved state: the format's version, and the settings that shape the update."""

from typing import Any

from mindspeed_muon.config.of_host import HOST_DEFAULTS
from mindspeed_muon.config.settings import UPDATE_SETTINGS
from mindspeed_muon.mcore.shards import RankState

KEY = "mindspeed_muon"
FORMAT_VERSION = 3

START_AFRESH = "add --no-load-optim to keep the weights and start the optimizer's state afresh"
HOLDS_MUONS_STATE = (
    "holds Muon's state, which only --optimizer muon reads. To go on with Adam and the saved schedule, add "
    f"--muon-to-adam; or {START_AFRESH}, and the schedule too"
)


class CheckpointError(RuntimeError):
    """A checkpoint cannot be written or read. It is raised on every rank."""


def nothing_to_switch_from(flag: str, root: object) -> str:
    return f"{flag}: --load {root} has no checkpoint with an optimizer's state; correct the path, or remove the flag"


def host_settings(source: object) -> dict[str, float | None]:
    """The host's settings that shape the update, as far as its arguments or its config have them."""
    values = {name: getattr(source, name) for name in HOST_DEFAULTS if hasattr(source, name)}
    return {name: None if value is None else float(value) for name, value in values.items()}


def settings_of(owned: RankState) -> dict[str, Any]:
    sizes = {"tp_size": owned.topology.tp.size(), "expert_tp_size": owned.topology.expert_tp.size()}
    return {name: getattr(owned.config, name) for name in UPDATE_SETTINGS} | owned.host_settings | sizes


def make_header(owned: RankState) -> dict[str, Any]:
    return {
        "version": FORMAT_VERSION,
        "steps": owned.steps,
        "recipe": owned.config.recipe,
        "settings": settings_of(owned),
        "kept_rules": dict(owned.kept_rules),
        "gradient_norm": owned.gradient_norm,
    }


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
