"""Gives each parameter of a Megatron model its rule, and describes it as a ParamSpec."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

import torch.distributed as dist
from megatron.core.fp8_utils import is_float8tensor
from torch import Tensor, nn

from mindspeed_muon.config import MuonConfig
from mindspeed_muon.config.spelling import flag
from mindspeed_muon.core.plan.specs import OUTPUTS, Blocks, ParamSpec
from mindspeed_muon.core.weights.heads import known_heads
from mindspeed_muon.core.weights.layouts import CONVOLUTIONS
from mindspeed_muon.core.weights.readings import Kind, Reading, is_quantized, read_weights
from mindspeed_muon.mcore.routing.declarations import declared_blocks, flagged_blocks, qkv_blocks
from mindspeed_muon.mcore.routing.layouts import UNKNOWN_AXIS, Layouts
from mindspeed_muon.mcore.routing.mixers import UnknownMixer, is_opted_out_by_megatron
from mindspeed_muon.mcore.routing.placed import PlacedParameter
from mindspeed_muon.mcore.topology import Topology

SUMMED_OVER_STAGES = ("pipeline_parallel", "flextron_router_pp_sync")  # the tags by which Megatron finds them
TABLE = "a table, a head or a vector"
UNKNOWN = "not known to be a matrix"
_NEEDED = {
    "split_glu": "no trainable matrix is the linear_fc1 of a gated MLP",
    "split_per_head": "no trainable matrix is a fused QKV weight or an MLA up-projection",
    "split_mla": "no trainable matrix is an MLA up-projection",
    "split_in_proj": "no trainable matrix is the in_proj of a Mamba or gated DeltaNet layer",
}


@dataclass(frozen=True, eq=False)
class ModelParameter:
    placed: PlacedParameter
    spec: ParamSpec
    is_copy: bool  # of one on another TP rank or pipeline stage, which norms must not count again
    reason: str  # why it has its rule
    depends_on_declarations: bool = False  # without declarations, it might be split into other matrices
    lacks_order: bool = False  # a stack of experts that may hold its inputs or its outputs first

    @property
    def tensor(self) -> nn.Parameter:
        return self.placed.tensor


def matrices_key(global_name: str) -> str:
    """The key in `kept_rules` of a weight that keeps the matrices it had before checkpoint version 3."""
    return f"{global_name}:matrices"


@dataclass
class Router:
    config: MuonConfig
    layouts: Layouts
    topology: Topology
    declared: Callable[[PlacedParameter], bool | None]  # whether the caller or the model asks for Muon, if either says
    kept_rules: Mapping[str, bool] = field(default_factory=dict)  # from a checkpoint
    used: set[str] = field(default_factory=set)  # the splits and patterns that have met a trainable parameter

    def route(self, chunks: Sequence[Any]) -> list[ModelParameter]:
        """Every parameter, frozen ones too, in the model's order."""
        parameters = []
        for index, chunk in enumerate(chunks):
            readings = read_weights(chunk, known_heads(chunk))
            for name, tensor in chunk.named_parameters():
                placed = PlacedParameter(chunk, name, f"model{index}." if len(chunks) > 1 else "")
                parameters.append(self._route(placed, readings[tensor]))
        return parameters

    def requests(self) -> dict[str, str]:
        """The splits and patterns that must match on some rank, each with the explanation to give if it does not."""
        others = ", but for those that --muon-blocks cuts" if self.config.blocks else ""
        found = {flag(name): meaning + others for name, meaning in _NEEDED.items() if getattr(self.config, name)}
        example = "no trainable matrix has such a name; a pattern spans all of it, as '*.router.weight' does"
        only_muons = f"{example}. A weight under the scalar rule needs --muon-include too"
        for name, meaning in {"exclude": example, "include": example, "blocks": only_muons}.items():
            found |= {f"{flag(name)} {pattern!r}": meaning for pattern in getattr(self.config, name)}
        return found

    def _route(self, placed: PlacedParameter, reading: Reading) -> ModelParameter:
        if placed.tensor.requires_grad:
            _check_storage(placed)
        expert, embedding = not getattr(placed.tensor, "allreduce", True), self.layouts.is_embedding(placed)
        tp = self.topology.expert_tp if expert else self.topology.tp
        if self.layouts.knows_matrix(placed):
            reading = replace(reading, kind=Kind.MATRIX, layout={}, lacks_order=False)
        is_matrix, reason = self._choose(placed, reading, embedding, tp.size())

        is_kept = self.kept_rules.get(matrices_key(placed.global_name), False)
        blocks = self._blocks(placed, None if is_kept else reading, tp) if is_matrix else ()
        spec = ParamSpec(
            name=placed.name,
            shape=placed.shape,
            blocks=blocks,
            tp_axis=self.layouts.tp_axis(placed, blocks),
            expert=expert,
            embedding=embedding and not blocks,
            cross_stage=(placed.has("shared_embedding") and is_matrix) or any(map(placed.has, SUMMED_OVER_STAGES)),
            quantized=is_float8tensor(placed.tensor),
        )
        if placed.tensor.requires_grad:
            self._check(placed, spec)
        is_copy = (spec.tp_axis is None and tp.rank() > 0) or placed.has("shared")
        lacks_order = is_matrix and reading.lacks_order and not is_kept
        # A checkpoint may still keep a weight under Muon that is not routed to it now.
        depends = bool(reading.layout)
        if is_matrix:
            is_declared = depends or any(hasattr(placed.tensor, name) for name in ("qkv_layout", "is_qkv"))
            depends = lacks_order or (is_declared and self._differ_undeclared(placed, blocks, tp))
        return ModelParameter(placed, spec, is_copy, reason, depends, lacks_order)

    def _choose(self, placed: PlacedParameter, reading: Reading, embedding: bool, tp_size: int) -> tuple[bool, str]:
        """Whether it takes Muon, and why."""
        is_stack = len(placed.shape) == 3 and placed.in_experts and not isinstance(placed.module, CONVOLUTIONS)
        if not (len(placed.shape) == 2 or is_stack or (len(placed.shape) > 2 and reading.kind is Kind.MATRIX)):
            if placed.has("muon_blocks"):
                raise ValueError(f"{placed.name} sets muon_blocks, but its shape {placed.shape} is not a matrix's")
            return False, "not a matrix"
        included, excluded = self._matches(placed, "include"), self._matches(placed, "exclude")
        if included or excluded:
            return included, flag("include" if included else "exclude")
        if (declared := self._declaration(placed, reading)) is not None:
            return declared, "declared"
        if reading.layer_declares is not None:
            return reading.layer_declares, "declared by its layer"
        if embedding:
            return False, "embedding or output layer"
        if reading.kind is Kind.MATRIX and not self.layouts.is_thin(placed, reading.sides(placed.shape), tp_size):
            return True, "hidden matrix"
        return False, UNKNOWN if reading.kind is Kind.UNKNOWN else TABLE

    def _declaration(self, placed: PlacedParameter, reading: Reading) -> bool | None:
        """--muon-split-in-proj stands in for Megatron's own `use_muon` tag, so every other declaration still counts."""
        if not (self.config.split_in_proj and is_opted_out_by_megatron(placed)) or reading.layer_declares is False:
            return self.declared(placed)
        attributes = vars(placed.tensor)
        tag = attributes.get("use_muon")
        attributes["use_muon"] = True
        try:
            return self.declared(placed)
        finally:
            del attributes["use_muon"]
            if tag is not None:
                attributes["use_muon"] = tag

    def _blocks(self, placed: PlacedParameter, reading: Reading | None, tp: dist.ProcessGroup) -> tuple[Blocks, ...]:
        """The parameter's matrices. With no `reading`, its module's order and its `qkv_layout` are ignored."""

        def wants(name: str) -> bool:
            self._note(placed, flag(name))
            return bool(getattr(self.config, name))

        fused = self.layouts.matrices(placed)
        if reading and reading.layout.get("input_first") and not fused.input_first:
            fused = replace(fused, outputs=fused.inputs, inputs=fused.outputs, input_first=True)
        shards = tp.size() if self.layouts.tp_axis(placed, (fused,)) == OUTPUTS else 1
        joined = None if self.config.tp_mode == "blockwise" else tp
        blocks = self._flagged_blocks(placed, fused, shards) or declared_blocks(placed, fused)
        if reading and not blocks:
            blocks = qkv_blocks(placed, fused, wants, shards, joined)
        try:
            return blocks or self.layouts.split(placed, fused, wants, joined)
        except UnknownMixer:
            if not self.config.is_from_recipe("split_in_proj"):
                raise
            return (fused,)

    def _differ_undeclared(self, placed: PlacedParameter, blocks: tuple[Blocks, ...], tp: dist.ProcessGroup) -> bool:
        try:
            return replace(self, used=set())._blocks(placed, None, tp) != blocks
        except ValueError:  # it cannot have been trained that way
            return False

    def _matches(self, placed: PlacedParameter, name: str) -> bool:
        patterns = [pattern for pattern in getattr(self.config, name) if fnmatchcase(placed.global_name, pattern)]
        for pattern in patterns:
            self._note(placed, f"{flag(name)} {pattern!r}")
        return bool(patterns)

    def _flagged_blocks(self, placed: PlacedParameter, fused: Blocks, shards: int) -> tuple[Blocks, ...]:
        words = [word for word in self.config.blocks if fnmatchcase(placed.global_name, word.rpartition("=")[0])]
        if len(set(words)) > 1:
            raise ValueError(f"{placed.global_name} matches more than one word of --muon-blocks: {' '.join(words)}")
        if not words:
            return ()
        self._note(placed, f"{flag('blocks')} {words[0]!r}")
        return flagged_blocks(placed, fused, words[0], shards)

    def _note(self, placed: PlacedParameter, request: str) -> None:
        if placed.tensor.requires_grad:
            self.used.add(request)

    def _check(self, placed: PlacedParameter, spec: ParamSpec) -> None:
        topology = self.topology
        if spec.tp_axis == UNKNOWN_AXIS and self.config.tp_mode != "blockwise" and topology.tp_group(spec).size() > 1:
            raise ValueError(
                f"{spec.name} is tensor-parallel, but its partition_dim names neither of its matrix axes; "
                "set that attribute, or use --muon-tp-mode blockwise"
            )
        if placed.expert_layer and not spec.expert and topology.ep.size() > 1:
            raise ValueError(
                f"{spec.name} belongs to an expert but lacks allreduce=False, as a copied parameter does, "
                "so Megatron would sum its gradient with those of other experts; set that attribute"
            )
        is_of_experts = placed.in_experts or placed.has("expert_tp")
        if is_of_experts and not spec.expert and topology.expert_tp.size() != topology.tp.size():
            raise ValueError(
                f"{spec.name}: without expert parallelism, this Megatron sums the experts' gradients over the wrong "
                f"ranks when --expert-tensor-parallel-size ({topology.expert_tp.size()}) differs from "
                f"--tensor-model-parallel-size ({topology.tp.size()}); make them equal, or set "
                "--expert-model-parallel-size"
            )


def _check_storage(placed: PlacedParameter) -> None:
    """Flags do not show it all: a config's `fp8_param` or a recipe also makes quantised weights."""
    tensor = placed.tensor
    is_plain = not is_quantized(tensor) and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    is_castable = is_float8tensor(tensor) and tensor.ndim == 2  # Transformer Engine's, of any recipe
    if not (is_plain or is_castable) or placed.has("is_gtp_weight_remat"):
        raise ValueError(
            f"{placed.name} is a {type(tensor).__name__}, which stores its values in a way that Muon does not know; "
            "make it a plain Parameter, or freeze it"
        )
