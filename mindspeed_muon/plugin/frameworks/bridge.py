"""Megatron-Bridge has a loop of its own, which takes every choice from one container of configs."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, wraps
from types import ModuleType
from typing import Any

from mindspeed_muon.config import MuonConfig
from mindspeed_muon.config.of_host import HOST_DEFAULTS
from mindspeed_muon.core.device import setting
from mindspeed_muon.hosts.megatron import memory_flags
from mindspeed_muon.hosts.megatron.settings import TYPED, is_layer_wise, is_selected
from mindspeed_muon.notices import notify
from mindspeed_muon.patching import replace_everywhere
from mindspeed_muon.plugin import environment
from mindspeed_muon.plugin.first_import import once_imported

_ASKS_FOR_LAYOUT = "uses_layer_wise_optimizer"  # in `setup`, its answer goes only to the code that builds DDP


@cache
def join_when_imported() -> None:
    once_imported("megatron.bridge.training.setup", _patch_setup)
    once_imported("megatron.bridge.training.train", _patch_loop)


def _patch_setup(module: ModuleType) -> None:
    bridges_setup = module.setup

    @wraps(bridges_setup)
    def setup(state: Any, *args: Any, **kwargs: Any) -> Any:
        config, in_file = state.cfg, environment.read()
        if not (is_selected(config.optimizer) or (is_selected(in_file) and config.optimizer.optimizer == "adam")):
            return bridges_setup(state, *args, **kwargs)
        _refuse_checkpoint_formats(config.checkpoint)
        _choose_muon(config, layer_wise=is_layer_wise(config.optimizer) or is_layer_wise(in_file))
        _take_over_qk_clip(getattr(config.model, "transformer", config.model), config.optimizer)
        # Megatron's own layer-wise buffers hold whole matrices, and we train in the slices of its distributed Adam.
        with setting(module, _ASKS_FOR_LAYOUT, lambda _: False) if hasattr(module, _ASKS_FOR_LAYOUT) else nullcontext():
            return bridges_setup(state, *args, **kwargs)

    replace_everywhere("setup", bridges_setup, setup)


def _refuse_checkpoint_formats(checkpoint: Any) -> None:
    if checkpoint.non_persistent_ckpt_type == "local":
        raise ValueError("checkpoint.non_persistent_ckpt_type local: Muon saves to a shared directory only; use global")
    if (checkpoint.save or checkpoint.load) and checkpoint.ckpt_format != "torch_dist":
        raise ValueError(
            f"checkpoint.ckpt_format {checkpoint.ckpt_format}: Megatron-Bridge cannot save and load Muon's state "
            "in that format; use torch_dist"
        )


def _choose_muon(config: Any, layer_wise: bool) -> None:
    """However Muon was chosen, make the configs say so in Bridge's own terms.

    If they said distributed Adam, so would run_config.yaml, and Bridge would refuse to resume at another TP or PP.
    """
    optimizer = config.optimizer
    optimizer.optimizer, optimizer.use_distributed_optimizer = "muon", False
    optimizer.use_layer_wise_distributed_optimizer = config.ddp.use_distributed_optimizer = layer_wise
    # The loop would drive an offload through methods that only Megatron's own optimizers have.
    memory_flags.announce(memory_flags.take_over(optimizer))
    # Nothing records which fields a recipe has set. These have no flag in the file, so they must win over a checkpoint.
    setattr(optimizer, TYPED, tuple(dict.fromkeys([*getattr(optimizer, TYPED, ()), *HOST_DEFAULTS])))


def _take_over_qk_clip(model: Any, optimizer: Any) -> None:
    """Bridge's clip would scale the weights and not their masters, so the next step would undo it."""
    if not getattr(model, "qk_clip", False):
        return
    for name in ("qk_clip_threshold", "qk_clip_alpha"):
        value, default = getattr(model, name), getattr(MuonConfig, name)
        if value == default:
            continue
        if getattr(optimizer, name, default) not in (default, value):
            raise ValueError(f"model.{name} is {value} and optimizer.{name} is {getattr(optimizer, name)}; remove one")
        setattr(optimizer, name, value)
    model.qk_clip, optimizer.qk_clip = False, True
    notify("model.qk_clip becomes our --qk-clip, and --muon-log-interval logs the largest logit")


def _patch_loop(module: ModuleType) -> None:
    for name, wrapper in (("train", _train_wrapper), ("calc_params_l2_norm", _params_norm_wrapper)):
        replace_everywhere(name, getattr(module, name), wrapper(getattr(module, name)))


def _muon_of(model: Any) -> Any:
    from mindspeed_muon.mcore.build import optimizer_of  # imports Megatron

    return optimizer_of(model[0] if isinstance(model, list) else model)


def _train_wrapper(bridges_train: Callable[..., Any]) -> Callable[..., Any]:
    """The loop finishes a gather before it reads weights. A resume under MXFP8 gives the optimizer no sign of that."""

    @wraps(bridges_train)
    def train(forward_step_func: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        optimizer = _muon_of(model)
        if optimizer is not None and optimizer.config.use_layer_wise_distributed_optimizer:
            optimizer.overlaps_gather = True
        return bridges_train(forward_step_func, model, *args, **kwargs)

    return train


def _params_norm_wrapper(bridges_norm: Callable[..., float]) -> Callable[..., float]:
    """Bridge finds no `main_param`, and would read weights whose gather has not started."""

    @wraps(bridges_norm)
    def calc_params_l2_norm(model: Any, *args: Any, **kwargs: Any) -> float:
        optimizer = _muon_of(model)
        if optimizer is not None:
            if model == optimizer.model_chunks and not kwargs.get("force_create_fp32_copy"):
                return float(optimizer.parameter_norm())
            optimizer.finish_weight_sync()
        return bridges_norm(model, *args, **kwargs)

    return calc_params_l2_norm
