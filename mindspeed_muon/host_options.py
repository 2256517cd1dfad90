"""Options of the host that Muon cannot honour. Both the feature and `build_optimizer` refuse them from here."""

import sys

from mindspeed_muon.config import MuonConfig

_NO_FSDP = "Muon does not work with FSDP; use --use-distributed-optimizer to shard its state"

# These raise AssertionError, as they do in MindSpeed's own Muon.
_ASSERTED = {
    "fp16": "--fp16: Muon does not support fp16; use --bf16 or fp32",
    "use_custom_fsdp": f"--use-custom-fsdp: {_NO_FSDP}",
    "use_torch_fsdp2": f"--use-torch-fsdp2: {_NO_FSDP}",
}

_REFUSED = {
    "fp8_param_gather": "--fp8-param-gather: Muon broadcasts bf16 or fp32 weights; remove it (fp8 compute can stay)",
    "optimizer_cpu_offload": "--optimizer-cpu-offload: Muon keeps its state on the device; "
    "remove it, and use --use-distributed-optimizer to shard the state",
    "use_precision_aware_optimizer": "--use-precision-aware-optimizer: Muon keeps masters and state in fp32; remove it",
    "ddp_pad_buckets_for_high_nccl_busbw": "--ddp-pad-buckets-for-high-nccl-busbw: "
    "Muon does not cut buckets into equal shards, so there is nothing to pad; remove it",
    "use_legacy_models": "--use-legacy-models: Muon knows the weight layouts of megatron.core models only; remove it",
    "yaml_cfg": "--yaml-cfg: Megatron drops Muon's flags when it reads a YAML file; pass the settings as flags",
}

# MindSpeed's features, by what stands in their way.
MINDSPEED_REFUSALS = {
    "works on the inside of Megatron's own optimizers": (
        "reuse_fp32_param",
        "quant_states",
        "quant_grads",
        "swap_optimizer",
        "virtual_optimizer",
        "compress_optimizer",
        "fp8_reuse_quantized_weight",
        "enable_expert_placement",
        "ttp_enabled",
    ),
    "rearranges the buffers and hooks through which Muon communicates": (
        "param_and_grad_buffer_pad",
        "reset_bucket_group_order",
        "layerzero",
        "moe_fb_overlap",
        "smart_swap",
    ),
    "shards or copies weights in a way that Muon cannot see": (
        "tp_2d",
        "unaligned_linear",
        "moe_tp_extend_ep",
        "balanced_moe_experts",
        "schedules_method",
        "dist_train",
    ),
    "replaces the host's set-up or saving, which Muon relies on": ("auto_settings", "qad_enable", "ckpt_acceleration"),
}

_ADAM_DEFAULTS = {"adam_beta1": 0.9, "adam_beta2": 0.999, "adam_eps": 1e-8}


def refuse_unsupported(muon: MuonConfig, *sources: object) -> None:
    """`sources` are Megatron's arguments or configs. Under MindSpeed they may lack fields or hold raw strings."""

    def option(name: str) -> object:
        return next(filter(None, (getattr(source, name, None) for source in sources)), None)

    for error_type, messages in ((AssertionError, _ASSERTED), (ValueError, _REFUSED)):
        for name, message in messages.items():
            if option(name):
                raise error_type(message)
    for reason, names in MINDSPEED_REFUSALS.items():
        for name in filter(option, names):
            raise ValueError(f"--{name.replace('_', '-')} {reason}; remove it, or use --optimizer adam")
    if option("optimizer_selection") == "fused_ema_adamw":
        raise ValueError("--optimizer-selection fused_ema_adamw would average no matrix under Muon; use fused_adamw")
    if option("overlap_param_gather"):
        if not muon.layer_wise:
            raise AssertionError("--overlap-param-gather needs layer-wise Muon; add --use-distributed-optimizer")
        if not option("overlap_grad_reduce"):
            raise AssertionError("--overlap-param-gather needs --overlap-grad-reduce; add it")
        if option("external_cuda_graph"):
            raise ValueError(
                "--external-cuda-graph skips the forward hooks that Muon's --overlap-param-gather needs; remove one"
            )
    if (instances := int(str(option("num_distributed_optimizer_instances") or 1))) > 1:
        raise ValueError(
            f"--num-distributed-optimizer-instances {instances}: Muon keeps one copy of its state over all "
            "data-parallel ranks; remove it"
        )
    if option("non_persistent_ckpt_type") == "local":
        raise ValueError("--non-persistent-ckpt-type local: Muon saves to a shared directory only; use global")
    if muon.qk_clip and option("reset_attention_mask"):
        raise ValueError(
            "--qk-clip takes its maximum under the causal mask, not that of --reset-attention-mask; "
            "remove one, or pack the sequences"
        )
    has_writers = any(hasattr(source, "tensorboard_dir") for source in sources)
    if muon.log_interval and has_writers and not (option("tensorboard_dir") or option("wandb_project")):
        raise ValueError("--muon-log-interval has nowhere to write; add --tensorboard-dir or --wandb-project")
    expert_tp, tp = (int(str(option(f"{name}_parallel_size") or 1)) for name in ("expert_tensor", "tensor_model"))
    if option("save") and option("ckpt_format") == "torch" and option("num_experts") and tp % expert_tp:
        raise ValueError(
            f"--ckpt-format torch names its files by TP rank, so at --expert-tensor-parallel-size {expert_tp} "
            "the shards of an expert would overwrite each other; use torch_dist"
        )
    for name, default in _ADAM_DEFAULTS.items():
        if muon.scalar_optimizer == "lion" and float(str(option(name) or default)) != default:
            raise ValueError(
                f"--{name.replace('_', '-')} has no effect with --muon-scalar-optimizer lion; "
                "remove it, and see --lion-beta1 and --lion-beta2"
            )


def refuse_mindspeed_llm() -> None:
    if "mindspeed_llm" in sys.modules:
        raise ValueError(
            "MindSpeed-LLM has a training loop and checkpoint code of its own, which would save stale weights and "
            "incomplete state under mindspeed_muon; use Megatron's pretrain_gpt.py with MindSpeed, see docs/hosts.md"
        )
