"""A lower bound on the CPU memory that a rank of `train` takes."""

from argparse import Namespace

SIZES = "the model's sizes, --seq-length, the batch sizes or --nproc-per-node"


def least_bytes(args: Namespace, device_type: str) -> float:
    hidden, seq, element = args.hidden_size, args.seq_length, 2 if args.bf16 else 4
    layers = (args.num_layers + (args.mtp_num_layers or 0)) / args.pipeline_model_parallel_size
    attention = 2 * (args.num_attention_heads + args.num_query_groups) * args.kv_channels
    dense = (args.moe_shared_expert_intermediate_size or 0) if args.num_experts else args.ffn_hidden_size
    expert_ranks = args.expert_model_parallel_size * args.expert_tensor_parallel_size
    experts = args.num_experts * args.moe_ffn_hidden_size / expert_ranks if args.num_experts else 0
    projections, tp = 3 if args.swiglu else 2, args.tensor_model_parallel_size
    weights = layers * hidden * ((attention + projections * dense) / tp + projections * experts)
    if args.position_embedding_type == "learned_absolute":
        weights += args.max_position_embeddings * hidden
    batch = 8 * args.global_batch_size * seq
    if device_type != "cpu":  # the weights are made on the CPU, and the device's allocator reports its own limit
        return float(batch + element * weights)
    # A weight has a gradient, and some rank has a moment of it. Backward keeps each token's inputs and scores.
    per_token = layers * (4 * hidden + attention + dense + args.num_attention_heads * seq) / tp
    state = 4 * weights / args.data_parallel_size
    return float(batch + state + element * (2 * weights + args.micro_batch_size * seq * per_token))
