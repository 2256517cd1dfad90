"""`--save` and `--load`, in Megatron's directory layout. The megatron-core wheel has no `save_checkpoint`."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from torch.distributed.checkpoint import CheckpointException

from mindspeed_muon.cli.train.model import select_chunk
from mindspeed_muon.cli.train.trainer import Trainer
from mindspeed_muon.core.agreement import failing_together, gather
from mindspeed_muon.mcore.checkpoint import directory
from mindspeed_muon.mcore.checkpoint.data_files import find_unreadable, is_sharded
from mindspeed_muon.mcore.checkpoint.header import KEY, START_AFRESH, CheckpointError
from mindspeed_muon.mcore.checkpoint.rank_files import load_tensors, save_tensors
from mindspeed_muon.mcore.checkpoint.stand_ins import Loading, Saving
from mindspeed_muon.mcore.optimizer import MuonOptimizer
from mindspeed_muon.torch_compatibility import mend_distributed_save


def save(trainer: Trainer) -> None:
    args, optimizer, sharded = trainer.args, trainer.optimizer, trainer.args.ckpt_format == "torch_dist"
    trainer.finish_weight_sync()
    with directory.save_root(args.save, trainer.iteration) as root:
        target = directory.iteration_directory(root, trainer.iteration)
        with failing_together(CheckpointError):
            target.mkdir(parents=True, exist_ok=True)
        state = {"iteration": trainer.iteration, "schedule": trainer.scheduler.num_steps, **_models(trainer, sharded)}
        if not args.no_save_optim:
            if isinstance(optimizer, MuonOptimizer):
                optimizer = Saving(optimizer, None if sharded else target)
            state["optimizer"] = optimizer.sharded_state_dict(state) if sharded else optimizer.state_dict()
        if sharded:
            mend_distributed_save()
            dist_checkpointing.save(state, str(target))
        with failing_together(CheckpointError):
            if not sharded and parallel_state.get_expert_data_parallel_rank() == 0:
                save_tensors(state, _model_file(target))
        with failing_together(CheckpointError):
            if dist.get_rank() == 0:
                with directory.AtomicText(root / directory.TRACKER) as tracker:
                    tracker.write(str(trainer.iteration))


def load(trainer: Trainer) -> bool:
    """Returns whether there was a checkpoint. As in Megatron, a first run may name the directory it will save to."""
    args, optimizer = trainer.args, trainer.optimizer
    directory.finish_interrupted_swap(args.load)
    with failing_together(CheckpointError):
        iteration = directory.tracked_iteration(args.load)
        if iteration is None and ((args.load / directory.TRACKER).exists() or args.load != args.save):
            raise CheckpointError(f"{args.load / directory.TRACKER} is missing, or names no iteration")
    iteration = gather(iteration)[0]
    if iteration is None:
        return False
    source = directory.iteration_directory(args.load, iteration)
    sharded, resume = is_sharded(source), not (args.finetune or args.no_load_optim)
    path = source if sharded else _model_file(source)
    with failing_together(CheckpointError):
        if fault := find_unreadable(source, _model_file(source)):
            raise CheckpointError(fault)
        state = load_tensors(source / "common.pt" if sharded else path)
        _check_contents(state, path, resume, isinstance(optimizer, MuonOptimizer))
    if isinstance(optimizer, MuonOptimizer):
        optimizer = Loading(optimizer)
        optimizer.found(path, state)
    if sharded:
        wanted = _models(trainer, sharded=True)
        if resume:
            wanted["optimizer"] = optimizer.sharded_state_dict(wanted, is_loading=True)
        try:
            state = dist_checkpointing.load(wanted, str(source))
        except (Exception, CheckpointException) as error:
            raise CheckpointError(f"cannot load {source}: {error}") from error
    with failing_together(CheckpointError):
        _load_models(trainer, state, path)
    if resume:
        optimizer.load_state_dict(state["optimizer"])
    else:
        optimizer.reload_model_params()
    if not args.finetune:
        trainer.iteration = state["iteration"]
    trainer.scheduler.step(increment=state["schedule"] if resume else 0)
    return True


def _check_contents(state: Any, path: Path, resume: bool, is_muon: bool) -> None:
    if not isinstance(state, dict) or "schedule" not in state:
        raise CheckpointError(f"{path} was not written by mindspeed-muon train")
    if resume and "optimizer" not in state:
        raise CheckpointError(f"{path} holds no optimizer state; {START_AFRESH}")
    if resume and not is_muon and KEY in state["optimizer"]:
        raise CheckpointError(f"{path} holds Muon's state, not Adam's; {START_AFRESH}")


def _models(trainer: Trainer, sharded: bool) -> dict[str, Any]:
    states = {}
    for index, model in enumerate(trainer.models):
        select_chunk(index)
        states[f"model{index}"] = model.sharded_state_dict() if sharded else model.state_dict()
    return states


def _load_models(trainer: Trainer, state: dict[str, Any], path: Path) -> None:
    try:
        with torch.no_grad():
            for index, model in enumerate(trainer.models):
                model.load_state_dict(state[f"model{index}"])
    except (KeyError, RuntimeError) as error:
        raise CheckpointError(f"{path} does not fit this model: {error}") from error


def _model_file(target: Path) -> Path:
    name = f"mp_rank_{parallel_state.get_tensor_model_parallel_rank():02d}"
    if parallel_state.get_pipeline_model_parallel_world_size() > 1:
        name += f"_{parallel_state.get_pipeline_model_parallel_rank():03d}"
    if parallel_state.get_expert_model_parallel_world_size() > 1:
        name += f"_{parallel_state.get_expert_model_parallel_rank():03d}"
    return target / name / "model_optim_rng.pt"
