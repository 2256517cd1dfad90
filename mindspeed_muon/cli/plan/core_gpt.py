"""megatron.core's own GPT as the source of a plan, for flags that go by a weight's name when there is no script."""

from argparse import Namespace

import torch.distributed as dist
from megatron.core import parallel_state

from mindspeed_muon.cli.train import model, trainer
from mindspeed_muon.cli.train.arguments import parse

_LATENT = ("q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim")
_GROUPS = (*model.LAYOUT, "context_parallel_size", "num_distributed_optimizer_instances")


def with_training_defaults(args: Namespace) -> Namespace:
    """The plan's own parser knows nothing of what only a training needs."""
    chunks = len(args.stage_layers[0])
    more = {
        "virtual_pipeline_model_parallel_size": chunks if chunks > 1 else None,
        "sequence_parallel": args.tensor_model_parallel_size > 1,
        "max_position_embeddings": args.max_position_embeddings or 1,
    }
    return Namespace(**vars(parse("", 1)) | vars(args) | more)


def run(args: Namespace) -> None:
    dist.init_process_group()
    parallel_state.initialize_model_parallel(**{name: getattr(args, name) for name in _GROUPS})
    more = {
        "moe_layer_freq": list(map(int, args.moe_layer_freq)),
        "num_layers_in_first_pipeline_stage": args.decoder_first_pipeline_num_layers,
        "num_layers_in_last_pipeline_stage": args.decoder_last_pipeline_num_layers,
    }
    if args.multi_latent_attention:
        more |= {name: getattr(args, name) for name in (*_LATENT, "multi_latent_attention")}
    config = model.model_config(args, **more)
    models = model.build_models(args, config, args.padded_vocab_size)
    if args.ddp_num_buckets:
        args.ddp_bucket_size = sum(p.numel() for chunk in models for p in chunk.parameters()) // args.ddp_num_buckets
    trainer.wrap_with_optimizer(args, config, models)
