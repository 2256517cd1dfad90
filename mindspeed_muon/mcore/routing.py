"""Turns each parameter of a Megatron model into a record: its rule, its blocks and how it is sharded."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, cast

from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding
from torch import nn

from mindspeed_muon.config import MuonConfig, flag
from mindspeed_muon.core.records import INPUTS, OUTPUTS, Blocks, Record, gate_and_up, latent_blocks, qkv_blocks
from mindspeed_muon.mcore.topology import Topology

_UNKNOWN_AXIS = -1


@dataclass(frozen=True, eq=False)
class Routed:
    record: Record
    parameter: nn.Parameter
    host_name: str  # with the wrappers' prefixes, as Megatron passes it to the factory's conditions
    global_name: str  # the same in every layout: layers are numbered through the model, and experts not at all
    primary: bool  # false for a copy on another TP rank or pipeline stage, which statistics must not count


def route(chunks: Sequence[Any], config: MuonConfig, topology: Topology) -> tuple[list[Routed], set[str]]:
    """Every parameter, frozen ones too, in the model's order. Also the recipes and patterns that changed any."""
    routed, used = [], set()
    for index, chunk in enumerate(chunks):
        for host_name, parameter in chunk.named_parameters():
            site = _Site(chunk, host_name, f"model{index}." if len(chunks) > 1 else "", config)
            record = site.record()
            if parameter.requires_grad:
                _check(site, record, config, topology)
                used |= site.used
            distinct = record.tp_axis is not None or topology.tp_group(record).rank() == 0
            primary = distinct and not getattr(parameter, "shared", False)
            routed.append(Routed(record, parameter, host_name, site.global_name, primary))
    return routed, used


def requests(config: MuonConfig) -> dict[str, str]:
    """What `route` must have used on some rank, and what it means if none has."""
    asked = {
        "split_glu": "no trainable matrix is the linear_fc1 of a gated MLP",
        "split_per_head": "no trainable matrix is a fused QKV weight or an MLA up-projection",
        "split_mla": "no trainable matrix is an MLA up-projection",
    }
    found = {flag(field): meaning for field, meaning in asked.items() if getattr(config, field)}
    example = "no trainable matrix has such a name; a pattern spans all of it, as '*.router.weight' does"
    for field in ("exclude", "include"):
        found |= {f"{flag(field)} {pattern!r}": example for pattern in getattr(config, field)}
    return found


