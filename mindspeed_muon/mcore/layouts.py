"""What the weights of Megatron's layers are: tables or matrices, fused or stacked, and how TP cuts them.

A host with layers of its own overrides these answers.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from megatron.core.transformer.attention import Attention
from torch import nn

from mindspeed_muon.config import integer_from
from mindspeed_muon.core.plan import records
from mindspeed_muon.core.plan.records import INPUTS, OUTPUTS, Blocks
from mindspeed_muon.mcore.attention import AttentionLayer
from mindspeed_muon.mcore.placed import PlacedParameter

Wants = Callable[[str], bool]  # whether a split is switched on; asking also notes that the model has a use for it
UNKNOWN_AXIS = -1

_MATRIX_NAME = re.compile(r"(.*_)?(weights?|proj|kernel|w|lora_[ab])\d*(_.*)?", re.IGNORECASE)
_TABLE_NAME = re.compile(r"embed|norm|bias|table|token", re.IGNORECASE)
_PARTITIONS = {"output_size": OUTPUTS, "input_size": INPUTS, "num_embeddings": OUTPUTS}
_MODES = {"linear_fc1": OUTPUTS, "column": OUTPUTS, "linear_fc2": INPUTS, "row": INPUTS}


class Layouts:
    def attentions(self, chunks: Sequence[nn.Module]) -> list[AttentionLayer]:
        named = (item for index, chunk in enumerate(chunks) for item in chunk.named_modules(prefix=f"model{index}"))
        return [self.attention(name, module) for name, module in named if isinstance(module, Attention)]

    def attention(self, name: str, module: nn.Module) -> AttentionLayer:
        return AttentionLayer(name, module)

    def is_embedding(self, placed: PlacedParameter) -> bool:
        """Megatron's own tag misses position embeddings, the embedding on an MTP stage, and a wrapper's copies."""
        return len(placed.shape) == 2 and (
            placed.has("is_embedding_or_output_parameter")
            or placed.has("shared_embedding")
            or isinstance(placed.module, nn.Embedding)
            or hasattr(placed.module, "num_embeddings")
            or placed.within.endswith(("output_layer", "_embeddings"))
        )

    def is_hidden_matrix(self, placed: PlacedParameter, tp_size: int) -> bool:
        """Whether a parameter with the axes of a matrix multiplies activations. A table is used element by element."""
        whole = list(placed.shape[-2:])
        if (axis := self.tp_axis(placed, ())) in (OUTPUTS, INPUTS):
            whole[axis or 0] *= tp_size
        is_head = placed.within.endswith(("_head", "score"))
        is_norm = placed.role == "weight" and re.search(r"Norm(\d[dD])?$", type(placed.module).__name__)
        if is_head or is_norm or min(whole) == 1 or _TABLE_NAME.search(placed.leaf):
            return False
        return placed.in_experts or bool(_MATRIX_NAME.fullmatch(placed.leaf))

    def matrices(self, placed: PlacedParameter) -> Blocks:
        """As the forward pass reads the parameter, before any split."""
        if len(placed.shape) == 3:
            return self._stacked_experts(placed)
        if placed.is_fused_experts:
            return self.experts_input_first(placed, placed.module.num_local_experts)
        return Blocks(placed.shape[0], placed.shape[1])

    def split(
        self, placed: PlacedParameter, fused: Blocks, wants: Wants, tp: dist.ProcessGroup | None
    ) -> tuple[Blocks, ...]:
        """`tp` is None where each shard stands for a matrix of its own."""
        model, layer = placed.config, placed.expert_layer or placed.layer
        if placed.role != "weight":
            return (fused,)
        if layer == "linear_fc1" and model.gated_linear_unit and wants("split_glu"):
            require_rows(placed, fused, fused.outputs // 2 * 2, "gate and up", "remove --muon-split-glu")
            return records.gate_and_up(fused)
        if layer == "linear_qkv" and wants("split_qkv"):
            return self._qkv(placed, fused, wants("split_per_head"), tp)
        if layer in ("linear_q_proj", "linear_q_up_proj", "linear_kv_up_proj") and model.multi_latent_attention:
            second = model.v_head_dim if "kv" in layer else model.qk_pos_emb_head_dim
            return self.latent_heads(placed, fused, (model.qk_head_dim, second), wants)
        return (fused,)

    def tp_axis(self, placed: PlacedParameter, blocks: tuple[Blocks, ...]) -> int | None:
        """The layer is asked before the parameter's attributes, which can be wrong.

        Megatron leaves them unset under --no-initialization, and a copy loses them. Transformer Engine marks every
        weight as sharded on its outputs when it is told nothing of TP, as it is for experts and duplicated layers.
        """
        module = placed.module
        if placed.role in ("weight", "bias"):
            parts = {whole: getattr(module, f"{whole}_per_partition", None) for whole in _PARTITIONS}
            cut = [_PARTITIONS[name] for name, part in parts.items() if part not in (None, getattr(module, name, 0))]
            if any(parts.values()) and not cut:  # the layer knows about TP, and holds the whole
                return None
            mode = placed.expert_layer or (getattr(module, "tp_size", 0) != 1 and getattr(module, "parallel_mode", ""))
            if (axis := cut[0] if cut else _MODES.get(str(mode))) is not None:
                return None if placed.role == "bias" and axis == INPUTS else axis
        if getattr(module, "tp_size", None) == 1 or not placed.has("tensor_model_parallel"):
            return None
        if not blocks:
            return OUTPUTS
        axis = getattr(placed.tensor, "partition_dim", -1) - (len(placed.shape) - 2)
        return UNKNOWN_AXIS if axis < 0 else axis ^ blocks[0].input_first

    def experts_input_first(self, placed: PlacedParameter, experts: int) -> Blocks:
        """Whatever its shape, fc1 is viewed as [experts, hidden, -1] and fc2 as [experts, -1, hidden]."""
        hidden = placed.config.hidden_size
        width, remainder = divmod(placed.tensor.numel(), experts * hidden)
        if remainder:
            raise ValueError(f"{placed.name} has shape {placed.shape}, which does not hold {experts} x {hidden} x n")
        outputs, inputs = (width, hidden) if placed.expert_layer == "linear_fc1" else (hidden, width)
        return Blocks(outputs, inputs, count=experts, input_first=True)

    def latent_heads(
        self, placed: PlacedParameter, fused: Blocks, parts: Sequence[int], wants: Wants
    ) -> tuple[Blocks, ...]:
        by_part, per_head = wants("split_mla"), wants("split_per_head")
        if not (by_part or per_head):
            return (fused,)
        heads = placed.config.num_attention_heads // placed.config.tensor_model_parallel_size
        require_rows(placed, fused, heads * sum(parts), f"{heads} heads of {parts} rows", "leave it unsplit")
        return records.latent_blocks(heads, parts, fused.inputs, by_part, per_head)

    def _qkv(
        self, placed: PlacedParameter, fused: Blocks, per_head: bool, tp: dist.ProcessGroup | None
    ) -> tuple[Blocks, ...]:
        model = placed.config
        groups, ranks = model.num_query_groups, model.tensor_model_parallel_size
        gated = getattr(model, "attention_output_gate", False)
        parts = records.qkv_parts(model.num_attention_heads // groups, model.kv_channels, per_head, gated)
        layout = f"{groups} query groups of {sum(parts)} rows on {ranks} TP ranks"
        require_rows(placed, fused, groups * sum(parts) // ranks, layout, "add --muon-no-split-qkv to keep it whole")
        if groups >= ranks:
            return records.interleaved_blocks(groups // ranks, parts, fused.inputs, per_head)
        if tp is None:
            if per_head:
                raise ValueError(
                    f"--muon-split-per-head: TP cuts the heads of {placed.name}; use --muon-tp-mode duplicated"
                )
            return (fused,)
        return records.blocks_across_ranks(groups, parts, fused.inputs, per_head, tp.rank(), ranks)

    def _stacked_experts(self, placed: PlacedParameter) -> Blocks:
        """The hidden size tells which axis is the input. Failing that, outputs come first as in nn.Linear."""
        count, rows, columns = placed.shape
        hidden, input_first = placed.config.hidden_size, placed.is_fused_experts
        if rows != columns and hidden in (rows, columns) and placed.expert_layer:
            input_first = (rows == hidden) == (placed.expert_layer == "linear_fc1")
        outputs, inputs = (columns, rows) if input_first else (rows, columns)
        return Blocks(outputs, inputs, count=count, input_first=input_first)


def declared_blocks(placed: PlacedParameter, fused: Blocks) -> tuple[Blocks, ...]:
    """`muon_blocks` lists the outputs of each matrix in this rank's shard. The pattern may repeat."""
    parts: Any = getattr(placed.tensor, "muon_blocks", None)
    if parts is None:
        return ()
    is_list = isinstance(parts, list | tuple) and parts and all(map(integer_from(1).accepts, parts))
    repeats, rest = divmod(fused.outputs, sum(parts)) if is_list else (0, 1)
    if rest or (repeats > 1 and fused.input_first):
        raise ValueError(
            f"{placed.global_name} has muon_blocks = {parts!r}; give a list of positive integers whose sum "
            f"{'is' if fused.input_first else 'divides'} its {fused.outputs} outputs on this rank"
        )
    return _cut(fused, repeats, list(map(int, parts)))


