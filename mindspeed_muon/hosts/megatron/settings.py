"""Reading Muon's settings from a host's arguments and configs, and hiding them from the host's own Muon."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from mindspeed_muon.config.of_host import HOST_DEFAULTS
from mindspeed_muon.config.recipes import COVERED
from mindspeed_muon.config.resolving import configured
from mindspeed_muon.config.settings import SETTINGS, MuonConfig
from mindspeed_muon.config.spelling import as_typed, destination, flag
from mindspeed_muon.hosts.megatron import memory_flags, releases

OPTIMIZER_NAMES = ("muon", "dist_muon")
RECIPE = destination("recipe")
TYPED = "muon_typed"  # lists the attributes of arguments or of a config that were set explicitly
_HOSTS_TP_MODE = "muon_hosts_tp_mode"

# Further attributes that switch a setting on. The first two are ours: a host would act on the usual name.
ALIASES = {
    "layer_wise": "muon_layer_wise",
    "qk_clip": "muon_qk_clip",
    "nesterov": "muon_use_nesterov",
    "split_per_head": "muon_split_qkv_per_head",
    "split_mla": "muon_split_mla_qkv",
}
_SAME_UPDATE_AS_DUPLICATED = ("auto", "layer_sharded")
# These tune the host's own Muon and leave its update as it is: each with its default, and what we do in its place.
_HOSTS_TUNING = {
    "muon_ns_batch_size": (1, "--muon-ns-batch-size becomes batches of --muon-scratch-mb"),
    "muon_concurrent_groups": (True, "--muon-no-concurrent-groups is how our groups always run"),
    "use_layer_wise_param_layout": (True, "--no-use-layer-wise-param-layout becomes our layout of the buckets"),
    "layer_wise_param_layout": ("padded", "--layer-wise-param-layout becomes our layout of the buckets"),
}
_ACTS_ON_LAYER_WISE = 18
_HIDDEN = "muon_hidden_from_validation"


def is_selected(args: object) -> bool:
    return getattr(args, "optimizer", None) in OPTIMIZER_NAMES or bool(getattr(args, RECIPE, None))


def choose_for_recipe(args: Any) -> None:
    """A recipe takes the place of Adam even where that is named, so that a script needs no other change."""
    if not getattr(args, RECIPE, None):
        return
    if (named := getattr(args, "optimizer", None) or "adam") not in ("adam", *OPTIMIZER_NAMES):
        raise ValueError(f"--muon-recipe takes the place of Adam only, and this is --optimizer {named}; remove one")
    args.optimizer = "muon" if named == "adam" else named


def is_layer_wise(args: object) -> bool:
    switches = ("use_distributed_optimizer", destination("layer_wise"), ALIASES["layer_wise"], RECIPE)
    return getattr(args, "optimizer", None) == "dist_muon" or any(getattr(args, name, False) for name in switches)


def config_from(*sources: object) -> MuonConfig:
    """Read the settings off Megatron's `args` and configs. What was chosen in one of them wins over any default."""
    values: dict[str, Any] = {}
    given = set()
    for source in sources:
        for name, value in settings_in(source):
            if name in values and value == values[name]:  # as a config has, that was made from the arguments
                continue
            is_changed = value != _default_of(source, name)
            if name in given and is_changed and name != "layer_wise":
                raise ValueError(
                    f"{flag(name)} is given twice, as {values[name]!r} and as {value!r}: by flags, or by a flag "
                    "and the OptimizerConfig, where a framework may have put its own default; make them agree"
                )
            if name not in given:
                values[name] = value
            if is_changed or _is_typed(name, source, sources):
                given.add(name)
    if "num_ns_steps" not in given:
        values.pop("num_ns_steps", None)  # it follows the table
    return configured({**values, "layer_wise": any(map(is_layer_wise, sources))}, given, any(map(_resumes, sources)))


def _is_typed(name: str, source: object, sources: Sequence[object]) -> bool:
    """For a value at its default. Frameworks pass all their defaults to a config, as if the user had chosen them.

    There they must not undo what a flag implies, nor set the size of a step, which would be five times AdamW's.
    """
    if dataclasses.is_dataclass(source):
        flags = {typed for each in sources if not dataclasses.is_dataclass(each) for typed in getattr(each, TYPED, ())}
        follows_table = name == "num_ns_steps" and destination("coefficient_type") in flags
        if follows_table or (name in COVERED and RECIPE in flags) or name in ("extra_scale_factor", "scale_mode"):
            return False
    return destination(name) in getattr(source, TYPED, ())


def _resumes(args: object) -> bool:
    starts_afresh = getattr(args, "finetune", False) or getattr(args, "no_load_optim", False)
    return bool(getattr(args, "load", None)) and not starts_afresh


def untyped_host_settings(args: object, config: object) -> list[str]:
    """The host's settings that the user did not give. Empty if nothing recorded which were given."""
    sources = (args, config) if hasattr(args, "clip_grad") else (config, args)  # a flag file has none of these
    lists = [getattr(source, TYPED) for source in sources if hasattr(source, TYPED)]
    untouched = [name for name, default in HOST_DEFAULTS.items() if getattr(config, name, default) == default]
    return [name for name in untouched if lists and name not in lists[0]]


