"""QK-clip (Kimi K2's MuonClip): after a step, shrink Q and K of each head whose largest logit passed a threshold."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.transformer.attention import Attention
from torch import Tensor, nn

from mindspeed_muon.config import MuonConfig
from mindspeed_muon.core.attention_logits import Packing, largest_logits
from mindspeed_muon.core.batching import scratch_bytes
from mindspeed_muon.mcore.holdings import Holding


def attention_layers(chunks: Sequence[nn.Module]) -> dict[str, Any]:
    modules = (item for index, chunk in enumerate(chunks) for item in chunk.named_modules(prefix=f"model{index}"))
    return {name: module for name, module in modules if isinstance(module, Attention)}


def why_unmeasurable(layers: dict[str, Any]) -> str | None:
    """What would make the maximum that we take differ from the one that attention sees."""
    if parallel_state.get_context_parallel_world_size() > 1:
        return "under --context-parallel-size above 1 a rank's queries meet keys that it does not hold"
    for name, layer in layers.items():
        if layer.attention_type != "self" or "causal" not in layer.attn_mask_type.name:
            return f"{name} is not causal self-attention"
        if layer.config.enable_cuda_graph or getattr(layer.config, "external_cuda_graph", False):
            return "--enable-cuda-graph and --external-cuda-graph replay attention without its hooks"
    return None


def check_clippable(layers: dict[str, Any]) -> None:
    if reason := why_unmeasurable(layers):
        raise ValueError(f"--qk-clip would miss the largest logit: {reason}; remove one of them")
    for name, layer in layers.items():
        if layer.config.qk_layernorm and not layer.config.multi_latent_attention:
            raise ValueError("--qk-clip has no effect under --qk-layernorm, which undoes the scaling; remove one")
        for parameter, exponents in _exponents(layer, alpha=0.5).items():
            if not parameter.requires_grad or len(parameter) != _units(layer) * len(exponents):
                raise ValueError(f"--qk-clip needs the Q and K weights of {name} trainable, and laid out by head")


class LogitProbe:
    """Takes each head's largest scaled logit from the inputs of core attention. Off, it has no hook in the model."""

    def __init__(self, layers: dict[str, Any], config: MuonConfig, dp_group: dist.ProcessGroup) -> None:
        self.layers, self._config, self._dp_group = list(layers.values()), config, dp_group
        self._hooks: list[Any] = []
        self._largest: dict[Any, Tensor] = {}

    def restart(self, on: bool) -> None:
        self._largest.clear()
        while self._hooks:
            self._hooks.pop().remove()
        for layer in self.layers if on else ():
            hook = lambda _, args, kwargs, layer=layer: self._measure(layer, args, kwargs)  # noqa: E731
            self._hooks.append(layer.core_attention.register_forward_pre_hook(hook, with_kwargs=True))

    def _measure(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not layer.training or torch._C._current_graph_task_id() != -1:  # evaluation, or recomputation
            return
        query, key, packing = args[0], args[1], _packing(kwargs.get("packed_seq_params"))
        if query.ndim == 3:
            query, key = query.unsqueeze(1), key.unsqueeze(1)
        window = (layer.config.window_size or (-1,))[0]
        scratch = scratch_bytes(self._config, query.device.type)
        scale = getattr(layer, "softmax_scale", None) or layer.config.softmax_scale or query.shape[-1] ** -0.5
        heads = scale * largest_logits(query, key, scratch, None if window < 0 else window, packing)
        largest = heads.view(_units(layer), -1).amax(1)
        self._largest[layer] = torch.maximum(self._largest.get(layer, largest), largest)

    def maxima(self, device: torch.device) -> list[Tensor]:
        """For each layer and query group, over all micro-batches and data-parallel ranks."""
        if not self.layers:
            return []
        sizes = list(map(_units, self.layers))
        maxima = torch.full((sum(sizes),), -torch.inf, device=device)
        for layer, part in zip(self.layers, maxima.split(sizes), strict=True):
            if layer in self._largest:
                part.copy_(self._largest[layer])
        dist.all_reduce(maxima, dist.ReduceOp.MAX, self._dp_group)
        return list(maxima.split(sizes))


class QKClip:
    def __init__(self, layers: Sequence[Any], config: MuonConfig, holdings: Sequence[Holding]) -> None:
        self._threshold = config.qk_clip_threshold
        masters = {holding.routed.parameter: holding.master for holding in holdings}
        self._targets = [
            (index, masters[parameter], torch.tensor(exponents, device=parameter.device))
            for index, layer in enumerate(layers)
            for parameter, exponents in _exponents(layer, config.qk_clip_alpha).items()
            if parameter in masters
        ]

    def apply(self, maxima: Sequence[Tensor]) -> None:
        """Scales the masters, from which the weights are then copied."""
        for index, master, exponents in self._targets:
            shrinkage = self._threshold / maxima[index].clamp(min=self._threshold)
            factors = shrinkage[:, None].pow(exponents)
            master.view(factors.numel(), -1).mul_(factors.view(-1, 1))


def _units(layer: Any) -> int:
    """What is clipped as one: a query group, or with MLA a head."""
    latent = layer.config.multi_latent_attention
    return int(layer.num_attention_heads_per_partition if latent else layer.num_query_groups_per_partition)


def _exponents(layer: Any, alpha: float) -> dict[nn.Parameter, list[float]]:
    """The power of the shrinkage that each row of one unit takes."""
    config = layer.config
    if config.multi_latent_attention:
        # The rotary K is shared by all heads, so the rotary Q takes the whole of it.
        query = layer.linear_q_up_proj if config.q_lora_rank else layer.linear_q_proj
        rows = {
            query: [alpha] * config.qk_head_dim + [1.0] * config.qk_pos_emb_head_dim,
            layer.linear_kv_up_proj: [1 - alpha] * config.qk_head_dim + [0.0] * config.v_head_dim,
        }
    else:
        heads, size = config.num_attention_heads // config.num_query_groups, config.kv_channels
        rows = {layer.linear_qkv: [alpha] * heads * size + [1 - alpha] * size + [0.0] * size}
    own = ((linear, dict(linear.named_parameters(recurse=False))) for linear in rows)
    return {found[name]: rows[linear] for linear, found in own for name in ("weight", "bias") if name in found}


def _packing(packed: Any) -> Packing | None:
    if packed is None:
        return None
    padded = getattr(packed, "cu_seqlens_q_padded", None)
    edges = packed.cu_seqlens_q
    return Packing((edges if padded is None else padded)[:-1], edges[1:] - edges[:-1])
