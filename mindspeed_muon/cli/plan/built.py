"""The real model on the meta device, taken as far as the run's own routing and refusals."""

import importlib
from argparse import Namespace
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from mindspeed_muon import hosts
from mindspeed_muon.cli.plan import repeated_experts
from mindspeed_muon.cli.plan.costs import StageModel
from mindspeed_muon.cli.plan.launch import Launch
from mindspeed_muon.cli.plan.stage_model import stage_model
from mindspeed_muon.cli.plan.stand_in_ranks import Finish
from mindspeed_muon.config import MuonConfig
from mindspeed_muon.config.spelling import flag
from mindspeed_muon.hosts.megatron.refusals import refuse_unsupported


class Built(NamedTuple):
    args: Namespace  # those that the costs depend on, as the host has settled them
    config: MuonConfig
    model: StageModel
    explanation: str | None
    notes: tuple[str, ...] = ()  # on how the model may differ from the run's


def intercept_the_factory(device_type: str, stages: int, launch: Launch, finish: Finish) -> None:
    """From the first module that is made among the ranks, no tensor has memory, until an optimizer is asked for."""
    examine = importlib.import_module("mindspeed_muon.mcore.build").examine
    check_buffers = importlib.import_module("mindspeed_muon.mcore.quantized").check_buffers
    explanation = importlib.import_module("mindspeed_muon.mcore.reporting.explain").explanation
    ddp = importlib.import_module("megatron.core.distributed").DistributedDataParallel
    make_module, make_ddp = nn.Module.__init__, ddp.__init__

    def make_first_module(module: nn.Module, *args: Any, **kwargs: Any) -> None:
        if dist.is_initialized():
            nn.Module.__init__ = make_module  # type: ignore[method-assign, assignment]
            _turn_to_meta()
        make_module(module, *args, **kwargs)

    def build(host: Any, config: Any, chunks: Sequence[Any], muon: MuonConfig, topology: Any, overrides: Any) -> None:
        torch.set_default_device(None)
        ddp.__init__ = make_ddp  # while a script sets up its model, the plugin makes every DDP a sliced one
        if (topology.pp.size(), topology.pp.rank()) != (stages, dist.get_rank() * stages // dist.get_world_size()):
            raise ValueError(
                "the plan needs --pipeline-model-parallel-size among the flags, and each stage's ranks to be "
                "consecutive; remove --use-tp-pp-dp-mapping or the encoder's own stages"
            )
        _require_cuda_for_kernels(muon, device_type)
        owned, grouping, _ = examine(host, config, chunks, muon, topology, overrides, device_type)
        if owned.doubt:
            raise ValueError(owned.doubt)
        whole = repeated_experts.repeat(owned.trainable)
        owned.trainable = {launch.with_quantization(parameter): owned.trainable[parameter] for parameter in whole}
        # Only now, since the model may have made the run fall back to another --muon-grad-sync.
        refuse_unsupported(owned.config, Namespace(**launch.unseen), chunks[0].ddp_config)
        check_buffers(list(owned.trainable), chunks, owned.config.is_sliced)
        launch.check_gather()
        model = stage_model(list(owned.trainable), chunks, owned.config.is_sliced, launch)
        table = explanation(owned, grouping) if muon.explain else None
        finish(Built(_settled(owned, config, chunks, device_type), owned.config, model, table))

    nn.Module.__init__ = make_first_module  # type: ignore[method-assign, assignment]
    vars(importlib.import_module("mindspeed_muon.hosts.megatron.host")).update(build=build)
    hosts.current().trust_release()


def _require_cuda_for_kernels(muon: MuonConfig, device_type: str) -> None:
    for name in ("use_syrk", "fused_kernels"):
        if getattr(muon, name) and device_type not in ("cuda", "meta"):
            raise ValueError(f"{flag(name)} selects a CUDA kernel, and this is a plan for --device {device_type}")


def _turn_to_meta() -> None:
    meta = torch.device("meta")
    torch.set_default_device(meta)
    for name in ("cuda", "npu"):
        if hasattr(torch, name):
            vars(getattr(torch, name)).update(current_device=lambda: meta)
            setattr(torch.Tensor, name, lambda tensor, *args, **kwargs: tensor)
    nn.modules.module.register_module_parameter_registration_hook(_without_memory)  # type: ignore[arg-type]


def _without_memory(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
    """For one that was made on a named device, or by a constructor that knows no default."""
    if parameter.is_meta:
        return parameter
    empty = nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)
    vars(empty).update(vars(parameter))
    return empty


def _settled(owned: Any, config: Any, chunks: Sequence[Any], device_type: str) -> Namespace:
    topology, ddp = owned.topology, chunks[0].ddp_config
    return Namespace(
        device=device_type,
        world_size=dist.get_world_size(),
        data_parallel_size=topology.dp.size() // topology.cp_size,
        context_parallel_size=topology.cp_size,
        tensor_model_parallel_size=topology.tp.size(),
        pipeline_model_parallel_size=topology.pp.size(),
        expert_model_parallel_size=topology.ep.size(),
        expert_tensor_parallel_size=topology.expert_tp.size(),
        num_distributed_optimizer_instances=ddp.num_distributed_optimizer_instances,
        grad_reduce_in_bf16=not ddp.grad_reduce_in_fp32,
        bf16=config.bf16,
        log_num_zeros_in_grad=config.log_num_zeros_in_grad,
    )
