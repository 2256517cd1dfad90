"""The feature gate. It follows MindSpeed's feature protocol, and needs no MindSpeed to do so."""

import dataclasses
import warnings
from argparse import ArgumentParser
from collections.abc import Callable
from typing import Any

from mindspeed_muon.config import config_from, flag
from mindspeed_muon.host_options import refuse_mindspeed_llm, refuse_unsupported
from mindspeed_muon.host_version import require_supported_megatron
from mindspeed_muon.plugin.arguments import add_arguments, changed_fields, is_selected


def _is_layer_wise(args: Any) -> bool:
    switches = ("use_distributed_optimizer", "use_layer_wise_distributed_optimizer")
    return args.optimizer == "dist_muon" or any(getattr(args, name, False) for name in switches)


class MuonOptimizerFeature:
    """MindSpeed runs the validation hooks again on each TransformerConfig, so they are idempotent and tolerant."""

    feature_name = "muon_optimizer"
    optimization_level = 0
    default_patches = True

    def __init__(self) -> None:
        self._args: object = None
        self._host_fields: list[str] = []

    def is_need_apply(self, args: Any) -> bool:
        return True

    def register_args(self, parser: ArgumentParser) -> None:
        self._host_fields = add_arguments(parser)

    def pre_validate_args(self, args: Any) -> None:
        """Megatron allows overlap only with its distributed optimizer, so that is what its checks must see."""
        if is_selected(args):
            _rewrite(args)
            if getattr(args, "use_layer_wise_distributed_optimizer", False):
                args.use_distributed_optimizer = True

    def post_validate_args(self, args: Any) -> None:
        if is_selected(args):
            _rewrite(args)
            args.use_layer_wise_distributed_optimizer = _is_layer_wise(args)
            args.use_distributed_optimizer = False

    def validate_args(self, args: Any) -> None:
        self.check_flags(args)
        if is_selected(args):
            require_supported_megatron()
            refuse_mindspeed_llm()
            if not dataclasses.is_dataclass(args):
                self._args = args

    def check_flags(self, args: Any) -> None:
        """The part of validation that needs no Megatron."""
        if is_selected(args):
            refuse_unsupported(dataclasses.replace(config_from(args), layer_wise=_is_layer_wise(args)), args)
        elif not dataclasses.is_dataclass(args):
            for field in changed_fields(args):
                if field not in self._host_fields:
                    raise ValueError(f"{flag(field)} has no effect without --optimizer muon; add that, or remove it")

    def pre_register_patches(self, patch_manager: Any, args: Any) -> None:
        """Nothing has to change before Megatron is imported."""

    def register_patches(self, patch_manager: Any, args: Any) -> None:
        if not is_selected(args):
            return
        from mindspeed_muon.plugin.seams import register_seams  # imports Megatron

        self._args = args
        register_seams(patch_manager, self.get_megatron_optimizer_wrapper)

    def get_megatron_optimizer_wrapper(self, host_factory: Callable[..., Any]) -> Callable[..., Any]:
        """OptimizerConfig drops the fields that it does not know, so the factory reads the arguments from here."""
        from mindspeed_muon.plugin.factory import muon_factory

        return muon_factory(host_factory, lambda: self._args)


def _rewrite(args: Any) -> None:
    if args.optimizer == "dist_muon":
        warnings.warn(
            "--optimizer dist_muon is deprecated; use --optimizer muon --use-distributed-optimizer",
            DeprecationWarning,
            stacklevel=3,
        )
        args.optimizer = "muon"
        args.use_layer_wise_distributed_optimizer = True
    if getattr(args, "overlap_param_gather_with_optimizer_step", False):
        warnings.warn(
            "Muon does not support --overlap-param-gather-with-optimizer-step, so it is turned off",
            UserWarning,
            stacklevel=3,
        )
        args.overlap_param_gather_with_optimizer_step = False
