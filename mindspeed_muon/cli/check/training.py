"""A small real model, trained data-parallel over all ranks."""

import shutil
import uuid
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_muon import hosts
from mindspeed_muon.cli.check.numerics import require
from mindspeed_muon.cli.train import arguments, checkpoints, switch_on
from mindspeed_muon.cli.train.trainer import Trainer
from mindspeed_muon.config.settings import CHOICES
from mindspeed_muon.core.agreement import failing_together, gather
from mindspeed_muon.core.self_check import SelfCheckError
from mindspeed_muon.hosts.megatron.behaviours import require_all
from mindspeed_muon.mcore.checkpoint.checksums import checksum
from mindspeed_muon.mcore.checkpoint.header import FORMAT_VERSION

LAYER_WISE = "--use-distributed-optimizer"
OVERLAP = f"{LAYER_WISE} --overlap-grad-reduce --overlap-param-gather --ddp-bucket-size 10000"


def make_trainer(flags: str) -> Trainer:
    size = dist.get_world_size()
    small = "--hidden-size 64 --seq-length 16 --micro-batch-size 1 --disable-bias-linear --adam-eps 1e-4"
    unchecked = "" if "--optimizer adam" in flags else "--muon-check-interval 0"  # so that a fault fails its own line
    args = arguments.parse(f"{small} --global-batch-size {2 * size} {unchecked} {flags}", size)
    switch_on(args)
    return Trainer.build(args)


def _weights(trainer: Trainer) -> Tensor:
    trainer.finish_weight_sync()
    named = dict(trainer.models[0].named_parameters())  # by name: under overlap MindSpeed 2.1.0 reorders them
    return torch.cat([named[name].detach().float().flatten() for name in sorted(named)])


def behaviours() -> str:
    make_trainer("")  # for its process groups
    return require_all(hosts.current())


def checked_steps(hidden_size: int) -> str:
    """With the check that a run makes of itself, at the precision that a run has."""
    cases = {mode: f"{OVERLAP} --muon-grad-sync {mode}" for mode in CHOICES["grad_sync"]}
    cases["NorMuon"] = f"{LAYER_WISE} --muon-variant normuon --muon-nesterov"
    cases["narrow, offloaded state"] = f"{LAYER_WISE} --muon-master-remainders --muon-state-dtype bf16 --muon-offload"
    model, faults = f"--bf16 --swiglu --hidden-size {hidden_size} --num-layers 1 --seq-length 64", []
    for name, flags in {"replicated": "", **cases}.items():
        trainer = make_trainer(f"{model} {flags} --muon-check-interval 1")
        try:
            for _ in range(2):
                if trainer.step().grad_norm is None:
                    faults.append(f"{name}: the gradient is not finite")
        except SelfCheckError as error:
            faults.append(f"{name}: {error.fault}")
    require(faults)
    return f"replicated, {', '.join(cases)}"


def overlap() -> str:
    """The yardstick is replicated training, which communicates through Megatron's code alone. In fp32 both agree."""
    moves, faults = {}, []
    modes = {mode: f"{OVERLAP} --muon-grad-sync {mode}" for mode in CHOICES["grad_sync"]}
    for name, flags in {"replicated": "", "layer-wise": LAYER_WISE, **modes}.items():
        trainer = make_trainer(f"{flags} --muon-fp32-matmul-prec highest")
        start = _weights(trainer)
        for _ in range(3):
            trainer.step()
        moves[name] = _weights(trainer) - start
        if len(set(gather(checksum(FORMAT_VERSION, moves[name])))) > 1:
            faults.append(f"the ranks' weights differ after {name} training")
    errors = {name: float((move - moves["replicated"]).norm() / move.norm()) for name, move in moves.items()}
    require(faults + [f"{name} training is off by {error:.2g}" for name, error in errors.items() if not error < 0.02])
    return f"layer-wise and overlapped steps are within {max(errors.values()):.1g} of replicated ones"


def save_and_load(parent: Path) -> str:
    directory, faults = parent / f"muon-check-{gather(uuid.uuid4().hex[:8])[0]}", []
    try:
        _require_shared(directory)
        for form in ("torch", "torch_dist"):
            saved, loaded = (make_trainer(f"--bf16 {OVERLAP} --ckpt-format {form}") for _ in range(2))
            saved.args.save = loaded.args.load = directory / form
            saved.step()
            checkpoints.save(saved)
            checkpoints.load(loaded)
            if not all(map(torch.equal, _everything(saved), _everything(loaded))):
                faults.append(f"{form} did not load what was saved")
        dist.barrier()
    finally:
        if dist.get_rank() == 0:
            shutil.rmtree(directory, ignore_errors=True)
    require(faults)
    return "torch and torch_dist"


def _require_shared(directory: Path) -> None:
    with failing_together(RuntimeError):
        if dist.get_rank() == 0:
            directory.mkdir()
    if False in (seen := gather(directory.is_dir())):
        raise RuntimeError(f"rank {seen.index(False)} does not see {directory}; give --save a directory that all share")


def _everything(trainer: Trainer) -> list[Tensor]:
    return [_weights(trainer), *(t for shard in trainer.optimizer.owned.shards for t in shard.to_save().values())]
