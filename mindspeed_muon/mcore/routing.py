"""Gives each parameter of a Megatron model its rule, and describes it as a record."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from mindspeed_muon.config import MuonConfig, flag
from mindspeed_muon.core.plan.records import OUTPUTS, Blocks, Record
from mindspeed_muon.mcore.layouts import UNKNOWN_AXIS, Layouts, declared_blocks, flagged_blocks
from mindspeed_muon.mcore.placed import PlacedParameter
from mindspeed_muon.mcore.topology import Topology

SUMMED_OVER_STAGES = ("pipeline_parallel", "flextron_router_pp_sync")  # the tags by which Megatron finds them
TABLE = "a table, a head or a vector"
_NEEDED = {
    "split_glu": "no trainable matrix is the linear_fc1 of a gated MLP",
    "split_per_head": "no trainable matrix is a fused QKV weight or an MLA up-projection",
    "split_mla": "no trainable matrix is an MLA up-projection",
}


@dataclass(frozen=True, eq=False)
class ModelParameter:
    placed: PlacedParameter
    record: Record
    is_copy: bool  # of one on another TP rank or pipeline stage, which norms must not count again
    reason: str  # for its rule

    @property
    def tensor(self) -> nn.Parameter:
        return self.placed.tensor


@dataclass
class Router:
    config: MuonConfig
    layouts: Layouts
    topology: Topology
    declared: Callable[[PlacedParameter], bool | None]  # whether the caller or the model asks for Muon, if either says
    used: set[str] = field(default_factory=set)  # the splits and patterns that have met a trainable parameter

    def route(self, chunks: Sequence[Any]) -> list[ModelParameter]:
        """Every parameter, frozen ones too, in the model's order."""
        return [
            self._route(PlacedParameter(chunk, name, f"model{index}." if len(chunks) > 1 else ""))
            for index, chunk in enumerate(chunks)
            for name, _ in chunk.named_parameters()
        ]

    def requests(self) -> dict[str, str]:
        """What must have been used on some rank, and what it means if none has."""
        others = ", but for those that --muon-blocks cuts" * bool(self.config.blocks)
        found = {flag(name): meaning + others for name, meaning in _NEEDED.items() if getattr(self.config, name)}
        example = "no trainable matrix has such a name; a pattern spans all of it, as '*.router.weight' does"
        only_muons = f"{example}. A weight under the scalar rule needs --muon-include too"
        for name, meaning in {"exclude": example, "include": example, "blocks": only_muons}.items():
            found |= {f"{flag(name)} {pattern!r}": meaning for pattern in getattr(self.config, name)}
        return found

    def _route(self, placed: PlacedParameter) -> ModelParameter:
        expert, embedding = not getattr(placed.tensor, "allreduce", True), self.layouts.is_embedding(placed)
        tp = self.topology.expert_tp if expert else self.topology.tp
        is_matrix, reason = self._choose(placed, embedding, tp.size())

        def wants(name: str) -> bool:
            self._note(placed, flag(name))
            return bool(getattr(self.config, name))

        blocks: tuple[Any, ...] = ()
        if is_matrix:
            joined = None if self.config.tp_mode == "blockwise" else tp
            fused = self.layouts.matrices(placed)
            blocks = self._flagged_blocks(placed, fused, tp.size()) or declared_blocks(placed, fused)
            blocks = blocks or self.layouts.split(placed, fused, wants, joined)
        record = Record(
            name=placed.name,
            shape=placed.shape,
            blocks=blocks,
            tp_axis=self.layouts.tp_axis(placed, blocks),
            expert=expert,
            embedding=embedding and not blocks,
            cross_stage=(placed.has("shared_embedding") and is_matrix) or any(map(placed.has, SUMMED_OVER_STAGES)),
        )
        if placed.tensor.requires_grad:
            self._check(placed, record)
        is_copy = (record.tp_axis is None and tp.rank() > 0) or placed.has("shared")
        return ModelParameter(placed, record, is_copy, reason)

    def _choose(self, placed: PlacedParameter, embedding: bool, tp_size: int) -> tuple[bool, str]:
        """Whether it takes Muon, and why."""
        if not (len(placed.shape) == 2 or (len(placed.shape) == 3 and placed.in_experts)):
            if placed.has("muon_blocks"):
                raise ValueError(f"{placed.name} sets muon_blocks, but its shape {placed.shape} is not a matrix's")
            return False, "not a matrix"
        included, excluded = self._matches(placed, "include"), self._matches(placed, "exclude")
        if included or excluded:
            return included, flag("include" if included else "exclude")
        if (declared := self.declared(placed)) is not None:
            return declared, "declared"
        if embedding:
            return False, "embedding or output layer"
        return (True, "hidden matrix") if self.layouts.is_hidden_matrix(placed, tp_size) else (False, TABLE)

    def _matches(self, placed: PlacedParameter, name: str) -> bool:
        patterns = [pattern for pattern in getattr(self.config, name) if fnmatchcase(placed.global_name, pattern)]
        for pattern in patterns:
            self._note(placed, f"{flag(name)} {pattern!r}")
        return bool(patterns)

    def _flagged_blocks(self, placed: PlacedParameter, fused: Blocks, tp_size: int) -> tuple[Blocks, ...]:
        words = [word for word in self.config.blocks if fnmatchcase(placed.global_name, word.rpartition("=")[0])]
        if len(set(words)) > 1:
            raise ValueError(f"{placed.global_name} matches more than one word of --muon-blocks: {' '.join(words)}")
        if not words:
            return ()
        self._note(placed, f"{flag('blocks')} {words[0]!r}")
        shards = tp_size if self.layouts.tp_axis(placed, (fused,)) == OUTPUTS else 1
        return flagged_blocks(placed, fused, words[0], shards)

    def _note(self, placed: PlacedParameter, request: str) -> None:
        if placed.tensor.requires_grad:
            self.used.add(request)

    def _check(self, placed: PlacedParameter, record: Record) -> None:
        topology = self.topology
        if (
            record.tp_axis == UNKNOWN_AXIS
            and self.config.tp_mode != "blockwise"
            and topology.tp_group(record).size() > 1
        ):
            raise ValueError(
                f"{record.name} is tensor-parallel, but its partition_dim names neither of its matrix axes; "
                "set that attribute, or use --muon-tp-mode blockwise"
            )
        if placed.expert_layer and not record.expert and topology.ep.size() > 1:
            raise ValueError(
                f"{record.name} belongs to an expert but lacks allreduce=False, as a copied parameter does, "
                "so Megatron would sum its gradient with those of other experts; set that attribute"
            )
        if placed.in_experts and not record.expert and topology.expert_tp.size() != topology.tp.size():
            raise ValueError(
                f"{record.name}: without expert parallelism, this Megatron sums the experts' gradients over the wrong "
                f"ranks when --expert-tensor-parallel-size ({topology.expert_tp.size()}) differs from "
                f"--tensor-model-parallel-size ({topology.tp.size()}); make them equal, or set "
                "--expert-model-parallel-size"
            )
