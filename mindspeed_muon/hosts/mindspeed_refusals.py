"""Features of MindSpeed that Muon cannot honour."""

import sys
from collections.abc import Callable

# By what stands in their way.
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


def refuse_mindspeed_features(option: Callable[[str], object]) -> None:
    for reason, names in MINDSPEED_REFUSALS.items():
        for name in filter(option, names):
            raise ValueError(f"--{name.replace('_', '-')} {reason}; remove it, or use --optimizer adam")
    if option("optimizer_selection") == "fused_ema_adamw":
        raise ValueError("--optimizer-selection fused_ema_adamw would average no matrix under Muon; use fused_adamw")


def refuse_mindspeed_llm() -> None:
    if "mindspeed_llm" in sys.modules:
        raise ValueError(
            "MindSpeed-LLM has a training loop and checkpoint code of its own, which would save stale weights and "
            "incomplete state under mindspeed_muon; use Megatron's pretrain_gpt.py with MindSpeed, see docs/hosts.md"
        )