def require_typed_for_adam(args: object, saved: Mapping[str, Any]) -> None:
    """Under --muon-to-adam. The host's Adam is built before the load, and inherits none of these."""
    untyped = [name for name in untyped_host_settings(args, args) if name in saved]
    if words := [as_typed(name, saved[name]) for name in untyped if saved[name] != HOST_DEFAULTS[name]]:
        raise ValueError(
            f"--muon-to-adam: the run had {' '.join(words)}, which Adam does not take from a checkpoint; "
            "type that, or other values"
        )


def _default_of(source: object, name: str) -> Any:
    if name == "tp_mode" and hasattr(source, _HOSTS_TP_MODE):
        return getattr(source, _HOSTS_TP_MODE)
    return getattr(type(source), destination(name), getattr(MuonConfig, name))


def require_agreement(muon: MuonConfig, config: object) -> None:
    """A setting that was made on the host's config must not be silently overridden by a MuonConfig."""
    for name, value in settings_in(config):
        ours = muon.awaiting_load.get(name, getattr(muon, name))
        if value != _default_of(config, name) and name != "layer_wise" and value != ours:
            raise ValueError(f"{name} is {value!r} in the OptimizerConfig and {ours!r} in the MuonConfig")


def settings_in(source: object) -> Iterator[tuple[str, Any]]:
    for name in SETTINGS:
        if getattr(source, ALIASES.get(name, ""), False):
            yield name, True
        elif hasattr(source, destination(name)):
            value = getattr(source, destination(name))
            value = tuple(value) if isinstance(value, list) else value
            yield name, "duplicated" if name == "tp_mode" and value in _SAME_UPDATE_AS_DUPLICATED else value
    for settings in memory_flags.translate(source).values():
        yield from settings.items()


def take_over(args: Any, hosts_defaults: Mapping[str, Any]) -> list[str]:
    """Before validation, on a host with a Muon of its own. Returns what a user of that Muon should be told."""
    notes, typed = [], getattr(args, TYPED, ())
    for name, default in hosts_defaults.items():
        ours = getattr(MuonConfig, name)
        if name == "tp_mode":  # it stays: ours would make the update depend on the TP size, where the host's does not
            setattr(args, _HOSTS_TP_MODE, default)
        elif default != ours and getattr(args, destination(name), ours) == default and destination(name) not in typed:
            setattr(args, destination(name), ours)
            notes.append(f"{flag(name)} is {ours}, not its default of {default}")
    if getattr(args, "muon_tp_mode", None) in _SAME_UPDATE_AS_DUPLICATED:
        notes.append(f"--muon-tp-mode {args.muon_tp_mode} becomes duplicated")
        args.muon_tp_mode = "duplicated"
    for name, (default, note) in _HOSTS_TUNING.items():
        if getattr(args, name, default) != default:
            setattr(args, name, default)
            notes.append(note)
    if getattr(args, "qk_clip", False):  # or the host would clip a second time
        args.qk_clip, args.muon_qk_clip = False, True
        notes.append("--qk-clip is ours, and --muon-log-interval logs the largest logit")
    if getattr(args, "position_embedding_type", None) == "learned_absolute":
        notes.append("position embeddings take the scalar rule, unless --muon-include names them")
    if getattr(args, "multi_latent_attention", False) and getattr(args, ALIASES["split_per_head"], False):
        notes.append("--muon-split-qkv-per-head splits MLA's up-projections too")
    return notes


def hide_from_validation(args: Any) -> None:
    """The host's checks must see its distributed Adam: they allow overlap with nothing else."""
    if is_layer_wise(args):
        args.use_distributed_optimizer = True
    if releases.imported() >= releases.HAS_OWN_MUON and not dataclasses.is_dataclass(args):
        setattr(args, ALIASES["layer_wise"], is_layer_wise(args))
        args.optimizer, args.use_layer_wise_distributed_optimizer = "adam", False
        setattr(args, _HIDDEN, True)


def reveal(args: Any) -> None:
    if vars(args).pop(_HIDDEN, False):
        args.optimizer = "muon"


def print_args_wrapper(host_print: Callable[..., None]) -> Callable[..., None]:
    """The host prints its table of arguments while it validates them."""

    def print_args(title: str, args: Any, *rest: Any, **kwargs: Any) -> None:
        shown = copy.copy(args)
        reveal(shown)
        host_print(title, shown, *rest, **kwargs)

    return print_args


def settle_layer_wise(args: Any) -> None:
    """After validation, switch the host's distributed optimizer off, and put our switch where the host ignores it."""
    layer_wise = is_layer_wise(args)
    args.use_distributed_optimizer = args.use_layer_wise_distributed_optimizer = False
    hidden = releases.imported() >= _ACTS_ON_LAYER_WISE
    setattr(args, ALIASES["layer_wise"] if hidden else destination("layer_wise"), layer_wise)
