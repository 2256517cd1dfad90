"""The command-line flags. Their defaults, choices and help come from MuonConfig."""

from argparse import SUPPRESS, Action, ArgumentParser, Namespace
from collections.abc import Callable
from typing import Any

from mindspeed_muon.config.of_host import HOST_DEFAULTS
from mindspeed_muon.config.settings import CHOICES, SETTINGS, UPDATE_SETTINGS, MuonConfig
from mindspeed_muon.config.spelling import destination, flag, host_flag, off_flag
from mindspeed_muon.hosts.megatron.settings import OPTIMIZER_NAMES, RECIPE, TYPED
from mindspeed_muon.patching import mix_in

_HELP = {name: about["help"] for name, about in SETTINGS.items() if about["help"]}
UNDONE_RECIPE = "muon_undone_recipe"
# These control the host's load, so they are not settings of the optimizer.
SWITCHES = {
    "muon_from_adam": "Allow resuming from an Adam checkpoint, with its schedule, masters and moments.",
    "muon_to_adam": "With --optimizer adam: allow resuming from a Muon checkpoint, with its schedule.",
}


def add_arguments(parser: ArgumentParser) -> dict[str, Any]:
    """Add what the parser lacks. Returns the defaults of the settings whose flags were there, and so are the host's."""
    existing = {option: action for action in parser._actions for option in action.option_strings}
    _allow(existing.get("--optimizer"), OPTIMIZER_NAMES)
    group, hosts_defaults = parser.add_argument_group(title="muon_optimizer"), {}
    for name, text in _HELP.items():
        if flag(name) not in existing:
            group.add_argument(flag(name), dest=destination(name), help=text, **_kind(name))
        elif existing[flag(name)].help != text:
            _allow(existing[flag(name)], CHOICES.get(name, ()))
            hosts_defaults[name] = existing[flag(name)].default
    for name, text in SWITCHES.items():
        if host_flag(name) not in existing:
            group.add_argument(host_flag(name), action="store_true", help=text)
    for name in UPDATE_SETTINGS:
        default = getattr(MuonConfig, name)
        if isinstance(default, bool | tuple) and off_flag(name) not in existing:
            text = f"The opposite of {flag(name)}, for a resume from a checkpoint that has it."
            options: Any = {"action": "store_const", "const": [] if default == () else default, "default": SUPPRESS}
            group.add_argument(off_flag(name), dest=destination(name), help=text, **options)
    for name, default in HOST_DEFAULTS.items():
        if default is None and flag(name) in existing:
            existing[flag(name)].type = _or_default(existing[flag(name)].type)
    _note_typing(parser)
    if "--optimizer" in existing:
        mix_in(existing["--optimizer"], _UndoingRecipe)
    return hosts_defaults


def _note_typing(parser: ArgumentParser) -> None:
    """A value cannot show whether it was typed or is the default, so these flags list themselves in the arguments."""
    watched = {*map(destination, _HELP), *HOST_DEFAULTS}
    parser.set_defaults(**{TYPED: ()})
    for action in parser._actions:
        if action.dest in watched:
            mix_in(action, _Noting)


class _Noting(Action):
    def __call__(self, parser: Any, namespace: Namespace, *args: Any, **kwargs: Any) -> None:
        super().__call__(parser, namespace, *args, **kwargs)
        setattr(namespace, TYPED, (*getattr(namespace, TYPED, ()), self.dest))


class _UndoingRecipe(Action):
    """A recipe chooses the optimizer, and of two flags that do, the later one wins."""

    def __call__(self, parser: Any, namespace: Namespace, values: Any, option_string: str | None = None) -> None:
        super().__call__(parser, namespace, values, option_string)
        if values not in OPTIMIZER_NAMES and getattr(namespace, RECIPE, None):
            vars(namespace).update({RECIPE: None, UNDONE_RECIPE: getattr(namespace, RECIPE)})
        elif values in OPTIMIZER_NAMES:
            restore_recipe(namespace)


def restore_recipe(args: Namespace) -> None:
    """For a run that takes Muon after all."""
    if (undone := vars(args).pop(UNDONE_RECIPE, None)) and not getattr(args, RECIPE, None):
        setattr(args, RECIPE, undone)


def check_switches(args: object) -> None:
    """Refuse --muon-from-adam and --muon-to-adam where they would have no effect."""
    for attribute, needed in (("muon_from_adam", "muon"), ("muon_to_adam", "adam")):
        if not getattr(args, attribute, False):
            continue
        name = host_flag(attribute)
        if needed == "adam" and getattr(args, RECIPE, None):
            raise ValueError(f"{name} has no effect with --muon-recipe, which chooses Muon; remove one of them")
        if str(getattr(args, "optimizer", "adam")).removeprefix("dist_") != needed:
            raise ValueError(f"{name} has no effect without --optimizer {needed}; give that, or remove it")
        if not getattr(args, "load", True):
            raise ValueError(f"{name} has no effect without --load; add that, or remove it")
        for other in ("no_load_optim", "finetune"):
            if getattr(args, other, False):
                raise ValueError(f"{name} has no effect with {host_flag(other)}; remove one of them")


def _allow(action: Action | None, choices: tuple[str, ...]) -> None:
    if action and action.choices is not None:
        action.choices = list(dict.fromkeys([*action.choices, *choices]))


def _kind(name: str) -> dict[str, Any]:
    default = getattr(MuonConfig, name)
    if isinstance(default, bool):
        return {"action": "store_false" if default else "store_true"}
    if isinstance(default, tuple):
        return {"action": "extend", "nargs": "+", "default": [], "metavar": "PATTERN"}
    if default is None and name in UPDATE_SETTINGS:
        return {"type": _or_default(float), "default": None}
    # MindSpeed's flag for the coefficients lists no choices; MuonConfig checks the name.
    choices = list(CHOICES[name]) if name in CHOICES and name != "coefficient_type" else None
    return {"type": SETTINGS[name]["values"].plain, "default": default, "choices": choices}


def _or_default(read: Any) -> Callable[[str], Any]:
    """Also accept the word `default` for None, so that a resume can drop the checkpoint's value."""

    def number(word: str) -> Any:
        return None if word == "default" else read(word)

    return number


def changed_settings(args: object) -> list[str]:
    values = {name: getattr(args, destination(name)) for name in _HELP if hasattr(args, destination(name))}
    return [name for name, value in values.items() if value not in (getattr(MuonConfig, name), [])]
