"""A resume keeps its update: a setting that shapes it comes from the checkpoint, unless the user has given it."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

from mindspeed_muon.config.of_host import ADAM_DEFAULTS, HOST_DEFAULTS
from mindspeed_muon.config.recipes import COVERED, RECIPES
from mindspeed_muon.config.resolving import adjusted
from mindspeed_muon.config.settings import ADAMW_RMS, DEFAULTS, STEP_SIZE, UPDATE_SETTINGS, MuonConfig, conflicts
from mindspeed_muon.config.spelling import as_typed, flag
from mindspeed_muon.core.agreement import gather
from mindspeed_muon.core.orthogonalize.coefficients import usual_steps
from mindspeed_muon.core.rules.muon import MOMENTUM
from mindspeed_muon.mcore.checkpoint.header import CheckpointError, settings_of
from mindspeed_muon.mcore.routing.router import matrices_key
from mindspeed_muon.mcore.shards import RankState
from mindspeed_muon.notices import notify

if TYPE_CHECKING:
    from mindspeed_muon.mcore.optimizer import MuonOptimizer

_ASKED_FOR = ("declared", flag("include"), flag("exclude"))  # the reasons for a rule that are not the router's own


def inherit(optimizer: "MuonOptimizer", header: Mapping[str, Any]) -> None:
    """On all ranks, before the state is read: build the optimizer again if the checkpoint's settings differ."""
    owned, saved = optimizer.owned, _saved_settings(header)
    values = _inherited_values(owned, saved, header.get("recipe"))
    values["recipe"] = owned.config.recipe or header.get("recipe")
    unused = ADAM_DEFAULTS if values["scalar_optimizer"] == "lion" else ()
    of_host = {name: saved[name] for name in optimizer.untyped_host_settings if name in saved and name not in unused}
    changed = _differing(values | of_host, settings_of(owned))
    kept_rules = owned.kept_rules | header.get("kept_rules", {})
    if not changed and kept_rules == owned.kept_rules and values["recipe"] == owned.config.recipe:
        return
    inherited = {name: (values | of_host)[name] for name in changed if name not in owned.config.given}
    words = " ".join(as_typed(name, value) for name, value in inherited.items())
    _set_on_host(optimizer, of_host)
    try:
        optimizer.rebuild(adjusted(owned.config, **values), kept_rules)
    except ValueError as error:
        _set_on_host(optimizer, owned.host_settings)
        if not words:
            raise
        undoing = " ".join(as_typed(name, (DEFAULTS | HOST_DEFAULTS)[name]) for name in inherited)
        raise CheckpointError(
            f"the checkpoint was saved with {words}, which a resume keeps unless you type otherwise ({undoing}). "
            f"Here: {error}"
        ) from error
    if words:
        notify(f"from the checkpoint: {words}")


def _set_on_host(optimizer: "MuonOptimizer", values: Mapping[str, Any]) -> None:
    """Set them in the host's config, and in its arguments, which it logs and saves."""
    for holder in (optimizer.config, optimizer.command_line):
        for name, value in values.items():
            if hasattr(holder, name):
                setattr(holder, name, value)


def keep_saved_rules(optimizer: "MuonOptimizer", header: Mapping[str, Any], parameters: Mapping[str, Any]) -> None:
    """On all ranks, once the state is read. Another release, or another Muon, may have given a weight another rule.

    It keeps that one, unless a flag or a declaration asks for the change.
    """
    owned, saved, found = optimizer.owned, _saved_settings(header), {}
    for parameter in owned.trainable:
        name, shards = parameter.placed.global_name, parameters.get(parameter.spec.name)
        was_named = any(fnmatchcase(name, pattern) for pattern in (*saved["include"], *saved["exclude"]))
        if shards and parameter.reason not in _ASKED_FOR and not was_named:
            was_matrix = MOMENTUM in shards[0]["tensors"]
            if was_matrix != bool(parameter.spec.blocks):
                found[name] = was_matrix
        # Before version 3, a weight's `qkv_layout` and the order that its module shows were not read.
        if shards and header["version"] < 3 and MOMENTUM in shards[0]["tensors"] and parameter.depends_on_declarations:
            found[matrices_key(name)] = True
    if kept := {name: was_matrix for each in gather(found) for name, was_matrix in each.items()}:
        optimizer.rebuild(owned.config, owned.kept_rules | kept)
        notify(f"these keep the rule that they were saved under, unlike in a new run: {' '.join(sorted(kept))}")


