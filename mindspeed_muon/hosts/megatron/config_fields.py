"""Muon's settings as fields of `OptimizerConfig`, for programs that have no Megatron command line."""

import dataclasses
from collections.abc import Callable
from functools import wraps
from typing import Any

from mindspeed_muon.config.of_host import HOST_DEFAULTS
from mindspeed_muon.config.settings import SETTINGS, MuonConfig
from mindspeed_muon.config.spelling import destination
from mindspeed_muon.hosts.megatron.settings import ALIASES, TYPED

_SETTINGS = {destination(name): getattr(MuonConfig, name) for name in SETTINGS if name != "layer_wise"}
# Validation moves two settings to names that the host ignores, and ms-swift has the old name of a third.
_OTHER_NAMES = [ALIASES[name] for name in ("layer_wise", "qk_clip", "nesterov")]
_SWITCHES = dict.fromkeys([*_OTHER_NAMES, "muon_from_adam", "muon_to_adam"], False)
_DEFAULTS = {**_SETTINGS, **_SWITCHES, TYPED: ()}


def add_fields(config_class: Any) -> None:
    """Add real fields, since frameworks pass on only those. The class changes in place: a program may hold it."""
    if missing := [name for name in _DEFAULTS if name not in config_class.__dataclass_fields__]:
        for subclass in config_class.__subclasses__():  # first, while those that inherit their fields still lack ours
            add_fields(subclass)
        specified = [(name, Any, dataclasses.field(default=_DEFAULTS[name], kw_only=True)) for name in missing]
        added = {field.name: field for field in dataclasses.fields(dataclasses.make_dataclass("Muon", specified))}
        config_class.__dataclass_fields__ = {**config_class.__dataclass_fields__, **added}
        config_class.__init__ = _taking(missing, config_class.__init__)
        for name in missing:
            setattr(config_class, name, _DEFAULTS[name])


def _taking(names: list[str], host_init: Callable[..., None]) -> Callable[..., None]:
    @wraps(host_init)
    def __init__(config: Any, *args: Any, **kwargs: Any) -> None:
        # A copy of arguments or of another config passes every field, and says itself which were chosen.
        passed = kwargs.pop(TYPED) if TYPED in kwargs else [n for n in kwargs if n in _SETTINGS or n in HOST_DEFAULTS]
        setattr(config, TYPED, (*getattr(config, TYPED, ()), *passed))
        vars(config).update({name: kwargs.pop(name) for name in names if name in kwargs})
        host_init(config, *args, **kwargs)

    return __init__
