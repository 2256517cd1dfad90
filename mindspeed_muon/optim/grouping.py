"""Sorting any model's parameters into the groups that MuonAdamW takes."""

import re
from collections import defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from mindspeed_muon.optim import checks
from mindspeed_muon.optim.checks import Group

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_HEAD = re.compile(r"(lm_)?head|classifier|score|output(_layer)?|qa_outputs|fc")


def parameter_groups(
    model: nn.Module,
    *,
    muon_lr: float = 0.02,
    adamw_lr: float = 3e-4,
    weight_decay: float = 0.0,
    exclude: Sequence[str] = (),
) -> list[Group]:
    """Muon for hidden matrices; AdamW for embeddings, the head, vectors and names that match `exclude`.

    Vectors get no weight decay. Each group lists its parameters' names under "names".
    """
    trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    checks.require(not isinstance(exclude, str), "exclude", exclude, "a list of patterns")
    for pattern in exclude:
        matches = any(fnmatchcase(name, pattern) for name in trainable)
        checks.require(matches, "exclude", pattern, "a shell pattern that matches the whole name of a parameter")
    ends = _embeddings_and_head(model)
    named: dict[tuple[tuple[str, Any], ...], dict[str, Tensor]] = defaultdict(dict)
    for name, parameter in trainable.items():
        layout = _matrix_layout(name, model.get_submodule(name.rpartition(".")[0]), parameter)
        if layout is None or parameter in ends or any(fnmatchcase(name, pattern) for pattern in exclude):
            options = {"kind": "adamw", "lr": adamw_lr, "weight_decay": weight_decay if parameter.ndim > 1 else 0.0}
        else:
            options = {"kind": "muon", "lr": muon_lr, "weight_decay": weight_decay, **layout}
        named[tuple(options.items())][name] = parameter
    return [{"params": list(found.values()), "names": list(found), **dict(key)} for key, found in named.items()]


def _embeddings_and_head(model: nn.Module) -> set[Tensor]:
    modules = [module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    inner: Any = getattr(model, "_orig_mod", model)  # under torch.compile
    inner = inner.module if isinstance(inner, nn.parallel.DistributedDataParallel | nn.DataParallel) else inner
    heads = [child for name, child in inner.named_children() if _HEAD.fullmatch(name)]
    if hasattr(inner, "get_output_embeddings"):  # Hugging Face, where a bare encoder has no head
        heads += filter(None, [inner.get_output_embeddings()])
    elif not heads:
        heads = [module for module in inner.modules() if isinstance(module, nn.Linear)][-1:]
    return {parameter for module in modules + heads for parameter in module.parameters()}


def _matrix_layout(name: str, module: nn.Module, parameter: Tensor) -> Group | None:
    """The group options under which Muon reads the parameter rightly, or None if it is no hidden matrix."""
    if parameter.ndim < 2 or re.search("embed|token|bias|norm", name.rpartition(".")[2]):
        return None
    if isinstance(module, _CONVOLUTIONS):
        return {"flatten": True} if parameter.shape[1] > 1 else None  # a depthwise kernel mixes no channels
    if parameter.ndim > 3 or min(parameter.shape) == 1 or (parameter.ndim == 3 and "expert" not in name):
        return None
    return {"input_first": True} if type(module).__name__ == "Conv1D" else {}  # Hugging Face's GPT-2 layer
