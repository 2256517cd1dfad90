"""Sorting any model's parameters into the groups that MuonAdamW takes."""

import re
import warnings
from collections import defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from mindspeed_muon.optim import checks, layouts
from mindspeed_muon.optim.checks import Group
from mindspeed_muon.optim.heads import head_parameters
from mindspeed_muon.optim.layouts import Use


def parameter_groups(
    model: nn.Module,
    *,
    muon_lr: float = 0.02,
    adamw_lr: float = 3e-4,
    weight_decay: float = 0.0,
    exclude: Sequence[str] = (),
) -> list[Group]:
    """Muon for weights known to be hidden matrices; AdamW for all others and for names that match `exclude`.

    Vectors, biases and norms get no weight decay. Each group lists its parameters' names under "names".
    docs/parameter-groups.md gives the rules.
    """
    _check_shapes_are_real(model)
    trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    found = list(layouts.uses(model))
    uses: dict[Tensor, list[Use]] = defaultdict(list)
    for use in found:
        uses[use.parameter].append(use)
    tables = {use.parameter for use in found if isinstance(use.module, nn.Embedding | nn.EmbeddingBag)}
    excluded = _excluded(trainable, exclude)
    settled = excluded | head_parameters(model) | tables
    orders = layouts.expert_orders(found)

    named: dict[tuple[tuple[str, Any], ...], dict[str, Tensor]] = defaultdict(dict)
    matrices, unread, unordered = {}, {}, []
    for name, parameter in trainable.items():
        readings = [layouts.matrix_layout(use, orders) for use in uses[parameter]]
        agreed = readings and all(reading == readings[0] for reading in readings)
        layout = readings[0] if agreed and parameter not in settled else None
        declared = None if parameter in excluded else _declared(parameter, uses[parameter])
        if declared is not None:
            checks.require(not declared or parameter.ndim > 1, f"{name}.use_muon", declared, "it only for a matrix")
            layout = ((readings[0] if agreed else None) or {}) if declared else None
            settled.add(parameter)
        if layout is None:
            decays = sum(size > 1 for size in parameter.shape) > 1 and not any(map(_is_elementwise, uses[parameter]))
            options = {"kind": "adamw", "lr": adamw_lr, "weight_decay": weight_decay if decays else 0.0}
            if decays and parameter not in settled and not re.search("emb|token", name):
                unread[name] = parameter.numel()
        else:
            options = {"kind": "muon", "lr": muon_lr, "weight_decay": weight_decay, **layout}
            matrices[name] = parameter.numel()
            if any(use.is_expert_stack and layouts.expert_order(use, orders) is None for use in uses[parameter]):
                unordered.append(name)
        named[tuple(options.items())][name] = parameter
    _warn_of_doubts(matrices, unread, unordered)
    return [{"params": list(members.values()), "names": list(members), **dict(key)} for key, members in named.items()]


def _declared(parameter: Tensor, uses: list[Use]) -> bool | None:
    """A layer may speak for its own matrices, which outlasts `fully_shard`'s new parameters."""
    layers = [use.module for use in uses if parameter.ndim > 1]
    return next((each.use_muon for each in (parameter, *layers) if hasattr(each, "use_muon")), None)  # type: ignore[union-attr, misc]


def _check_shapes_are_real(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if checks.is_flattened(parameter):
            raise checks.flattened_error(name)
        if isinstance(parameter, nn.UninitializedParameter):
            raise ValueError(f"{name} has no shape yet; run a forward pass through the lazy module first")


def _excluded(trainable: dict[str, nn.Parameter], exclude: Sequence[str]) -> set[Tensor]:
    checks.require(not isinstance(exclude, str), "exclude", exclude, "a list of patterns")
    excluded: set[Tensor] = set()
    for pattern in exclude:
        matches = [parameter for name, parameter in trainable.items() if fnmatchcase(name, pattern)]
        checks.require(bool(matches), "exclude", pattern, "a shell pattern that matches the whole name of a parameter")
        excluded.update(matches)
    return excluded


def _is_elementwise(use: Use) -> bool:
    return bool(re.search("bias|norm|^A_log$", use.name) or re.search(r"Norm(\dd)?$", type(use.module).__name__))


def _warn_of_doubts(matrices: dict[str, int], unread: dict[str, int], unordered: list[str]) -> None:
    if sum(unread.values()) > sum(matrices.values()):
        warnings.warn(
            f"AdamW takes {len(unread)} weights, such as {max(unread, key=unread.__getitem__)}, that Muon is not known "
            "to read rightly, and they outweigh all that Muon takes; group them by hand, or list them in exclude",
            stacklevel=3,
        )
    if unordered:
        warnings.warn(
            f"nothing shows the order of {len(unordered)} stacks of experts, such as {unordered[0]}, so Muon reads "
            "[experts, outputs, inputs]; set is_transposed on their module: True if inputs come first, else False",
            stacklevel=3,
        )
