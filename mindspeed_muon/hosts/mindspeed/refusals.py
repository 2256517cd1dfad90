"""Features of MindSpeed and MindSpeed-LLM that Muon cannot honour."""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from mindspeed_muon.config.spelling import host_flag
from mindspeed_muon.hosts import LLM_ADAPTOR

# The features' options, by the reason for refusing them.
MINDSPEED_REFUSALS = {
    "works on the inside of Megatron's own optimizers": (
        "quant_states",
        "quant_grads",
        "virtual_optimizer",
        "compress_optimizer",
        "fp8_reuse_quantized_weight",
        "enable_expert_placement",
        "ttp_enabled",
        "enable_high_availability",
        "enable_elastic_training",
    ),
    "rearranges the buffers and hooks through which Muon communicates": (
        "layerzero",
        "smart_swap",
    ),
    "shards or copies weights in a way that Muon cannot see": (
        "tp_2d",
        "unaligned_linear",
        "balanced_moe_experts",
        "dist_train",
        "layerwise_disaggregated_training",
    ),
    "replaces the host's set-up or saving, which Muon relies on": ("auto_settings", "qad_enable", "ckpt_acceleration"),
}


def refuse_local_updates(args: object) -> None:
    """This option is checked separately, because it is switched on even when its value is zero."""
    if getattr(args, "lu_lora_final_layer_index", None) is not None:
        raise ValueError(
            "--lu-lora-final-layer-index updates adapters by a rule of its own, past Muon's master weights; "
            "remove it, or use --optimizer adam"
        )


def refuse_moving_reference(args: Any, saved_args: object) -> None:
    """Call it on a resume. MindSpeed-LLM loads DPO's reference from --ref-model, else from --load."""
    is_dpo_resume = getattr(args, "stage", None) == getattr(saved_args, "stage", None) == "dpo"
    # The reference's own load comes through here too, and it leaves out the adapters of --lora-load.
    if not is_dpo_resume or getattr(args, "is_load_refer", False) or getattr(args, "lora_load", None):
        return
    if Path(args.ref_model or args.load).resolve() == Path(args.load).resolve():
        raise ValueError(
            f"--stage dpo: --load {args.load} resumes a DPO run, and MindSpeed-LLM would take those trained weights "
            "for the reference; give --ref-model the checkpoint that the run started from"
        )


def refused_features(option: Callable[[str], object]) -> Iterator[str]:
    for reason, names in MINDSPEED_REFUSALS.items():
        for name in names:
            if option(name) and option(name) != "disable":  # MindSpeed-MM's Qwen3.5 config spells "off" so
                yield f"{host_flag(name)} {reason}; remove it, or use --optimizer adam"
    if option("ai_framework") == "mindspore":
        yield "--ai-framework mindspore: Muon runs on PyTorch only; remove it, or use --optimizer adam"
    if option("optimizer_selection") == "fused_ema_adamw":
        yield "--optimizer-selection fused_ema_adamw would average no matrix under Muon; use fused_adamw"


def packs_documents() -> bool:
    """Whether --reset-attention-mask packs the sequences, as in MindSpeed-LLM, and does not merely mask them."""
    return LLM_ADAPTOR in sys.modules
