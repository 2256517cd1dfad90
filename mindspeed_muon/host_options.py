"""Options of the host that Muon cannot honour. Both the feature and `build_optimizer` refuse them from here."""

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

_ADAM_DEFAULTS = {"adam_beta1": 0.9, "adam_beta2": 0.999, "adam_eps": 1e-8}


def refuse_unsupported(muon: MuonConfig, *sources: object) -> None:
    """`sources` are Megatron's arguments or configs. Under MindSpeed they may lack fields or hold raw strings."""

    def option(name: str) -> object:
        return next(filter(None, (getattr(source, name, None) for source in sources)), None)

    for error_type, messages in ((AssertionError, _ASSERTED), (ValueError, _REFUSED)):
        for name, message in messages.items():
            if option(name):
                raise error_type(message)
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
    for name, default in _ADAM_DEFAULTS.items():
        if muon.scalar_optimizer == "lion" and float(str(option(name) or default)) != default:
            raise ValueError(
                f"--{name.replace('_', '-')} has no effect with --muon-scalar-optimizer lion; "
                "remove it, and see --lion-beta1 and --lion-beta2"
            )
