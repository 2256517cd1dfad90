"""Every place in the host that Muon patches. A patch whose name ends in `wrapper` is put around the original."""

import importlib.util
from collections.abc import Callable
from typing import Any

from mindspeed_muon.plugin import checkpointing, factory, training

_TRAINING_SEAMS: dict[str, Callable[..., Any]] = {
    "megatron.training.training.should_disable_forward_pre_hook": training.should_disable_forward_pre_hook_wrapper,
    "megatron.training.training.train_step": training.train_step_wrapper,
    "megatron.training.utils.calc_params_l2_norm": training.calc_params_l2_norm_wrapper,
    "megatron.training.checkpointing.save_checkpoint": checkpointing.save_checkpoint_wrapper,
    "megatron.training.checkpointing.load_checkpoint": checkpointing.load_checkpoint_wrapper,
    "megatron.training.checkpointing._load_base_checkpoint": checkpointing.load_base_checkpoint_wrapper,
}


def register_seams(patch_manager: Any, factory_wrapper: Callable[..., Any]) -> None:
    patch_manager.register_patch("megatron.core.optimizer.get_megatron_optimizer", factory_wrapper)
    patch_manager.register_patch(
        "megatron.core.optimizer.muon.get_megatron_muon_optimizer",
        factory.get_megatron_muon_optimizer,
        force_patch=True,
        create_dummy=True,
    )
    if importlib.util.find_spec("megatron.training"):  # the megatron-core wheel does not have it
        for target, wrapper in _TRAINING_SEAMS.items():
            patch_manager.register_patch(target, wrapper)
