"""Options of the host that Muon cannot honour. Both the feature and `build_optimizer` refuse them from here."""

import os
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from mindspeed_muon.config import MuonConfig
from mindspeed_muon.config.of_host import ADAM_DEFAULTS, INTERLEAVE_GLU
from mindspeed_muon.config.resolving import with_recipes_part
from mindspeed_muon.config.spelling import host_flag
from mindspeed_muon.hosts import LLM_ADAPTOR
from mindspeed_muon.hosts.megatron import memory_flags, releases
from mindspeed_muon.hosts.megatron.cuda_graphs import graph_kind
from mindspeed_muon.hosts.mindspeed.refusals import packs_documents, refused_features

_REFUSED = {
    "use_legacy_models": "--use-legacy-models: Muon knows the weight layouts of megatron.core models only; remove it",
    "yaml_cfg": "--yaml-cfg: Megatron drops Muon's flags when it reads a YAML file; pass the settings as flags",
    "moe_single_grouped_weight": "--moe-single-grouped-weight: Muon cannot see into a GroupedTensor; remove it",
    "moe_single_grouped_bias": "--moe-single-grouped-bias: Muon cannot see into a GroupedTensor; remove it",
    "optimizer_cuda_graph": "--optimizer-cuda-graph: a step of Muon reads the gradient norm on the CPU; remove it",
    "embedding_min_norm": "--embedding-min-norm: Muon does not bound the embeddings' norms; remove it",
    "dsa_indexer_clip_grad": "--dsa-indexer-clip-grad: Muon clips the indexer with the rest; remove it",
    "dump_param_to_param_group_map": "--dump-param-to-param-group-map: Muon's groups are its own; remove it",
}

# These shape the host's own reduce-scatter and gather, which the other ways to sum the gradients do not go through.
_SLICED_ONLY = {
    "fp8_param_gather": "--fp8-param-gather",
    "fp4_param_gather": "--fp4-param-gather",
    "pad_buckets_for_high_nccl_busbw": "--ddp-pad-buckets-for-high-nccl-busbw",
    "param_and_grad_buffer_pad": "--param-and-grad-buffer-pad",
    "reset_bucket_group_order": "--reset-bucket-group-order",
    "reduce_scatter_with_fp32_accumulation": "--ddp-reduce-scatter-with-fp32-accumulation",
}
NEEDS_SLICES = "it needs --use-distributed-optimizer and the default --muon-grad-sync; use those, or remove it"
_OUTSIDE_THE_BUCKETS = {
    "param_name_patterns_for_fp32_local_accumulation": "--ddp-param-name-patterns-for-fp32-local-accumulation",
    "grad_buffer_offload": "--grad-buffer-offload",
}
_WRITES_EVERY_TP_RANK = 18


def refuse_unsupported(muon: MuonConfig, *sources: object) -> None:
    """Raise one error, with a line for each cause.

    `sources` are Megatron's arguments or configs. Under MindSpeed they may lack fields or hold raw strings.
    """
    options = _Options(sources)
    asserted = list(_asserted(muon, options))
    causes = [
        *asserted,
        *(message for name, message in _REFUSED.items() if options(name)),
        *refused_features(options),
        *(cause for source in sources for cause in memory_flags.refusals(source)),
        *_of_buckets(muon, options),
        *_of_the_update(muon, options),
        *_of_checkpoints(options),
    ]
    if causes:
        raise (AssertionError if asserted else ValueError)(with_recipes_part("\n".join(dict.fromkeys(causes)), muon))


@dataclass
class _Options:
    sources: Sequence[object]

    def __call__(self, name: str) -> object:
        """The first value that is set."""
        return next(filter(None, (getattr(source, name, None) for source in self.sources)), None)

    def size(self, name: str) -> int:
        return int(str(self(name) or 1))

    def has(self, name: str) -> bool:
        return any(hasattr(source, name) for source in self.sources)


def _asserted(muon: MuonConfig, option: _Options) -> Iterator[str]:
    """These raise AssertionError, as they do in MindSpeed's own Muon."""
    if option("fp16"):
        yield "--fp16: Muon does not support fp16; use --bf16 or fp32"
    for name in ("use_custom_fsdp", "use_megatron_fsdp", "use_torch_fsdp2"):
        if option(name):
            yield f"{host_flag(name)}: Muon does not work with FSDP; use --use-distributed-optimizer to shard its state"
    if option("overlap_param_gather") and not muon.layer_wise:
        yield "--overlap-param-gather needs layer-wise Muon; add --use-distributed-optimizer"
    if option("overlap_param_gather") and not option("overlap_grad_reduce"):
        yield "--overlap-param-gather needs --overlap-grad-reduce; add it"


def _of_buckets(muon: MuonConfig, option: _Options) -> Iterator[str]:
    for name, its_flag in _OUTSIDE_THE_BUCKETS.items():
        if muon.layer_wise and (option(name) or option(f"ddp_{name}")):
            yield f"{its_flag}: layer-wise Muon keeps every gradient in its bucket; remove it"
    if muon.is_sliced:
        return
    for name, its_flag in _SLICED_ONLY.items():
        if option(name) or option(f"ddp_{name}"):
            yield f"{its_flag}: {NEEDS_SLICES}"
    if (instances := option.size("num_distributed_optimizer_instances")) > 1:
        yield f"--num-distributed-optimizer-instances {instances}: {NEEDS_SLICES}"
    if muon.layer_wise and option("nccl_ub"):
        yield f"--use-nccl-ub: {NEEDS_SLICES}"
    if muon.layer_wise and option("overlap_param_gather") and graph_kind(option):
        yield (
            "--external-cuda-graph, or this --cuda-graph-impl or --cuda-graph-scope, works with "
            "--overlap-param-gather only under the default --muon-grad-sync; remove one of the three"
        )


