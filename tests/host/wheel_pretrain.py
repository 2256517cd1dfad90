"""A pretrain_gpt.py for the megatron-core wheels from 0.17, which hold the training loop and no script.

Every rank reads the data for itself, so nothing is broadcast. No context parallelism and no packed sequences.
"""

import functools
import inspect

import torch
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig, MockGPTDataset
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.training import argument_utils, arguments, get_args, get_tokenizer, global_vars, pretrain
from megatron.training.utils import get_blend_and_blend_per_split


def build_datasets(sizes, vp_stage=None):
    args = get_args()
    blend, blend_per_split = get_blend_and_blend_per_split(args)
    config = GPTDatasetConfig(
        random_seed=args.seed,
        sequence_length=args.seq_length,
        blend=blend,
        blend_per_split=blend_per_split,
        split=args.split,
        path_to_cache=args.data_cache_path,
        tokenizer=get_tokenizer(),
        reset_position_ids=args.reset_position_ids,
        reset_attention_mask=args.reset_attention_mask,
        eod_mask_loss=args.eod_mask_loss,
        create_attention_mask=args.create_attention_mask_in_dataloader,
    )
    dataset = MockGPTDataset if args.mock_data else GPTDataset
    return BlendedMegatronDatasetBuilder(dataset, sizes, lambda: True, config).build()


build_datasets.is_distributed = True  # or only TP rank 0 would call it


def build_model(pre_process=True, post_process=True, vp_stage=None, config=None, pg_collection=None):
    """From 0.19 the host builds the model itself."""
    args = get_args()
    config = config or arguments.core_transformer_config_from_args(args)
    options = {"use_transformer_engine": args.transformer_impl == "transformer_engine", "vp_stage": vp_stage}
    block = gpt_layer_specs.get_gpt_decoder_block_spec(config, normalization=args.normalization, **options)
    return GPTModel(
        config,
        block,
        args.padded_vocab_size,
        args.max_position_embeddings,
        pre_process=pre_process,
        post_process=post_process,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
        rotary_percent=args.rotary_percent,
        rotary_base=args.rotary_base,
        rope_scaling=args.use_rope_scaling,
        mtp_block_spec=gpt_layer_specs.get_gpt_mtp_block_spec(config, block, **options)
        if args.mtp_num_layers
        else None,
        vp_stage=vp_stage,
        pg_collection=pg_collection,
    )


def masked_loss(mask, per_token):
    total, count = (per_token.float() * mask).view(-1).sum(), mask.sum().int()
    return total, count, {"lm loss": torch.stack([total.detach(), count])}


def forward_step(batches, model):
    batch = next(batches)
    inputs = batch["tokens"], batch["position_ids"], batch.get("attention_mask")
    output = model(*inputs, labels=batch["labels"], loss_mask=batch["loss_mask"])
    return output, functools.partial(masked_loss, batch["loss_mask"])


def configure_with_model():
    args = arguments.parse_and_validate_args()
    config = argument_utils.pretrain_cfg_container_from_args(args, argument_utils.gpt_config_from_args(args))
    if hasattr(global_vars, "set_run_config"):  # from 0.20
        global_vars.set_run_config(config)
        if not hasattr(config, "finalize"):  # from 0.21, pretrain does the rest itself
            global_vars.initialize_runtime_services(args, training=True)
            argument_utils.resolve_tokenizer_vocab_size(config, args.padded_vocab_size)
    return config


def main():
    if hasattr(argument_utils, "gpt_config_from_args"):  # from 0.19
        pretrain(configure_with_model(), build_datasets, ModelType.encoder_or_decoder, forward_step)
        return
    providers = build_datasets, build_model, ModelType.encoder_or_decoder, forward_step
    if "cfg_container" in inspect.signature(pretrain).parameters:  # 0.18
        pretrain(argument_utils.pretrain_cfg_container_from_args(arguments.parse_and_validate_args()), *providers)
    else:
        pretrain(*providers)


if __name__ == "__main__":
    main()