class _Site:
    """A parameter in its place in the model."""

    def __init__(self, chunk: Any, host_name: str, prefix: str, config: MuonConfig) -> None:
        name = re.sub(r"^(module\.)+", "", host_name)
        self.name, self.config, self.used = prefix + name, config, set[str]()
        self.parameter, self.global_name = chunk.get_parameter(host_name), _global_name(chunk, host_name)
        self.module = module = chunk.get_submodule(host_name.rpartition(".")[0])
        self.shape = tuple(self.parameter.shape)
        # A module's own config comes first: layers may differ, and a vision tower has heads of its own.
        self.model_config = getattr(module, "config", chunk.config)
        *self.path, self.leaf = name.split(".")
        self.is_bias = self.leaf.rstrip("0123456789") == "bias"
        self.is_fused_experts = self.leaf in ("weight1", "weight2") and hasattr(module, "num_local_experts")
        self.in_experts = self.is_fused_experts or "experts" in self.path or "local_experts" in self.path

    def record(self) -> Record:
        embedding = self._is_embedding()
        matrix = len(self.shape) == 2 or (len(self.shape) == 3 and self.in_experts)
        excluded, included = (matrix and self._matches(field) for field in ("exclude", "include"))
        by_default = matrix and not (embedding or self.is_bias)
        blocks = self._split(self._matrices()) if included or (by_default and not excluded) else ()
        tied = getattr(self.parameter, "shared_embedding", False) and bool(blocks)
        return Record(
            name=self.name,
            shape=self.shape,
            blocks=blocks,
            tp_axis=self._tp_axis(blocks),
            expert=not getattr(self.parameter, "allreduce", True),
            embedding=embedding and not blocks,
            cross_stage=tied or getattr(self.parameter, "pipeline_parallel", False),
        )

    def _matches(self, field: str) -> bool:
        patterns = [pattern for pattern in getattr(self.config, field) if fnmatchcase(self.global_name, pattern)]
        self.used.update(f"{flag(field)} {pattern!r}" for pattern in patterns)
        return bool(patterns)

    def _wants(self, field: str) -> bool:
        self.used.add(flag(field))
        return bool(getattr(self.config, field))

    def _is_embedding(self) -> bool:
        """Megatron's own tag misses position embeddings, and the copy of the embedding on an MTP stage."""
        return len(self.shape) == 2 and (
            getattr(self.parameter, "is_embedding_or_output_parameter", False)
            or getattr(self.parameter, "shared_embedding", False)
            or isinstance(self.module, nn.Embedding | VocabParallelEmbedding)
            or self.path[-1:] == ["output_layer"]
        )

    def _expert_layer(self) -> str | None:
        if self.is_fused_experts:
            return "linear_fc" + self.leaf[-1]
        return self.path[-1] if self.in_experts and self.path[-1] in ("linear_fc1", "linear_fc2") else None

    def _matrices(self) -> Blocks:
        if len(self.shape) == 3:
            return self._stacked_expert_blocks()
        return self._fused_expert_blocks() if self.is_fused_experts else Blocks(self.shape[0], self.shape[1])

    def _split(self, fused: Blocks) -> tuple[Blocks, ...]:
        model, layer = self.model_config, self._expert_layer() or "".join(self.path[-1:])
        if self.leaf.rstrip("0123456789") != "weight":
            return (fused,)
        if layer == "linear_fc1" and model.gated_linear_unit and self._wants("split_glu"):
            self._require_rows(fused, fused.outputs // 2 * 2, "gate and up", "remove --muon-split-glu")
            return gate_and_up(fused)
        if layer == "linear_qkv" and self.config.split_qkv:
            heads_per_group = model.num_attention_heads // model.num_query_groups
            groups = model.num_query_groups // model.tensor_model_parallel_size
            layout = f"{groups} query groups of {heads_per_group} + 2 heads of size {model.kv_channels}"
            rows = groups * (heads_per_group + 2) * model.kv_channels
            self._require_rows(fused, rows, layout, "add --muon-no-split-qkv to treat it as one matrix")
            return qkv_blocks(groups, heads_per_group, model.kv_channels, fused.inputs, self._wants("split_per_head"))
        if layer in ("linear_q_proj", "linear_q_up_proj", "linear_kv_up_proj") and model.multi_latent_attention:
            by_part, per_head = self._wants("split_mla"), self._wants("split_per_head")
            if by_part or per_head:
                heads = model.num_attention_heads // model.tensor_model_parallel_size
                parts = model.qk_head_dim, model.v_head_dim if "kv" in layer else model.qk_pos_emb_head_dim
                self._require_rows(fused, heads * sum(parts), f"{heads} heads of {parts} rows", "leave it unsplit")
                return latent_blocks(heads, parts, fused.inputs, by_part, per_head)
        return (fused,)

    def _require_rows(self, fused: Blocks, rows: int, layout: str, way_out: str) -> None:
        if fused.outputs != rows and self.parameter.requires_grad:
            raise ValueError(f"{self.name} has {fused.outputs} rows, but {layout} need {rows}; {way_out}")

    def _fused_expert_blocks(self) -> Blocks:
        """GroupedMLP views weight1 as [experts, hidden, -1] and weight2 as [experts, -1, hidden]."""
        experts: Any = self.module.num_local_experts
        hidden = self.model_config.hidden_size
        width, remainder = divmod(self.parameter.numel(), experts * hidden)
        if remainder:
            raise ValueError(f"{self.name} has shape {self.shape}, which does not hold {experts} x {hidden} x n values")
        outputs, inputs = (width, hidden) if self.leaf == "weight1" else (hidden, width)
        return Blocks(outputs, inputs, count=experts, input_first=True)

    def _stacked_expert_blocks(self) -> Blocks:
        """The hidden size tells which axis is the input. Failing that, outputs come first as in nn.Linear."""
        count, rows, columns = self.shape
        hidden = self.model_config.hidden_size
        input_first = self.is_fused_experts
        if rows != columns and hidden in (rows, columns) and self._expert_layer():
            input_first = (rows == hidden) == (self._expert_layer() == "linear_fc1")
        outputs, inputs = (columns, rows) if input_first else (rows, columns)
        return Blocks(outputs, inputs, count=count, input_first=input_first)

    def _tp_axis(self, blocks: tuple[Blocks, ...]) -> int | None:
        """The layer is asked before the parameter's attributes, which can be wrong.

        Megatron leaves them unset under --no-initialization. Transformer Engine marks every weight as sharded
        on its outputs when it is told nothing of TP, as it is for experts and for duplicated layers.
        """
        layer = self._expert_layer()
        if self.leaf.rstrip("0123456789") in ("weight", "bias"):
            if layer == "linear_fc1" or isinstance(self.module, ColumnParallelLinear | VocabParallelEmbedding):
                return OUTPUTS
            if layer == "linear_fc2" or isinstance(self.module, RowParallelLinear):
                return None if self.is_bias else INPUTS
        if getattr(self.module, "tp_size", None) == 1 or not getattr(self.parameter, "tensor_model_parallel", False):
            return None
        if not blocks:
            return OUTPUTS
        axis = getattr(self.parameter, "partition_dim", -1) - (len(self.shape) - 2)
        return _UNKNOWN_AXIS if axis < 0 else axis ^ blocks[0].input_first


def _global_name(chunk: nn.Module, host_name: str) -> str:
    if getattr(chunk.get_parameter(host_name), "shared_embedding", False):
        return "embedding.word_embeddings.weight"  # on whichever stage it stands
    *path, leaf = host_name.split(".")
    module, parts = chunk, []
    for previous, child in zip(["", *path], path, strict=False):
        module = module.get_submodule(child)
        if previous == "layers" and hasattr(module, "layer_number"):
            parts.append(str(cast(int, module.layer_number) - 1))
        elif "local_experts" not in (previous, child) and (parts or child != "module"):
            parts.append(child)
    numbered_by_expert = "experts" in parts[:-1]
    return ".".join([*parts, leaf.rstrip("0123456789") if numbered_by_expert else leaf])


def _check(site: _Site, record: Record, config: MuonConfig, topology: Topology) -> None:
    if record.tp_axis == _UNKNOWN_AXIS and config.tp_mode != "blockwise" and topology.tp_group(record).size() > 1:
        raise ValueError(
            f"{record.name} is tensor-parallel, but its partition_dim names neither of its matrix axes; "
            "set that attribute, or use --muon-tp-mode blockwise"
        )
    if site.in_experts and not record.expert and topology.expert_tp.size() != topology.tp.size():
        raise ValueError(
            f"{record.name}: without expert parallelism, Megatron 0.12 sums the experts' gradients over the wrong "
            f"ranks when --expert-tensor-parallel-size ({topology.expert_tp.size()}) differs from "
            f"--tensor-model-parallel-size ({topology.tp.size()}); make them equal, or set --expert-model-parallel-size"
        )
