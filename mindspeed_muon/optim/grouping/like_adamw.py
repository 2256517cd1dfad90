"""The groups of `MuonAdamW(model, ...)`, in which AdamW's settings mean what they mean in AdamW."""

import inspect
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from torch import Tensor, nn

from mindspeed_muon.config.recipes import RECIPES
from mindspeed_muon.config.settings import ADAMW_RMS
from mindspeed_muon.notices import notify
from mindspeed_muon.optim.grouping.checks import FLAG, Group, among, check
from mindspeed_muon.optim.grouping.from_model import as_one_module, sorted_into_groups
from mindspeed_muon.optim.grouping.splits import SPLITS, Splits
from mindspeed_muon.optim.qk_clip.layers import has_bounded_logits

_LEAST_NORM = 1e-7  # as the recipes' authors have it
MATCH_ADAMW = "match_adamw"  # the `scale_mode` of such groups
_TORCHS_DEFAULTS = {"lr": 1e-3, "weight_decay": 1e-2, "betas": (0.9, 0.999), "eps": 1e-8}


class Grouped(NamedTuple):
    groups: Any
    to_clip: nn.Module | None = None
    defaults: Mapping[str, Group] = MappingProxyType({})  # by kind, for groups that are added later
    frozen: Mapping[Tensor, str] = MappingProxyType({})  # with their names


def groups_of(given: Any, **settings: Any) -> Grouped:
    """From a model and its settings, where None means not given. Groups are returned as they are."""
    settings = {name: value for name, value in settings.items() if value is not None}
    if (model := _model_of(given)) is not None:
        return _from_model(as_one_module(model), **{**_TORCHS_DEFAULTS, **settings})
    if settings:
        raise ValueError(
            f"{', '.join(settings)}: these go with a model, and the first argument is a {type(given).__name__}. "
            "A list of parameters does not show which are embeddings, so pass the model, or model.parameters() as "
            'it is, or groups that set their own options. For Hugging Face\'s Trainer, use optim="muon_adamw"'
        )
    return Grouped(given)


def _model_of(given: Any) -> Any:
    """verl passes `model.parameters()`. Until it is read, that is a call yet to run, whose `self` is the model."""
    if inspect.isgenerator(given) and given.gi_code is nn.Module.parameters.__code__:
        arguments = inspect.getgeneratorlocals(given)
        is_whole = inspect.getgeneratorstate(given) == inspect.GEN_CREATED and arguments["recurse"]
        return arguments["self"] if is_whole else None
    stages = given if isinstance(given, Sequence) and given else [given]
    return given if all(isinstance(stage, nn.Module) for stage in stages) else None


def _from_model(
    model: nn.Module,
    lr: Any,
    betas: Any,
    eps: float,
    weight_decay: float,
    exclude: Sequence[str] = (),
    recipe: str | None = None,
    **given: Any,
) -> Grouped:
    if unknown := given.keys() - {"momentum", "qk_clip", *SPLITS}:
        raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
    offered = RECIPES[check("recipe", recipe, among(*RECIPES))] if recipe is not None else {}
    settings = {"momentum": 0.95, "qk_clip": False, **dict.fromkeys(SPLITS, False), **offered, **given}
    is_list = isinstance(betas, Sequence)  # as a config file gives it, perhaps in a class that torch.load refuses
    by_kind = {
        "muon": {"scale_mode": MATCH_ADAMW, "momentum": settings["momentum"], **(_rule_of(offered) if recipe else {})},
        "adamw": {"betas": tuple(betas) if is_list else betas, "eps": eps},
    }
    cuts = Splits({name: settings[name] for name in SPLITS}, optional=offered.keys() - given.keys())
    groups = sorted_into_groups(model, cuts, lr, lr, weight_decay, exclude)
    for group in groups:
        group.update(by_kind[group["kind"]])
    clips = check("qk_clip", settings["qk_clip"], FLAG) and ("qk_clip" in given or not has_bounded_logits(model))
    if recipe:
        in_force = {**by_kind["muon"], **dict.fromkeys(cuts.used, True), **({"qk_clip": True} if clips else {})}
        notify(f"recipe {recipe}, which here is: {', '.join(f'{name}={value!r}' for name, value in in_force.items())}")
    defaults = {kind: {**options, "lr": lr, "weight_decay": weight_decay} for kind, options in by_kind.items()}
    frozen: dict[Tensor, str] = {weight: name for name, weight in model.named_parameters() if not weight.requires_grad}
    return Grouped(groups, model if clips else None, defaults, frozen)


def tell_if_loaded_over(built: Group, groups: Sequence[Group]) -> None:
    """Saved groups win, as in any torch optimizer, but the recipe that was printed is then not what runs."""
    if "variant" not in built:
        return
    names = ("scale_mode", "variant", "nesterov", "coefficients", "ns_steps", "update_rms")
    loaded = next((group for group in groups if group["kind"] == "muon"), built)
    if changes := [f"{name}={loaded.get(name)!r}" for name in names if loaded.get(name) != built[name]]:
        notify(f"the state dict's settings replace the recipe's: {', '.join(changes)}")


def _rule_of(recipe: Mapping[str, Any]) -> Group:
    """Spelled out in each group, so that a state dict keeps them whatever becomes of the recipe."""
    return {
        "variant": recipe["variant"],
        "nesterov": recipe["nesterov"],
        "coefficients": recipe["coefficient_type"],
        "ns_steps": recipe["num_ns_steps"],
        "update_rms": ADAMW_RMS if recipe["match_adamw_rms"] else recipe["extra_scale_factor"],
        "eps": _LEAST_NORM,
    }