def _of_the_update(muon: MuonConfig, option: _Options) -> Iterator[str]:
    if muon.master_remainders and option.has("bf16") and not option("bf16"):
        yield "--muon-master-remainders completes bf16 weights, and these are fp32; add --bf16, or remove it"
    if re.search("-(param|wgrad)-", str(option("tensor_metrics"))):
        yield (
            "--tensor-metrics reads parameters and their gradients from Megatron's own optimizers only; "
            "remove those metrics, and see --muon-log-interval"
        )
    if any(getattr(source, "decoupled_weight_decay", True) is False for source in option.sources):
        yield "decoupled_weight_decay=False: Muon's weight decay is always decoupled; leave it True"
    for name in ("gtp_weight_remat_size", "expert_gtp_weight_remat_size"):
        if option.size(name) > 1:
            yield f"{name} {option.size(name)} (GTP) shards weights in a way that Muon cannot see; remove it"
    for name in INTERLEAVE_GLU:
        if muon.split_glu and option(name) and not muon.is_from_recipe("split_glu"):
            yield f"--muon-split-glu needs gate and up apart, which {host_flag(name)} interleaves; remove one"
    if muon.qk_clip and any(map(_hosts_clip, option.sources)):
        yield "qk_clip is set for Muon and in the TransformerConfig, so it would run twice; unset the second"
    skips_clip = muon.is_from_recipe("qk_clip") and option("qk_layernorm") and not option("multi_latent_attention")
    if muon.qk_clip and not skips_clip and option("reset_attention_mask") and not packs_documents():
        yield (
            "--qk-clip takes its maximum under the causal mask, not that of --reset-attention-mask; "
            "remove one, or pack the sequences"
        )
    if (
        muon.log_interval
        and option.has("tensorboard_dir")
        and not (option("tensorboard_dir") or option("wandb_project"))
    ):
        yield "--muon-log-interval has nowhere to write; add --tensorboard-dir or --wandb-project"
    for name, default in ADAM_DEFAULTS.items():
        if muon.scalar_optimizer == "lion" and float(str(option(name) or default)) != default:
            yield (
                f"{host_flag(name)} has no effect with --muon-scalar-optimizer lion; "
                "remove it, and see --lion-beta1 and --lion-beta2"
            )


def _of_checkpoints(option: _Options) -> Iterator[str]:
    form = option("ckpt_format")
    if option("non_persistent_ckpt_type") == "local":
        yield "--non-persistent-ckpt-type local: Muon saves to a shared directory only; use global"
    if option("non_persistent_ckpt_type") == "global" and form == "torch":
        yield "--non-persistent-ckpt-type global saves sharded checkpoints; use --ckpt-format torch_dist"
    if (option("save") or option("load")) and form not in (None, "torch", "torch_dist"):
        yield f"--ckpt-format {form}: Muon's state has no such format; use torch_dist"
    for name in ("save", "non_persistent_global_ckpt_dir"):
        try:
            if option(name):
                require_writable(str(option(name)), host_flag(name))
        except ValueError as error:
            yield str(error)
    if option("save") and form == "torch" and option("num_experts"):
        kinds = "tensor_model", "expert_tensor", "expert_model"
        yield from _of_expert_files(*(option.size(f"{kind}_parallel_size") for kind in kinds))


def require_writable(root: str, its_flag: str = "--save") -> None:
    """Fail at start-up, and not at the first save, if `root` cannot be written. It makes no folder."""
    if "://" in root:
        raise ValueError(f"{its_flag}: Muon saves to a file system, and {root} is an object store")
    folder = Path(root).absolute()
    try:
        tempfile.TemporaryFile(dir=next(path for path in (folder, *folder.parents) if os.path.lexists(path))).close()
    except OSError as error:
        raise ValueError(f"{its_flag}: cannot write to {root}: {error.strerror}") from error


def _hosts_clip(source: object) -> bool:
    is_model_config = hasattr(source, "kv_channels") and not hasattr(source, "save")
    return is_model_config and releases.imported() >= releases.HAS_OWN_MUON and bool(getattr(source, "qk_clip", False))


def _of_expert_files(tp: int, expert_tp: int, ep: int) -> Iterator[str]:
    writes_every_tp_rank = releases.imported() >= _WRITES_EVERY_TP_RANK or LLM_ADAPTOR in sys.modules
    if tp % expert_tp:
        yield (
            f"--ckpt-format torch names its files by TP rank, so at --expert-tensor-parallel-size {expert_tp} "
            "the shards of an expert would overwrite each other; use torch_dist"
        )
    elif ep > 1 and expert_tp * ep < tp and not writes_every_tp_rank:
        yield (
            f"--ckpt-format torch: this Megatron writes the files of {expert_tp * ep} of the {tp} TP ranks only, "
            "because there are fewer expert shards than TP ranks; use torch_dist"
        )
