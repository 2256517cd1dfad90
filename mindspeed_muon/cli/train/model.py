"""A real megatron.core GPTModel, built from the flags."""

from argparse import Namespace
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec, get_gpt_mtp_block_spec
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.module import Float16Module

from mindspeed_muon import hosts
from mindspeed_muon.cli.train.arguments import VOCABULARY

_SAME_NAME = (
    "num_layers",
    "hidden_size",
    "ffn_hidden_size",
    "num_attention_heads",
    "num_query_groups",
    "kv_channels",
    "moe_ffn_hidden_size",
    "moe_shared_expert_intermediate_size",
    "mtp_num_layers",
    "qk_layernorm",
    "add_bias_linear",
    "add_qkv_bias",
    "normalization",
    "bf16",
    "sequence_parallel",
)
LAYOUT = (
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "virtual_pipeline_model_parallel_size",
    "expert_model_parallel_size",
    "expert_tensor_parallel_size",
)


def model_config(args: Namespace, **more: Any) -> Any:
    dtype = torch.bfloat16 if args.bf16 else torch.float32
    return (MLATransformerConfig if more.get("multi_latent_attention") else TransformerConfig)(
        **more,
        **{name: getattr(args, name) for name in _SAME_NAME + LAYOUT},
        params_dtype=dtype,
        pipeline_dtype=dtype,
        gated_linear_unit=args.swiglu,
        activation_func=F.silu if args.swiglu else F.gelu,
        num_moe_experts=args.num_experts,
        moe_router_topk=args.moe_router_topk or 2,
        moe_router_pre_softmax=args.moe_router_topk == 1,
        moe_token_dispatcher_type="alltoall",
        mtp_loss_scaling_factor=0.1,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        use_cpu_initialization=True,
        # With two stages, batched sends and receives of interleaved chunks would go to the same peer.
        overlap_p2p_comm=args.virtual_pipeline_model_parallel_size is not None,
        batch_p2p_comm=args.virtual_pipeline_model_parallel_size is None,
    )


def build_models(args: Namespace, config: Any, vocabulary: int = VOCABULARY) -> list[Any]:
    """This rank's chunks, on the device and in the training dtype."""
    torch.manual_seed(args.seed + 100 * parallel_state.get_pipeline_model_parallel_rank())
    tensor_parallel.model_parallel_cuda_manual_seed(args.seed + 100 * parallel_state.get_pipeline_model_parallel_rank())
    models = []
    for chunk in range(args.virtual_pipeline_model_parallel_size or 1):
        stage = _turn_to(chunk)
        layers = get_gpt_decoder_block_spec(config, False, normalization=args.normalization, **stage)
        model = GPTModel(
            config,
            layers,
            vocabulary,
            args.max_position_embeddings,
            pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, **stage),
            post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, **stage),
            share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
            position_embedding_type=args.position_embedding_type,
            mtp_block_spec=get_gpt_mtp_block_spec(config, layers, False, **stage) if args.mtp_num_layers else None,
            **stage,
            **hosts.current().global_groups(),
        )
        if model.mtp_process and model.share_embeddings_and_output_weights:
            model.output_layer.weight = None  # Megatron 0.12 allocates it on a later stage, then fails on finding it
        model.model_type = ModelType.encoder_or_decoder
        model.cuda(torch.cuda.current_device())
        models.append(Float16Module(config, model) if args.bf16 else model)
    return models


def model_states(models: list[Any], sharded: bool) -> dict[str, Any]:
    if sharded:
        return hosts.current().sharded_model_states(models)
    return {f"model{index}": model.state_dict() for index, model in enumerate(models)}


def _turn_to(chunk: int) -> dict[str, Any]:
    is_virtual = parallel_state.get_virtual_pipeline_model_parallel_world_size() is not None
    return dict(hosts.current().virtual_stage(chunk if is_virtual else None))
