"""Another optimizer meets one of our checkpoints. It stops, or with `--muon-to-adam` loads all but Muon's state."""

import importlib
from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from typing import Any

from mindspeed_muon import hosts
from mindspeed_muon.mcore.checkpoint.header import HOLDS_MUONS_STATE, KEY, CheckpointError, nothing_to_switch_from
from mindspeed_muon.notices import notify


class _Adam:
    """The host's optimizer, which takes nothing from a checkpoint once that has turned out to be Muon's."""

    def __init__(self, optimizer: Any, switches: bool) -> None:
        self._optimizer, self.switches, self.has_state, self.is_muons = optimizer, switches, False, False

    def __getattr__(self, name: str) -> Any:
        if self.is_muons and name in ("sharded_state_dict", "load_parameter_state"):
            return lambda *_, **__: {}
        return self._start_afresh if self.is_muons and name == "load_state_dict" else getattr(self._optimizer, name)

    def _start_afresh(self, _: object) -> None:
        self._optimizer.reload_model_params()
        notify("Adam goes on from Muon's checkpoint, with its schedule and fresh moments")


_loading: ContextVar[_Adam | None] = ContextVar("loading", default=None)


def load_checkpoint_wrapper(host_load: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(host_load)
    def load_checkpoint(model: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if optimizer is None or _loading.get() is not None:
            return host_load(model, optimizer, *args, **kwargs)
        options = importlib.import_module("megatron.training").get_args()
        token = _loading.set(adam := _Adam(optimizer, getattr(options, "muon_to_adam", False)))
        try:
            result = host_load(model, adam if adam.switches else optimizer, *args, **kwargs)
        finally:
            _loading.reset(token)
        if adam.switches and not adam.has_state:
            raise CheckpointError(nothing_to_switch_from("--muon-to-adam", options.load))
        return result

    return load_checkpoint


def load_base_checkpoint_wrapper(host_read: Callable[..., Any]) -> Callable[..., Any]:
    """Only the host knows which checkpoint it takes: a non-persistent one may be newer than the tracker's."""

    @wraps(host_read)
    def load_base_checkpoint(*args: Any, **kwargs: Any) -> Any:
        result = checkpoint, path, is_release, *_ = host_read(*args, **kwargs)
        if (adam := _loading.get()) and isinstance(checkpoint, dict) and not adam.has_state and not is_release:
            state = checkpoint.get("optimizer")
            adam.has_state, adam.is_muons = state is not None, isinstance(state, dict) and KEY in state
            if adam.is_muons and not adam.switches and hosts.current().loads_optimizer():
                raise CheckpointError(f"{path} {HOLDS_MUONS_STATE}")
        return result

    return load_base_checkpoint
