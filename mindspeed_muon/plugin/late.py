"""Joining a project above MindSpeed that was imported first. MindSpeed's `repatch` would lose its patches."""

from collections.abc import Callable, Iterable
from typing import Any

from mindspeed_muon.config.spelling import host_flag
from mindspeed_muon.hosts.megatron.memory_flags import hide_from_mindspeed


def take_off(features: Iterable[Any], patches: Any, early_args: Any) -> None:
    """Undo what these features have patched, and nothing else. We learn that by having them register it again."""
    for feature in features:
        feature.register_patches(_Undoing(patches), early_args)
    patches.apply_patches()


class _Undoing:
    def __init__(self, patches: Any) -> None:
        self._patches = patches

    def register_patch(self, target: str, function: Callable[..., Any], **_: Any) -> None:
        if (patch := self._patches.patches_info.get(target)) is not None:
            patch.wrappers = [wrapper for wrapper in patch.wrappers if wrapper is not function]
            if patch.patch_func is function:
                patch.patch_func = None
            patch.is_applied = False


def refuse_memory_flags(early_args: Any, package: str) -> None:
    """Their patches replace the Adam that we use, and other modules have since copied them."""
    before = dict(vars(early_args))
    if hide_from_mindspeed(early_args):
        name = next(name for name, value in before.items() if value is not getattr(early_args, name))
        raise RuntimeError(
            f"{host_flag(name)}: {package} was imported before mindspeed_muon, and has already patched Megatron's "
            "optimizers for that flag; start the script with `torchrun ... -m mindspeed_muon SCRIPT`, or make "
            "`import mindspeed_muon.megatron_adaptor` its first import"
        )
