"""megatron.core's own GPT as the source of a plan, where there is no script."""

from argparse import Namespace
from typing import Any

import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig
from megatron.core.transformer import moe

from mindspeed_muon import hosts
from mindspeed_muon.cli.plan import local_layers, repeated_experts
from mindspeed_muon.cli.plan.stand_in_ranks import describe
from mindspeed_muon.cli.train import model
from mindspeed_muon.config.resolving import adjusted
from mindspeed_muon.config.settings import SETTINGS, MuonConfig

_LATENT = ("q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim")
_GROUPS = (*model.LAYOUT, "context_parallel_size", "num_distributed_optimizer_instances")


def run(args: Namespace, muon: MuonConfig) -> None:
    """Build one stage's model, and ask for its optimizer."""
    dist.init_process_group()
    local_layers.admit_any_attention()
    repeated_experts.build_only_the_first(is_grouped=args.moe_grouped_gemm)
    try:
        parallel_state.initialize_model_parallel(**{name: getattr(args, name) for name in _GROUPS})
        config = _model_config(args)
        chunks = _wrapped(args, muon, config, model.build_models(args, config, args.padded_vocab_size))
    except Exception as error:
        release = hosts.current().release
        raise ValueError(f"Megatron 0.{release} cannot build a GPT with these flags: {describe(error)}") from error
    optimizer_config = OptimizerConfig(
        optimizer="muon",
        lr=getattr(args, "lr", None),
        decoupled_lr=getattr(args, "decoupled_lr", None),
        weight_decay=getattr(args, "weight_decay", 0.01),
        bf16=args.bf16,
        params_dtype=config.params_dtype,
        log_num_zeros_in_grad=args.log_num_zeros_in_grad,
    )
    if args.context_parallel_size > 1 and args.transformer_impl != "local":
        # The local attention would refuse QK-clip, where the run's may not. It changes none of the plan's figures.
        muon = adjusted(muon, **{name: getattr(MuonConfig, name) for name in SETTINGS if name.startswith("qk_clip")})
    hosts.current().build_optimizer(optimizer_config, chunks, muon)


def _model_config(args: Namespace) -> Any:
    more = {
        "perform_initialization": False,
        "moe_layer_freq": args.moe_layer_freq,
        "num_layers_in_first_pipeline_stage": args.decoder_first_pipeline_num_layers,
        "num_layers_in_last_pipeline_stage": args.decoder_last_pipeline_num_layers,
    }
    if args.multi_latent_attention:
        more |= {name: getattr(args, name) for name in (*_LATENT, "multi_latent_attention")}
    if _has_legacy_experts(args):
        if not hasattr(moe, "grouped_gemm_util"):
            raise ValueError(
                "it has grouped experts only from Transformer Engine; "
                "remove --moe-grouped-gemm, or both --transformer-impl local and --moe-use-legacy-grouped-gemm"
            )
        moe.grouped_gemm_util.assert_grouped_gemm_is_available = lambda: None  # only a forward pass needs the kernel
        more |= {"moe_grouped_gemm": True, "moe_use_legacy_grouped_gemm": True}
    return model.model_config(args, **more)


def _has_legacy_experts(args: Namespace) -> bool:
    """Whether all experts of a rank lie in two weights. Transformer Engine's grouped experts each have their own."""
    is_legacy = args.transformer_impl == "local" or args.moe_use_legacy_grouped_gemm
    return bool(args.num_experts and args.moe_grouped_gemm and is_legacy)


def _wrapped(args: Namespace, muon: MuonConfig, config: Any, models: list[Any]) -> list[Any]:
    bucket_size = args.ddp_bucket_size
    if args.ddp_num_buckets:
        bucket_size = sum(map(repeated_experts.count_elements, models)) // args.ddp_num_buckets
    ddp_config = DistributedDataParallelConfig(
        use_distributed_optimizer=muon.is_sliced,
        num_distributed_optimizer_instances=args.num_distributed_optimizer_instances,
        grad_reduce_in_fp32=not args.grad_reduce_in_bf16,
        overlap_grad_reduce=args.overlap_grad_reduce,
        bucket_size=bucket_size,
        pad_buckets_for_high_nccl_busbw=args.ddp_pad_buckets_for_high_nccl_busbw,
    )
    return [
        DistributedDataParallel(config, ddp_config, chunk, disable_bucketing=number > 0)
        for number, chunk in enumerate(models)
    ]
