"""Joining MindSpeed-MM. It uses MindSpeed's adaptor, and has a validation, a loop and a Muon of its own."""

import dataclasses
import importlib
import inspect
import sys
from argparse import ArgumentParser
from collections.abc import Callable, Mapping
from functools import wraps
from types import MappingProxyType
from typing import Any

from mindspeed_muon import hosts
from mindspeed_muon.config.spelling import as_typed
from mindspeed_muon.hosts.megatron.settings import is_selected
from mindspeed_muon.hosts.mindspeed_mm import flags
from mindspeed_muon.hosts.mindspeed_mm.refusals import refused_features
from mindspeed_muon.notices import notify
from mindspeed_muon.patching import mix_in, replace_everywhere
from mindspeed_muon.plugin.feature import MuonOptimizerFeature
from mindspeed_muon.plugin.first_import import once_imported

_LORA = "mindspeed_mm.tasks.finetune.lora.lora_patch"


def join_when_imported(feature: MuonOptimizerFeature) -> None:
    if _LORA in sys.modules:
        _renew_lora_patches(sys.modules[_LORA])
    once_imported(hosts.MM_ADAPTOR, lambda _: mix_in(feature, _UnderMM))
    once_imported("mindspeed_mm.training", _wrap_loop)


class _UnderMM(MuonOptimizerFeature):
    _its_defaults: Mapping[str, Any] = MappingProxyType({})
    _is_hidden = False

    def register_args(self, parser: ArgumentParser) -> None:
        super().register_args(parser)
        self._its_defaults = {**self._its_defaults, **flags.without_defaults(parser)}

    def pre_validate_args(self, args: Any) -> None:
        super().pre_validate_args(args)
        if dataclasses.is_dataclass(args):
            return
        if is_selected(args):
            flags.take_over(args)
            args.align_param_gather = False  # its loop would call a method that no optimizer of Megatron's has
            args.optimizer, self._is_hidden = "adam", True  # it refuses Muon with the distributed optimizer
        else:
            vars(args).update({name: value for name, value in self._its_defaults.items() if vars(args)[name] is None})

    def post_validate_args(self, args: Any) -> None:
        if self._is_hidden and not dataclasses.is_dataclass(args):
            args.optimizer, self._is_hidden = "muon", False
        super().post_validate_args(args)

    def validate_args(self, args: Any) -> None:
        if dataclasses.is_dataclass(args) or not is_selected(args):
            super().validate_args(args)
            return
        causes = list(refused_features(args))
        try:
            super().validate_args(args)
        except (ValueError, AssertionError) as error:
            raise type(error)("\n".join([str(error), *causes])) from None
        if causes:
            raise ValueError("\n".join(causes))
        its_own = " ".join(as_typed(name, value) for name, value in flags.FIXED.items())
        notify(f"taking the place of MindSpeed-MM's built-in Muon, whose update also has {its_own}")


def _wrap_loop(loop: Any) -> None:
    from mindspeed_muon.plugin.training import train_step_wrapper  # imports Megatron

    loop.train_step = train_step_wrapper(loop.train_step)
    replace_everywhere("train", loop.train, _train_wrapper(loop.train))


def _train_wrapper(host_train: Callable[..., Any]) -> Callable[..., Any]:
    """Its loop never completes an overlapped gather. A save does, so what is left is the loop's end."""
    from mindspeed_muon.plugin.calls import Call  # imports Megatron

    @wraps(host_train)
    def train(*args: Any, **kwargs: Any) -> Any:
        call = Call(host_train, args, kwargs)
        if call.optimizer is None:
            return call.run()
        call.optimizer.overlaps_gather = not call.argument(8, "call_backs")  # they read the weights after each step
        result = call.run()
        call.optimizer.overlaps_gather = False
        call.optimizer.finish_weight_sync()
        return result

    return train


def _renew_lora_patches(lora: Any) -> None:
    """MindSpeed-MM came first, and wrapped the load as it was then, unknown to MindSpeed's manager."""
    checkpointing: Any = importlib.import_module("megatron.training.checkpointing")
    training: Any = importlib.import_module("megatron.training.training")
    training.load_checkpoint = lora.load_checkpoint_wrapper(checkpointing.load_checkpoint)

    def is_its(function: Any) -> bool:
        return function.__globals__ is vars(lora)

    if not is_its(inspect.unwrap(checkpointing._load_base_checkpoint, stop=is_its)):
        checkpointing._load_base_checkpoint = lora._load_base_checkpoint_wrapper(checkpointing._load_base_checkpoint)