def flagged_blocks(placed: PlacedParameter, fused: Blocks, word: str, shards: int) -> tuple[Blocks, ...]:
    """A word of --muon-blocks speaks of the whole weight, so that it means the same at every TP size.

    TP cuts the outputs into `shards`. Each shard has whole groups, or without groups a part of every matrix.
    """
    listed, _, given = word.rpartition("=")[2].partition("/")
    rows, groups = [int(each) for each in listed.split(",")], int(given or shards)
    if sum(rows) != fused.outputs * shards:
        fault = f"the rows must add up to its {fused.outputs * shards} outputs over all tensor-parallel ranks"
    elif groups % shards or any(each % groups for each in rows):
        fault = f"its {shards} tensor-parallel shards and {groups} groups cannot share those rows out evenly"
    elif groups > shards and fused.input_first:
        fault = "it is stored with its inputs first, and cannot be cut in groups"
    else:
        return _cut(fused, groups // shards, [each // groups for each in rows])
    raise ValueError(f"--muon-blocks {word!r} does not fit {placed.global_name}: {fault}")


def _cut(fused: Blocks, repeats: int, parts: list[int]) -> tuple[Blocks, ...]:
    blocks = records.interleaved_blocks(repeats, parts, fused.inputs)
    return tuple(replace(each, count=fused.count, input_first=fused.input_first) for each in blocks)


def require_rows(placed: PlacedParameter, fused: Blocks, rows: int, layout: str, way_out: str) -> None:
    if fused.outputs != rows and placed.tensor.requires_grad:
        raise ValueError(f"{placed.name} has {fused.outputs} rows, but {layout} need {rows}; {way_out}")
