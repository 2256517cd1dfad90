"""The seam in Megatron's optimizer factory."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any

import megatron.core.optimizer

from mindspeed_muon.config import config_from
from mindspeed_muon.mcore import build_optimizer
from mindspeed_muon.plugin.arguments import is_selected


def muon_factory(host_factory: Callable[..., Any], current_args: Callable[[], object]) -> Callable[..., Any]:
    @wraps(host_factory)
    def get_megatron_optimizer(config: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_selected(config):
            return host_factory(config, *args, **kwargs)
        return _build(current_args(), config, *args, **kwargs)

    return get_megatron_optimizer


def _build(
    args: object,
    config: Any,
    model_chunks: Any,
    no_weight_decay_cond: Any = None,
    scale_lr_cond: Any = None,
    lr_mult: float = 1.0,
    use_gloo_process_groups: bool = True,  # Muon never uses them
) -> Any:
    muon = config_from(args, config)
    if config.optimizer == "dist_muon":
        muon = replace(muon, layer_wise=True)
    conditions = {"no_weight_decay_cond": no_weight_decay_cond, "scale_lr_cond": scale_lr_cond}
    return build_optimizer(config, model_chunks, muon, lr_mult=lr_mult, **conditions)


def get_megatron_muon_optimizer(
    config: Any, *args: Any, layer_wise_distributed_optimizer: bool = False, **kwargs: Any
) -> Any:
    """The entry point that later Megatron releases have. It takes the arguments of `get_megatron_optimizer`."""
    config = copy.copy(config)
    if layer_wise_distributed_optimizer:
        config.optimizer = "dist_muon"
    elif not is_selected(config):
        config.optimizer = "muon"
    return megatron.core.optimizer.get_megatron_optimizer(config, *args, **kwargs)
