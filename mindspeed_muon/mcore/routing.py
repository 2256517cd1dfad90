"""Turns each parameter of a Megatron model into a record: its rule, its blocks and how it is sharded."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding
from torch import nn

from mindspeed_muon.config import MuonConfig
from mindspeed_muon.core.records import INPUTS, OUTPUTS, Blocks, Record, qkv_blocks
from mindspeed_muon.mcore.topology import Topology


@dataclass(frozen=True, eq=False)
class Routed:
    record: Record
    parameter: nn.Parameter
    host_name: str  # with the wrappers' prefixes, as Megatron passes it to the factory's conditions
    primary: bool  # false for a copy on another TP rank or pipeline stage, which statistics must not count


def route(chunks: Sequence[Any], config: MuonConfig, topology: Topology) -> list[Routed]:
    """Every parameter, frozen ones too, in the model's order."""
    routed = []
    for index, chunk in enumerate(chunks):
        for host_name, module, parameter in _parameters(chunk):
            name = host_name
            while name.startswith("module."):
                name = name.removeprefix("module.")
            site = _Site(f"model{index}.{name}" if len(chunks) > 1 else name, module, parameter, chunk.config)
            record = site.record(config)
            if parameter.requires_grad:
                _check(site, record, config, topology)
            distinct = record.tp_axis is not None or topology.tp_group(record).rank() == 0
            routed.append(Routed(record, parameter, host_name, distinct and not getattr(parameter, "shared", False)))
    return routed


def _parameters(chunk: nn.Module) -> Iterator[tuple[str, nn.Module, nn.Parameter]]:
    for name, parameter in chunk.named_parameters():
        yield name, chunk.get_submodule(name.rpartition(".")[0]), parameter


class _Site:
    """A parameter in its place in the model."""

    def __init__(self, name: str, module: nn.Module, parameter: nn.Parameter, model_config: Any) -> None:
        self.name, self.module, self.parameter = name, module, parameter
        self.shape = tuple(parameter.shape)
        # A module's own config comes first: layers may differ, and a vision tower has heads of its own.
        self.model_config = getattr(module, "config", model_config)
        *self.path, self.leaf = name.split(".")
        self.is_bias = self.leaf.rstrip("0123456789") == "bias"
        self.is_fused_experts = self.leaf in ("weight1", "weight2") and hasattr(module, "num_local_experts")
        self.in_experts = self.is_fused_experts or "experts" in self.path or "local_experts" in self.path

    def record(self, config: MuonConfig) -> Record:
        embedding = self._is_embedding()
        blocks = () if embedding or self.is_bias else self._blocks(config)
        return Record(
            name=self.name,
            shape=self.shape,
            blocks=blocks,
            tp_axis=self._tp_axis(blocks),
            expert=not getattr(self.parameter, "allreduce", True),
            embedding=embedding,
            cross_stage=getattr(self.parameter, "pipeline_parallel", False),
        )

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

    def _blocks(self, config: MuonConfig) -> tuple[Blocks, ...]:
        if self.is_fused_experts and len(self.shape) == 2:
            return (self._fused_expert_blocks(),)
        if self.in_experts and len(self.shape) == 3:
            return (self._stacked_expert_blocks(),)
        if len(self.shape) != 2:
            return ()
        if config.split_qkv and self.name.endswith("linear_qkv.weight"):
            return self._qkv_blocks()
        return (Blocks(outputs=self.shape[0], inputs=self.shape[1]),)

    def _qkv_blocks(self) -> tuple[Blocks, ...]:
        model = self.model_config
        heads_per_group = model.num_attention_heads // model.num_query_groups
        groups = model.num_query_groups // model.tensor_model_parallel_size
        expected = groups * (heads_per_group + 2) * model.kv_channels
        if self.shape[0] != expected:
            raise ValueError(
                f"{self.name} has {self.shape[0]} rows, but {groups} query groups of {heads_per_group} + 2 heads of "
                f"size {model.kv_channels} need {expected}; add --muon-no-split-qkv to treat it as one matrix"
            )
        return qkv_blocks(groups, heads_per_group, model.kv_channels, self.shape[1])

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


_UNKNOWN_AXIS = -1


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
