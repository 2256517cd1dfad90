"""The seams in Megatron's training loop."""

import importlib
import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

from mindspeed_muon.mcore.build import optimizer_of
from mindspeed_muon.mcore.optimizer import MuonOptimizer


def should_disable_forward_pre_hook_wrapper(host: Callable[[Any], bool]) -> Callable[[Any], bool]:
    """Megatron completes the weights, before it evaluates, saves or exits, by removing the forward hooks."""

    @wraps(host)
    def should_disable_forward_pre_hook(args: Any) -> bool:
        if getattr(args, "use_layer_wise_distributed_optimizer", False):
            return bool(args.overlap_param_gather)
        return host(args)

    return should_disable_forward_pre_hook


def calc_params_l2_norm_wrapper(host: Callable[..., float]) -> Callable[..., float]:
    @wraps(host)
    def calc_params_l2_norm(model: Any, force_create_fp32_copy: bool = False) -> float:
        chunks = model if isinstance(model, list) else [model]
        optimizer = optimizer_of(chunks[0])
        if optimizer is not None:
            if chunks == optimizer.model_chunks and not force_create_fp32_copy:
                return optimizer.parameter_norm()
            optimizer.finish_weight_sync()
        return host(model, force_create_fp32_copy)

    return calc_params_l2_norm


def train_step_wrapper(host: Callable[..., Any]) -> Callable[..., Any]:
    """Sends the metrics of a logged step to Megatron's writers, which exist on the last rank only."""
    signature = inspect.signature(host)

    @wraps(host)
    def train_step(*args: Any, **kwargs: Any) -> Any:
        result = host(*args, **kwargs)
        optimizer = signature.bind(*args, **kwargs).arguments["optimizer"]
        if isinstance(optimizer, MuonOptimizer) and optimizer.metrics:
            variables = importlib.import_module("megatron.training.global_vars")
            iteration = variables.get_args().curr_iteration + 1
            if tensorboard := variables.get_tensorboard_writer():
                for name, value in optimizer.metrics.items():
                    tensorboard.add_scalar(name, value, iteration)
            if wandb := variables.get_wandb_writer():
                wandb.log(optimizer.metrics, iteration)
        return result

    return train_step
