"""The feature gate. It follows MindSpeed's feature protocol, and needs no MindSpeed to do so."""

import dataclasses
import sys
import warnings
from argparse import ArgumentParser
from collections.abc import Callable
from typing import Any

from mindspeed_muon.config.spelling import flag
from mindspeed_muon.hosts.megatron import memory_flags, releases, settings
from mindspeed_muon.hosts.megatron.refusals import refuse_unsupported
from mindspeed_muon.hosts.megatron.settings import is_selected
from mindspeed_muon.notices import notify
from mindspeed_muon.plugin import environment
from mindspeed_muon.plugin.arguments import UNDONE_RECIPE, add_arguments, changed_settings, check_switches
from mindspeed_muon.plugin.frameworks import slime


class MuonOptimizerFeature:
    """Adds `--optimizer muon` to a host. It takes no arguments.

    Importing `mindspeed_muon.megatron_adaptor` installs one, so only a host with its own feature list needs to make it.
    Such a host calls `register_args`, then `pre_validate_args` and `post_validate_args` around its own validation,
    then `validate_args` and `register_patches`.

    In every hook, `args` is the host's parsed arguments. MindSpeed runs the validation hooks again on each
    `TransformerConfig`, so they may be called repeatedly, and with fields missing.
    """

    feature_name = "muon_optimizer"
    optimization_level = 0
    default_patches = True

    def __init__(self) -> None:
        self._args: object = None
        self._patch_manager: Any = None
        self._hosts_defaults: dict[str, Any] = {}
        self._has_spoken = False

    def is_need_apply(self, args: Any) -> bool:
        """Always true, because the flags must exist under every optimizer."""
        return True

    def register_args(self, parser: ArgumentParser) -> None:
        """Add the flags that `parser` lacks, and allow `muon` as its `--optimizer`."""
        self._hosts_defaults = add_arguments(parser)

    def pre_validate_args(self, args: Any) -> None:
        """Translate the host's flags into ours, and make `args` look like a run that the host accepts."""
        if not dataclasses.is_dataclass(args):
            environment.apply(args)
        if not is_selected(args):
            return
        _rewrite(args)
        if not dataclasses.is_dataclass(args):
            memory_flags.announce(memory_flags.take_over(args))
        if releases.imported() >= releases.HAS_OWN_MUON and not dataclasses.is_dataclass(args):
            notes = settings.take_over(args, self._hosts_defaults)
            if self._hosts_defaults and not self._has_spoken:
                notify("; ".join(["taking the place of Megatron's built-in Muon", *notes]))
                self._has_spoken = True
        settings.hide_from_validation(args)

    def post_validate_args(self, args: Any) -> None:
        """Undo that disguise, and switch the host's distributed optimizer off."""
        settings.reveal(args)
        if is_selected(args):
            _rewrite(args)
            settings.settle_layer_wise(args)

    def validate_args(self, args: Any) -> None:
        """Raise an error if Muon cannot run with `args`, or on this Megatron."""
        self.check_flags(args)
        if is_selected(args):
            releases.require_supported()
            if not dataclasses.is_dataclass(args):
                self._args = args
        if not dataclasses.is_dataclass(args) and (is_selected(args) or _may_meet_muons_state(args)):
            slime.reach_workers(args)

    def check_flags(self, args: Any) -> None:
        """The part of validation that needs no Megatron."""
        if not dataclasses.is_dataclass(args):
            settings.choose_for_recipe(args)
            check_switches(args)
        if is_selected(args):
            refuse_unsupported(settings.config_from(args), args)
        elif not dataclasses.is_dataclass(args):
            if recipe := vars(args).pop(UNDONE_RECIPE, None):
                notify(f"Muon is off, because --optimizer {args.optimizer} comes after --muon-recipe {recipe}")
            for name in changed_settings(args):
                if name not in self._hosts_defaults:
                    raise ValueError(f"{flag(name)} has no effect without --optimizer muon; add that, or remove it")

    def pre_register_patches(self, patch_manager: Any, args: Any) -> None:
        """Nothing has to change before Megatron is imported."""

    def register_patches(self, patch_manager: Any, args: Any) -> None:
        """Register the wrappers that this run needs with `patch_manager`, which has MindSpeed's interface."""
        self._patch_manager = patch_manager
        if is_selected(args):
            from mindspeed_muon.plugin.patches import register  # imports Megatron

            self._args = args
            register(patch_manager, self.get_megatron_optimizer_wrapper)
        elif _may_meet_muons_state(args):
            from mindspeed_muon.plugin.patches import register_way_back

            register_way_back(patch_manager)

    def adopt(self, args: Any) -> None:
        """Take up arguments that another process has parsed and validated."""
        self.register_patches(self._patch_manager, args)
        self._patch_manager.apply_patches()

    def _current_args(self) -> object:
        stored = getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_ARGS", None)
        if self._args is None and is_selected(stored) and hasattr(stored, settings.TYPED):
            self.adopt(stored)
        return self._args

    def get_megatron_optimizer_wrapper(self, host_factory: Callable[..., Any]) -> Callable[..., Any]:
        """OptimizerConfig drops the fields that it does not know, so the factory reads the arguments from here."""
        from mindspeed_muon.plugin.factory import muon_factory

        return muon_factory(host_factory, self._current_args)


def _may_meet_muons_state(args: Any) -> bool:
    return bool(getattr(args, "load", None) or getattr(args, "muon_to_adam", False))


def _rewrite(args: Any) -> None:
    settings.choose_for_recipe(args)
    if args.optimizer == "dist_muon":
        _tell(
            "--optimizer dist_muon is deprecated; it means --optimizer muon --use-distributed-optimizer",
            DeprecationWarning,
        )
        args.optimizer = "muon"
        args.use_layer_wise_distributed_optimizer = True
    if getattr(args, "overlap_param_gather_with_optimizer_step", False):
        _tell("Muon does not support --overlap-param-gather-with-optimizer-step, so it is turned off", UserWarning)
        args.overlap_param_gather_with_optimizer_step = False


def _tell(text: str, category: type[Warning]) -> None:
    """Neither case changes the update. The warnings are part of the protocol of MindSpeed's own Muon feature."""
    notify(text)
    warnings.warn(text, category, stacklevel=4)
