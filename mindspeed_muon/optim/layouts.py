"""Which weights are matrices, and in which order they are stored.

A shape cannot tell a matrix from a table, so the module that holds a weight has to vouch for it.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from mindspeed_muon.optim.checks import Group

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_NOT_A_MATRIX = re.compile(r"embed|token|bias|norm|scale|quer(y|ies)")
_TABLE_IN_A_LAYER = re.compile(r"(^|\.)(embedding|codebook)s?\.weight$")
_ROUTER = re.compile(r"router|gat(e|ing)$", re.IGNORECASE)
_INTO_EXPERT = re.compile(r"(^|_)(up|gate|in|w1|w3|w13|fc1|wi)(_|$)")
_OUT_OF_EXPERT = re.compile(r"(^|_)(down|out|w2|fc2|wo)(_|$)")


@dataclass(frozen=True)
class Use:
    """One place where a model holds a parameter. A tied parameter has several."""

    parameter: Tensor
    name: str  # as its holder knows it, whatever reparametrizes it
    path: str
    holders: tuple[nn.Module, ...]  # innermost first

    @property
    def module(self) -> nn.Module:
        return self.holders[0]

    @property
    def is_expert_stack(self) -> bool:
        described = f"{self.path} {type(self.module).__name__}".lower()
        return (
            self.parameter.ndim == 3
            and min(self.parameter.shape[1:]) > 1
            and "expert" in described
            and not _NOT_A_MATRIX.search(self.name)
            and not re.search("conv|norm", type(self.module).__name__.lower())
            and not isinstance(self.module, nn.ParameterDict | ParametrizationList)
        )


def uses(module: nn.Module, path: str = "", outer: tuple[nn.Module, ...] = ()) -> Iterator[Use]:
    holders = (module, *outer)
    for name, parameter in module._parameters.items():
        if parameter is None:
            continue
        if isinstance(module, ParametrizationList) and all(_only_rescales(step) for step in module):
            yield Use(parameter, path.split(".")[-2], path + name, outer[1:])
        else:  # the hook forms of weight_norm, spectral_norm and pruning rename a weight
            yield Use(parameter, re.sub(r"(?<=weight)_v$|_orig$", "", name), path + name, holders)
    for name, child in module._modules.items():
        if child is not None and child not in holders:
            yield from uses(child, f"{path}{name}.", holders)


def is_a(module: nn.Module, class_name: str) -> bool:
    """isinstance, for a class of a package that may not be installed."""
    return any(base.__name__ == class_name for base in type(module).__mro__)


def expert_orders(found: list[Use]) -> dict[type, bool]:
    """Whether each class of experts stores inputs first. Its oblong stacks speak for its square ones."""
    evidence: dict[type, set[bool]] = defaultdict(set)
    for use in found:
        if use.is_expert_stack and (input_first := _shown_order(use)) is not None:
            evidence[type(use.module)].add(input_first)
    return {holder: orders.pop() for holder, orders in evidence.items() if len(orders) == 1}


def expert_order(use: Use, orders: dict[type, bool]) -> bool | None:
    shown = _shown_order(use)
    return orders.get(type(use.module)) if shown is None else shown


def matrix_layout(use: Use, orders: dict[type, bool]) -> Group | None:
    """The group options under which Muon reads the weight rightly, or None if none are known to."""
    module, shape = use.module, use.parameter.shape
    if use.is_expert_stack:
        return {"input_first": True} if expert_order(use, orders) else {}
    if len(shape) < 2 or min(shape[:2]) <= 1 or _packs_several_matrices(use):
        return None
    if isinstance(module, CONVOLUTIONS):
        return {"flatten": True} if use.name == "weight" else None
    if len(shape) > 2 or _NOT_A_MATRIX.search(use.name) or _TABLE_IN_A_LAYER.search(use.path):
        return None
    if isinstance(module, nn.MultiheadAttention | nn.RNNBase | nn.RNNCellBase):
        return {}
    if factor := re.search(r"lora_([AB])(\.(?!weight$)\w+)?$", use.path):
        return _lora_layout(use, factor[1])
    if use.name == "weight" and is_a(module, "Conv1D"):  # Hugging Face's GPT-2 layer
        return {"input_first": True}
    if use.name == "weight" and (widths := _declared_widths(module)) and sorted(widths) == sorted(shape):
        return {} if shape == widths[::-1] else {"input_first": True}
    if use.name == "weight" and isinstance(module, nn.Linear):  # its sizes may be tensors or NumPy's integers
        return {}
    return _router_layout(use)


def _lora_layout(use: Use, factor: str) -> Group | None:
    """For a factor held as a bare parameter, by the adapted layer or by a dictionary in it."""
    widths = next(filter(None, map(_declared_widths, use.holders[:2])), None)
    rows, columns = use.parameter.shape
    return {} if widths and (columns == widths[0] if factor == "A" else rows == widths[1]) else None


def _router_layout(use: Use) -> Group | None:
    is_own_module = use.name == "weight" and _ROUTER.search(type(use.module).__name__)
    if not (is_own_module or _ROUTER.search(use.name)):
        return None
    counts = [value for name, value in vars(use.module).items() if name.endswith("experts") and isinstance(value, int)]
    rows, columns = use.parameter.shape
    if rows in counts or columns in counts:
        return {} if rows in counts else {"input_first": True}
    return {} if is_own_module and rows < columns else None  # experts are fewer than features


def _only_rescales(parametrization: nn.Module) -> bool:
    return type(parametrization).__name__ in ("_WeightNorm", "_SpectralNorm")


def _is_adapter(module: nn.Module) -> bool:
    return "base_layer" in module._modules


def _packs_several_matrices(use: Use) -> bool:
    """A grouped layer, or an adapter for a whole stack of experts: Muon would mix matrices that share nothing."""
    counts = [vars(use.module).get(name) for name in ("groups", "n_groups", "num_groups")]
    if _ROUTER.search(type(use.module).__name__):  # its groups are groups of experts
        counts = []
    counts += [vars(holder).get("num_experts") for holder in use.holders[1:3] if _is_adapter(holder)]
    return any(isinstance(count, int) and count > 1 for count in counts)


def _declared_widths(module: nn.Module) -> tuple[int, int] | None:
    for names in (("in_features", "out_features"), ("input_size", "output_size")):
        inputs, outputs = (getattr(module, name, None) for name in names)
        if isinstance(inputs, int) and isinstance(outputs, int):
            return inputs, outputs
    return None


def _shown_order(use: Use) -> bool | None:
    if isinstance(declared := getattr(use.module, "is_transposed", None), bool):
        return declared
    rows, columns = use.parameter.shape[1:]
    if rows == columns:
        return None
    if (widths := _declared_widths(use.module)) and sorted(widths) == sorted((rows, columns)):
        return rows == widths[0]
    width = _routed_width(use)
    if width in (rows, columns) and _OUT_OF_EXPERT.search(use.name):
        return columns == width
    if width in (rows, columns) and _INTO_EXPERT.search(use.name):
        return rows == width
    return None


def _routed_width(use: Use) -> int | None:
    """The width of the tokens that enter and leave the experts, which is what their router reads."""
    for holder in use.holders[:4]:  # the router sits beside the experts, give or take a wrapper
        for name, weight in holder.named_parameters():
            if weight.ndim == 2 and _ROUTER.search(name.partition(".")[0]):
                return weight.shape[0 if weight.shape[1] == len(use.parameter) else 1]
    return None