def tell_changes(owned: RankState, header: Mapping[str, Any]) -> None:
    saved, current = _saved_settings(header), settings_of(owned)
    names = [name for name in _differing(saved, current) if name != "tp_mode"]
    changes = [f"{as_typed(name, current[name])} in place of {as_typed(name, saved[name])}" for name in names]
    if _shards(saved) != _shards(current):
        changes.append(f"--muon-tp-mode {_describe_tp(current)} in place of {_describe_tp(saved)}")
    if changes:
        notify(f"this resume changes the update rule: {'; '.join(changes)}")


def _saved_settings(header: Mapping[str, Any]) -> dict[str, Any]:
    """The saved settings in this release's terms. A setting that the writer did not have gets its default."""
    saved: dict[str, Any] = DEFAULTS | header["settings"]
    if saved["match_adamw_rms"] and saved["extra_scale_factor"] != 1:  # versions 1 and 2 multiplied the two
        saved.update(match_adamw_rms=False, extra_scale_factor=saved["extra_scale_factor"] * ADAMW_RMS)
    return saved


def _chosen_values(own: MuonConfig, saved: Mapping[str, Any], saved_recipe: str | None) -> dict[str, Any]:
    """What wins over the checkpoint. The run's own recipe does not, since a later release may have changed it."""
    chosen, has_own_scale = set(own.given), not own.given.isdisjoint(STEP_SIZE)
    if own.recipe not in (None, saved_recipe):
        chosen |= {*COVERED, "lr", "weight_decay"}  # a recipe takes AdamW's, and these were tuned for another scale
    if own.recipe and has_own_scale:
        chosen |= {*STEP_SIZE}
    of_recipe = {}
    if "variant" in chosen and (own.variant == "hyperball") != (saved["variant"] == "hyperball"):
        chosen |= {"lr", *STEP_SIZE}  # its rate is a share of a norm, so no other rule's size of step carries over
        if saved_recipe and not own.recipe and own.variant != "hyperball" and not has_own_scale:
            of_recipe = {name: RECIPES[saved_recipe][name] for name in STEP_SIZE}
    return {name: getattr(own, name) for name in UPDATE_SETTINGS if name in chosen} | of_recipe | {**own.awaiting_load}


def _inherited_values(owned: RankState, saved: Mapping[str, Any], saved_recipe: str | None) -> dict[str, Any]:
    own = owned.config
    given = _chosen_values(own, saved, saved_recipe)
    values = {name: saved[name] for name in UPDATE_SETTINGS} | given
    if values["coefficient_type"] != saved["coefficient_type"] and "num_ns_steps" not in given:
        values["num_ns_steps"] = usual_steps(values["coefficient_type"])
    if "tp_mode" not in given and _shards(saved) == (1, 1) and _shards(settings_of(owned) | values) != (1, 1):
        values["tp_mode"] = "duplicated"  # `blockwise` was saved without TP, where it took whole matrices
    for name, _, _ in list(conflicts(vars(own) | values)):
        if name not in given:
            values[name] = DEFAULTS[name]
    return values


def _differing(some: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    return [name for name in (*UPDATE_SETTINGS, *HOST_DEFAULTS) if name in some and some[name] != current[name]]


def _shards(settings: Mapping[str, Any]) -> tuple[int, int]:
    """Into how many pieces a dense and an expert matrix are cut before they are orthogonalised."""
    return (settings["tp_size"], settings["expert_tp_size"]) if settings["tp_mode"] == "blockwise" else (1, 1)


def _describe_tp(settings: Mapping[str, Any]) -> str:
    return f"{settings['tp_mode']} at TP={settings['tp_size']} and expert-TP={settings['expert_tp_size']}"
