"""Making a `MuonConfig` from a host's values or from another one, with a record of what the user chose."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from mindspeed_muon.config.recipes import COVERED
from mindspeed_muon.config.settings import (
    DEFAULTS,
    SETTINGS,
    UPDATE_SETTINGS,
    MuonConfig,
    added_by_recipe,
    checked,
    conflicts,
)
from mindspeed_muon.config.spelling import as_typed, flag


def configured(values: Mapping[str, Any], given: Iterable[str], will_load: bool = False) -> MuonConfig:
    """A config of these values, of which the user chose only the `given` ones. A recipe replaces the others."""
    given = frozenset(given)
    added = added_by_recipe({name: values[name] for name in given if name in values})
    return _exactly({**values, **added}, given, will_load)


def _exactly(values: Mapping[str, Any], given: frozenset[str], will_load: bool = False) -> MuonConfig:
    awaiting = {}
    if will_load:
        for name, cause, reason in conflicts(DEFAULTS | dict(values)):
            if reason.startswith("without") and cause in UPDATE_SETTINGS and cause not in given:
                awaiting[name] = values[name]
    config = MuonConfig(**{name: value for name, value in values.items() if name not in (*awaiting, "recipe")})
    recipe = checked("recipe", values.get("recipe"))  # not expanded again: `values` has its settings
    vars(config).update(recipe=recipe, _given=given, _awaiting_load=awaiting)
    return config


def adjusted(config: MuonConfig, **changes: Any) -> MuonConfig:
    """Like `dataclasses.replace`, but it keeps the record of which settings were given."""
    changed = _exactly({name: getattr(config, name) for name in SETTINGS} | changes, config.given)
    vars(changed)["_awaiting_load"] = {n: value for n, value in config.awaiting_load.items() if n not in changes}
    return changed


def with_recipes_part(message: str, config: MuonConfig) -> str:
    """A refusal may tell the user to remove a flag that they never typed."""
    for name in filter(config.is_from_recipe, COVERED):
        value, default = getattr(config, name), DEFAULTS[name]
        if value != default and re.search(rf"{flag(name)}(?![\w-])", message):
            has, undoing = as_typed(name, value), as_typed(name, default)
            message += f"\n--muon-recipe {config.recipe} has {has}; {undoing} undoes that"
    return message
