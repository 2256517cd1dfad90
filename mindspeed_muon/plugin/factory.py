"""The wrapper on Megatron's optimizer factory."""

import copy
import importlib
from argparse import Namespace
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from mindspeed_muon import hosts
from mindspeed_muon.config.resolving import adjusted
from mindspeed_muon.config.settings import STEP_SIZE, MuonConfig
from mindspeed_muon.config.spelling import host_flag
from mindspeed_muon.hosts.megatron import memory_flags
from mindspeed_muon.hosts.megatron.config_fields import add_fields
from mindspeed_muon.hosts.megatron.settings import (
    RECIPE,
    choose_for_recipe,
    config_from,
    is_selected,
    untyped_host_settings,
)
from mindspeed_muon.plugin import environment
from mindspeed_muon.plugin.frameworks import bridge, swift

_IS_OURS = "builds_muon"


def register(patch_manager: Any, factory_wrapper: Callable[..., Any]) -> None:
    bridge.join_when_imported()
    swift.join_when_imported()
    patch_manager.register_patch("megatron.core.optimizer.get_megatron_optimizer", factory_wrapper)
    patch_manager.register_patch(
        "megatron.core.optimizer.muon.get_megatron_muon_optimizer",
        get_megatron_muon_optimizer,
        force_patch=True,
        create_dummy=True,
    )
    patch_manager.register_patch(memory_flags.config_check(), memory_flags.config_check_wrapper)


def serve_configs(patch_manager: Any, factory_wrapper: Callable[..., Any]) -> None:
    """With no --optimizer on the command line, the program may choose Muon in an OptimizerConfig of its own."""
    add_fields(importlib.import_module("megatron.core.optimizer").OptimizerConfig)
    register(patch_manager, factory_wrapper)
    patch_manager.apply_patches()


def muon_factory(host_factory: Callable[..., Any], current_args: Callable[[], object]) -> Callable[..., Any]:
    if hasattr(host_factory, _IS_OURS):  # MindSpeed's manager wraps again each time that a patch is registered
        return host_factory

    @wraps(host_factory)
    def get_megatron_optimizer(config: Any, *args: Any, **kwargs: Any) -> Any:
        options = copy.copy(current_args()) or Namespace()
        environment.apply(options)
        if (chosen := getattr(environment.read(), "optimizer", None)) and config.optimizer == "adam":
            config = copy.copy(config)
            config.optimizer = chosen
        if not is_selected(config):
            return _another_optimizer(host_factory(config, *args, **kwargs), options, config)
        if getattr(config, RECIPE, None):
            config = copy.copy(config)
            choose_for_recipe(config)
        host = hosts.current()
        # In a program with its own loop, no validation has announced the memory flags.
        memory_flags.announce([n for each in (options, config) for n in memory_flags.take_over(copy.copy(each))])
        named = dict(zip(host.factory_arguments[: len(args)], args, strict=True)) | kwargs
        muon, from_adam = config_from(options, config), _is_on("muon_from_adam", options, config)
        if _is_on("muon_to_adam", options, config):
            raise ValueError("--muon-to-adam has no effect without --optimizer adam; choose that, or remove it")
        if from_adam and not muon.recipe:
            muon = _with_adams_step_size(muon, named["model_chunks"][0].config)
        optimizer = host.build_optimizer(config, muon=muon, **named)

        def new_hosts_adam(distributed: bool) -> Any:
            given = host.arguments_for_adam(config, named)
            by_position = list(given.values())[: len(args)]  # a host's wrapper may have other names for these
            return host_factory(_for_adam(config, distributed), *by_position, **{name: given[name] for name in kwargs})

        optimizer.new_hosts_adam = new_hosts_adam
        optimizer.command_line = current_args() or options  # not a copy: a resume puts what it inherits there
        optimizer.untyped_host_settings = untyped_host_settings(options, config)
        optimizer.from_adam, optimizer.prints_metrics = from_adam, True
        if not getattr(options, "load", None):
            optimizer.report()
        return optimizer

    vars(get_megatron_optimizer)[_IS_OURS] = True
    return get_megatron_optimizer


def _is_on(name: str, *sources: object) -> bool:
    return any(getattr(source, name, False) for source in sources)


def _another_optimizer(optimizer: Any, options: object, config: Any) -> Any:
    """Our settings must not be given in vain, and a checkpoint of Muon must be recognised."""
    in_file = environment.read()
    if unused := sorted(vars(in_file).keys() - {"muon_to_adam"}):
        raise ValueError(
            f"{environment.VARIABLE}: {host_flag(unused[0])} has no effect on an optimizer whose config says "
            f"{config.optimizer}; add --optimizer muon to the file, or give Muon's settings in each config"
        )
    loads = importlib.import_module("mindspeed_muon.hosts.megatron.sharded_loads")
    loads.watch()
    if _is_on("muon_to_adam", options, config, in_file):
        loads.switch_to(optimizer)
    return optimizer


def _with_adams_step_size(muon: MuonConfig, model_config: Any) -> MuonConfig:
    """Keep Adam's step size unless a scale is given. Under muP, Adam's matrices had a rate of their own."""
    if getattr(model_config, "use_mup", False) and "mup_rate" not in muon.given:
        muon = adjusted(muon, mup_rate=True)
    has_own_scale = muon.given.intersection(STEP_SIZE) and not muon.match_adamw_rms
    if muon.variant == "hyperball" or "lr" in muon.given or has_own_scale:
        return muon
    return adjusted(muon, match_adamw_rms=True)


def _for_adam(config: Any, distributed: bool) -> Any:
    config = copy.copy(config)
    memory_flags.take_over(config)
    config.optimizer, config.use_distributed_optimizer = "adam", distributed
    config.use_layer_wise_distributed_optimizer, config.muon_recipe = False, None
    config.main_grads_dtype = torch.float32  # only a precision-aware Adam allows another, and this one never steps
    config.layer_wise_param_layout = "padded"  # from 0.21 an Adam refuses any other, and Megatron-Bridge sets one
    return config


def get_megatron_muon_optimizer(
    config: Any, *args: Any, layer_wise_distributed_optimizer: bool = False, **kwargs: Any
) -> Any:
    """The entry point of Megatron's own Muon. It takes the arguments of `get_megatron_optimizer`."""
    if len(args) > 3 and isinstance(args[3], bool):  # where Megatron's has the switch
        layer_wise_distributed_optimizer, args = args[3], (*args[:3], *args[4:])
    config = copy.copy(config)
    if layer_wise_distributed_optimizer:
        config.optimizer = "dist_muon"
    elif not is_selected(config):
        config.optimizer = "muon"
    return importlib.import_module("megatron.core.optimizer").get_megatron_optimizer(config, *args, **kwargs)
