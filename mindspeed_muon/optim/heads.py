"""Finding the layers that give a model's outputs, however deep the model is wrapped."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from typing import Any

from torch import Tensor, nn

from mindspeed_muon.optim.layouts import CONVOLUTIONS, is_a

_HEAD = re.compile(
    r"(?!multi_)(\w+_)?(head|classifier)s?"
    r"|score|qa_outputs|unembed(ding)?|(class|bbox)_(embed|predictor)|output_projection"
)
_HEAD_AT_THE_TOP = re.compile(r"out(put)?(_layer)?|fc(_out)?|(to_)?logits")  # deeper down, these name hidden layers
_HEAD_IN_A_BLOCK = re.compile(r"(lm|shared)_head|classifier")  # there, `heads` are those of attention
_TASK_CLASS = re.compile(r"For[A-Z]|Head|WithProjection")


def head_parameters(model: nn.Module) -> set[Tensor]:
    heads = [*_named_heads(model), *_outermost_heads(_unwrapped(model))]
    for module in filter(_is_hugging_face, model.modules()):
        declaring: Any = module
        with suppress(AttributeError, NotImplementedError):  # composite models ask parts that may have no answer
            heads.append(declaring.get_output_embeddings())
        if _has_task(module):
            heads += _outermost_heads(module)
    return {parameter for head in heads if isinstance(head, nn.Module) for parameter in head.parameters()}


def _is_model_class(candidate: type) -> bool:
    return hasattr(candidate, "get_output_embeddings")


def _is_hugging_face(module: nn.Module) -> bool:
    return _is_model_class(type(module))  # not the instance, since wrappers forward attributes


def _has_task(model: nn.Module) -> bool:
    """Whether a Hugging Face model is more than a bare encoder or decoder."""
    is_named_so = any(_TASK_CLASS.search(base.__name__) for base in type(model).__mro__ if _is_model_class(base))
    return is_named_so or getattr(model, "base_model_prefix", None) in model._modules


def _has_trunk(module: nn.Module) -> bool:
    return any(map(_is_hugging_face, module.modules()))


def _is_layer(module: nn.Module) -> bool:
    """One linear map, with whatever adapters or trainable copies PEFT has put around it."""
    wraps_a_layer = any(_is_layer(child) for name, child in module.named_children() if name == "base_layer")
    return wraps_a_layer or isinstance(module, (nn.Linear, *CONVOLUTIONS)) or is_a(module, "Conv1D")


def _parts(module: nn.Module) -> dict[str, nn.Module]:
    return {name: child for name, child in module.named_children() if next(child.parameters(), None) is not None}


def _unwrapped(module: nn.Module) -> nn.Module:
    parts = list(_parts(module).values())
    is_wrapper = len(parts) == 1 and not _is_hugging_face(module) and not _is_layer(parts[0])
    return _unwrapped(parts[0]) if is_wrapper else module


def _named_heads(module: nn.Module, pattern: re.Pattern[str] = _HEAD) -> Iterator[nn.Module]:
    parts = _parts(module)
    for name, child in parts.items():
        if pattern.fullmatch(name) and not _has_trunk(child):
            yield child
        else:
            is_block = name.isdigit() and sum(type(sibling) is type(child) for sibling in parts.values()) > 1
            yield from _named_heads(child, _HEAD_IN_A_BLOCK if is_block else pattern)


def _outermost_heads(model: nn.Module) -> list[nn.Module]:
    parts = _parts(model)
    named = [child for name, child in parts.items() if _HEAD_AT_THE_TOP.fullmatch(name) or _HEAD.fullmatch(name)]
    named = [child for child in named if not _has_trunk(child)]
    children = list(parts.values())
    trunks = [index for index, child in enumerate(children) if _has_trunk(child)]
    if trunks:
        return named + [layer for child in children[trunks[-1] + 1 :] for layer in _last_of_each_branch(child)]
    if _is_hugging_face(model) and not _has_task(model):
        return named  # a bare encoder has no head
    ends_in_a_layer = children and _is_layer(children[-1])
    return named + (_last_layers(model) if ends_in_a_layer or not named else [])


def _side_by_side(layers: list[nn.Module]) -> list[nn.Module]:
    """The last layer, and those before it that read the same features and so cannot feed it: a policy and a value."""
    width = getattr(layers[-1], "in_features", None)

    def is_beside(layer: nn.Module) -> bool:
        return getattr(layer, "in_features", 0) == width != getattr(layer, "out_features", width)

    return [layers[-1], *takewhile(is_beside, reversed(layers[:-1]))]


def _last_of_each_branch(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return [layer for branch in module.children() for layer in _last_layers(branch)]
    return _last_layers(module)


def _last_layers(module: nn.Module) -> list[nn.Module]:
    if _is_layer(module):
        return [module]
    if "modules_to_save" in module._modules:  # PEFT: the frozen original, and a copy for each adapter
        return [layer for copy in module.children() for layer in _last_of_each_branch(copy)]
    children = list(_parts(module).values())
    if children and _is_layer(children[-1]):
        return _side_by_side(children)
    return next(filter(None, map(_last_layers, reversed(children))), [])
