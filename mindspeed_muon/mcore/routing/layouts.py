"""What the weights of Megatron's layers are: tables or matrices, fused or stacked, and how TP cuts them.

A host with layers of its own subclasses `Layouts`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from megatron.core.transformer.moe.router import Router
from torch import nn

from mindspeed_muon.config.of_host import INTERLEAVE_GLU
from mindspeed_muon.core.plan import specs
from mindspeed_muon.core.plan.specs import INPUTS, OUTPUTS, Blocks
from mindspeed_muon.core.weights.layouts import CONVOLUTIONS
from mindspeed_muon.mcore.qk_clip.attention import AttentionLayer, attention_modules
from mindspeed_muon.mcore.routing.mixers import has_key_heads, in_proj_blocks
from mindspeed_muon.mcore.routing.placed import PlacedParameter

Wants = Callable[[str], bool]  # whether a split is switched on; asking also notes that the model has a use for it
UNKNOWN_AXIS = -1

_PARTITIONS = {"output_size": OUTPUTS, "input_size": INPUTS, "num_embeddings": OUTPUTS}
_MODES = {"linear_fc1": OUTPUTS, "column": OUTPUTS, "linear_fc2": INPUTS, "row": INPUTS}


class Layouts:
    def attentions(self, chunks: Sequence[nn.Module]) -> list[AttentionLayer]:
        return [self.attention(name, module) for name, module in attention_modules(chunks)]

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

    def knows_matrix(self, placed: PlacedParameter) -> bool:
        """Whether this is one of the host's matrices that `core.weights` cannot read, and `matrices` can."""
        is_of_experts = placed.expert_layer is not None and placed.role == "weight"
        return is_of_experts or (isinstance(placed.module, Router) and placed.leaf == "weight")

    def is_thin(self, placed: PlacedParameter, sides: list[int], tp_size: int) -> bool:
        """Whether a matrix with these sides on this rank has a single row or column over all TP ranks."""
        axis = self.tp_axis(placed, ())
        return any(size * (tp_size if index == axis else 1) == 1 for index, size in enumerate(sides))

    def matrices(self, placed: PlacedParameter) -> Blocks:
        """The parameter's matrices as the forward pass reads them, before any split."""
        if isinstance(placed.module, CONVOLUTIONS):
            return Blocks(placed.shape[0], math.prod(placed.shape[1:]))
        if len(placed.shape) == 3:
            return self._stacked_experts(placed)
        if placed.is_fused_experts:
            return self.experts_input_first(placed, placed.module.num_local_experts)
        return Blocks(placed.shape[0], placed.shape[1])

    def split(
        self, placed: PlacedParameter, fused: Blocks, wants: Wants, tp: dist.ProcessGroup | None
    ) -> tuple[Blocks, ...]:
        """Split a fused weight as the flags ask. `tp` is None if each TP shard is orthogonalised alone."""
        model, layer = placed.config, placed.expert_layer or placed.layer
        if placed.role != "weight":
            return (fused,)
        if layer == "linear_fc1" and _has_gate_then_up(model) and wants("split_glu"):
            require_rows(placed, fused, fused.outputs // 2 * 2, "gate and up", "remove --muon-split-glu")
            return specs.gate_and_up(fused)
        if layer == "linear_qkv" and wants("split_qkv"):
            return self._qkv(placed, fused, wants("split_per_head"), tp)
        if layer in ("linear_q_proj", "linear_q_up_proj", "linear_kv_up_proj") and model.multi_latent_attention:
            second = model.v_head_dim if "kv" in layer else model.qk_pos_emb_head_dim
            return self.latent_heads(placed, fused, (model.qk_head_dim, second), wants)
        if layer.startswith("in_proj") and wants("split_in_proj"):
            return in_proj_blocks(placed, fused, per_head=has_key_heads(placed) and wants("split_per_head"))
        return (fused,)

    def tp_axis(self, placed: PlacedParameter, blocks: tuple[Blocks, ...]) -> int | None:
        """The axis that TP cuts, or None. We ask the layer first, because the parameter's attributes can be wrong.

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
        axis = getattr(placed.tensor, "partition_dim", -1) - _leading_axes(placed)
        if axis not in (OUTPUTS, INPUTS):
            return UNKNOWN_AXIS
        if blocks[0].input_first:
            return INPUTS if axis == OUTPUTS else OUTPUTS
        return axis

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
        return specs.latent_blocks(heads, parts, fused.inputs, by_part, per_head)

    def _qkv(
        self, placed: PlacedParameter, fused: Blocks, per_head: bool, tp: dist.ProcessGroup | None
    ) -> tuple[Blocks, ...]:
        model = placed.config
        groups, ranks = model.num_query_groups, model.tensor_model_parallel_size
        gated = getattr(model, "attention_output_gate", False)
        parts = specs.qkv_parts(model.num_attention_heads // groups, model.kv_channels, per_head, gated)
        layout = f"{groups} query groups of {sum(parts)} rows on {ranks} TP ranks"
        require_rows(placed, fused, groups * sum(parts) // ranks, layout, "add --muon-no-split-qkv to keep it whole")
        return grouped_blocks(placed, fused, groups, parts, ranks, per_head, tp)

    def _stacked_experts(self, placed: PlacedParameter) -> Blocks:
        """The hidden size tells which axis is the input. Failing that, outputs come first as in nn.Linear."""
        count, rows, columns = placed.shape
        hidden, input_first = placed.config.hidden_size, placed.is_fused_experts
        if rows != columns and hidden in (rows, columns) and placed.expert_layer:
            input_first = (rows == hidden) == (placed.expert_layer == "linear_fc1")
        outputs, inputs = (columns, rows) if input_first else (rows, columns)
        return Blocks(outputs, inputs, count=count, input_first=input_first)


def grouped_blocks(
    placed: PlacedParameter,
    fused: Blocks,
    groups: int,
    parts: Sequence[int],
    ranks: int,
    per_head: bool,
    tp: dist.ProcessGroup | None,
) -> tuple[Blocks, ...]:
    """For a weight of `groups` repeats of `parts`, whose rows are cut over `ranks`."""
    if groups >= ranks:
        return specs.interleaved_blocks(groups // ranks, parts, fused.inputs, per_head)
    if tp is None:
        if per_head:
            raise ValueError(
                f"--muon-split-per-head: TP cuts the heads of {placed.name}; use --muon-tp-mode duplicated"
            )
        return (fused,)
    return specs.blocks_across_ranks(groups, parts, fused.inputs, per_head, tp.rank(), ranks)


def _has_gate_then_up(model: Any) -> bool:
    return bool(model.gated_linear_unit) and not any(getattr(model, name, None) for name in INTERLEAVE_GLU)


def _leading_axes(placed: PlacedParameter) -> int:
    """The number of axes before the matrix's own two. A stack of experts has one."""
    return 0 if isinstance(placed.module, CONVOLUTIONS) else len(placed.shape) - 2


def require_rows(placed: PlacedParameter, fused: Blocks, rows: int, layout: str, way_out: str) -> None:
    if fused.outputs != rows and placed.tensor.requires_grad:
        raise ValueError(f"{placed.name} has {fused.outputs} rows, but {layout} need {rows}; {way_out}")
