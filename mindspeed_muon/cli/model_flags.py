"""The flags of Megatron's that `train` and `plan` share, with Megatron's names and meanings."""

import math
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace

from mindspeed_muon.plugin import MuonOptimizerFeature


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"got {text!r}; give an integer above 0")
    return int(text)


def whole_number(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"got {text!r}; give an integer of 0 or more")
    return int(text)


def non_negative(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise ArgumentTypeError(f"got {text!r}; give a finite number of 0 or more")
    return float(text)


def add_model_flags(parser: ArgumentParser) -> None:
    model = parser.add_argument_group("model, as in Megatron")
    for name in (
        "num-layers",
        "hidden-size",
        "ffn-hidden-size",
        "num-attention-heads",
        "num-query-groups",
        "kv-channels",
        "seq-length",
        "max-position-embeddings",
        "num-experts",
        "moe-ffn-hidden-size",
        "moe-shared-expert-intermediate-size",
        "mtp-num-layers",
    ):
        model.add_argument(f"--{name}", type=positive_int, metavar="N")
    for name in ("group-query-attention", "swiglu", "qk-layernorm", "untie-embeddings-and-output-weights", "bf16"):
        model.add_argument(f"--{name}", action="store_true")
    model.add_argument("--disable-bias-linear", action="store_false", dest="add_bias_linear")
    model.add_argument("--add-qkv-bias", action="store_true")
    model.add_argument("--normalization", choices=["LayerNorm", "RMSNorm"], default="LayerNorm")
    positions = ["learned_absolute", "rope", "none"]
    model.add_argument("--position-embedding-type", choices=positions, default=positions[0])

    layout = parser.add_argument_group("parallelism, as in Megatron")
    for kind in ("tensor", "pipeline", "expert"):
        layout.add_argument(f"--{kind}-model-parallel-size", type=positive_int, default=1, metavar="N")
    for name in ("expert-tensor-parallel-size", "num-layers-per-virtual-pipeline-stage", "ddp-bucket-size"):
        layout.add_argument(f"--{name}", type=positive_int, metavar="N")
    for name in ("use-distributed-optimizer", "overlap-grad-reduce", "overlap-param-gather", "grad-reduce-in-bf16"):
        layout.add_argument(f"--{name}", action="store_true")


def add_muon_flags(parser: ArgumentParser) -> None:
    MuonOptimizerFeature().register_args(parser)
    # Left out unless typed, so that a host with a Muon of its own gives its default, as it does in a launch script.
    parser._option_string_actions["--muon-tp-mode"].default = SUPPRESS


def complete_model_flags(args: Namespace, world_size: int, context_parallel_size: int = 1) -> None:
    """Fill in what Megatron would derive, and refuse sizes that do not fit together."""
    tp, pp, ep = args.tensor_model_parallel_size, args.pipeline_model_parallel_size, args.expert_model_parallel_size
    expert_tp = args.expert_tensor_parallel_size = args.expert_tensor_parallel_size or tp
    if args.kv_channels is None:
        require_multiple("--hidden-size", args.hidden_size, "--num-attention-heads", args.num_attention_heads)
        args.kv_channels = args.hidden_size // args.num_attention_heads
    if args.ffn_hidden_size is None:
        args.ffn_hidden_size = max(64, args.hidden_size * 8 // 3 // 64 * 64) if args.swiglu else 4 * args.hidden_size
    if args.group_query_attention:
        args.num_query_groups = args.num_query_groups or 1
    else:
        args.num_query_groups = args.num_attention_heads
    args.max_position_embeddings = args.max_position_embeddings or args.seq_length

    require_multiple("--num-attention-heads", args.num_attention_heads, "--num-query-groups", args.num_query_groups)
    require_multiple("--num-attention-heads", args.num_attention_heads, "--tensor-model-parallel-size", tp)
    if tp % args.num_query_groups:  # later Megatrons let several ranks share a group
        require_multiple("--num-query-groups", args.num_query_groups, "--tensor-model-parallel-size", tp)
    require_multiple("--ffn-hidden-size", args.ffn_hidden_size, "--tensor-model-parallel-size", tp)
    require_multiple("the number of ranks", world_size, "TP x PP x CP", tp * pp * context_parallel_size)
    require_multiple("the number of ranks", world_size, "expert-TP x EP x PP", expert_tp * ep * pp)
    if args.num_experts:
        args.moe_ffn_hidden_size = args.moe_ffn_hidden_size or args.ffn_hidden_size
        require_multiple("--num-experts", args.num_experts, "--expert-model-parallel-size", ep)
        require_multiple("--moe-ffn-hidden-size", args.moe_ffn_hidden_size, "--expert-tensor-parallel-size", expert_tp)
    elif ep > 1:
        raise ValueError("--expert-model-parallel-size needs --num-experts")
    if args.num_layers_per_virtual_pipeline_stage and pp == 1:
        raise ValueError("--num-layers-per-virtual-pipeline-stage needs --pipeline-model-parallel-size above 1")
    args.data_parallel_size = world_size // (tp * pp * context_parallel_size)


def require_multiple(name: str, value: int, divisor_name: str, divisor: int) -> None:
    if value % divisor:
        raise ValueError(f"{name} ({value}) must be a multiple of {divisor_name} ({divisor})")
