"""`--muon-to-adam`: the host's Adam goes on from one of our checkpoints. It loads all but the optimizer's state."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from typing import Any

import torch.distributed as dist

from mindspeed_muon.mcore.checkpoint.header import KEY


class _Adam:
    """The host's optimizer, which takes nothing from a checkpoint once that has turned out to be Muon's."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer, self.is_muons = optimizer, False

    def __getattr__(self, name: str) -> Any:
        if self.is_muons and name in ("sharded_state_dict", "load_parameter_state"):
            return lambda *_, **__: {}
        return self._start_afresh if self.is_muons and name == "load_state_dict" else getattr(self._optimizer, name)

    def _start_afresh(self, _: object) -> None:
        self._optimizer.reload_model_params()
        if dist.get_rank() == 0:
            print(
                "mindspeed_muon: Adam goes on from Muon's checkpoint, with its schedule and fresh moments", flush=True
            )


_loading: ContextVar[_Adam | None] = ContextVar("loading", default=None)


def load_checkpoint_wrapper(host_load: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(host_load)
    def load_checkpoint(model: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if optimizer is None or _loading.get() is not None:
            return host_load(model, optimizer, *args, **kwargs)
        token = _loading.set(adam := _Adam(optimizer))
        try:
            return host_load(model, adam, *args, **kwargs)
        finally:
            _loading.reset(token)

    return load_checkpoint


def load_base_checkpoint_wrapper(host_read: Callable[..., Any]) -> Callable[..., Any]:
    """Only the host knows which checkpoint it takes: a non-persistent one may be newer than the tracker's."""

    @wraps(host_read)
    def load_base_checkpoint(*args: Any, **kwargs: Any) -> Any:
        result = checkpoint, *_ = host_read(*args, **kwargs)
        if (adam := _loading.get()) and checkpoint is not None:
            adam.is_muons = isinstance(state := checkpoint.get("optimizer"), dict) and KEY in state
        return result

    return load_base_checkpoint
