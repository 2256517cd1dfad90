"""The training loop, with its progress lines and its summary."""

from argparse import Namespace

import torch.distributed as dist

from mindspeed_muon.cli.ranks import say
from mindspeed_muon.cli.train import checkpoints
from mindspeed_muon.cli.train.trainer import Step, Trainer
from mindspeed_muon.mcore.optimizer import MuonOptimizer


def train(args: Namespace, device_type: str) -> None:
    trainer = Trainer.build(args)
    if args.load:
        found = checkpoints.load(trainer)
        say(f"loaded {args.load}, at step {trainer.iteration}" if found else f"no checkpoint in {args.load} yet")
    if isinstance(trainer.optimizer, MuonOptimizer):
        trainer.optimizer.report()
    steps: list[Step] = []
    while trainer.iteration < args.train_iters:
        steps.append(trainer.step())
        stopping = trainer.iteration == args.train_iters or _is_due(trainer, args.exit_interval)
        if stopping or len(steps) == 1 or _is_due(trainer, args.log_interval):
            norm = "not finite, step skipped" if steps[-1].grad_norm is None else f"{steps[-1].grad_norm:.3f}"
            say(f"step {trainer.iteration:5}/{args.train_iters}  loss {steps[-1].loss:.4f}  gradient norm {norm}")
        for name, value in getattr(trainer.optimizer, "metrics", {}).items():
            say(f"  {name} {value:.4g}")
        if args.save and (stopping or _is_due(trainer, args.save_interval)):
            checkpoints.save(trainer)
            say(f"saved step {trainer.iteration} to {args.save}")
        if stopping:
            break
    say(f"validation loss {trainer.validation_loss():.4f} (nats per byte)")
    if timed := steps[1:] or steps:  # the first step also pays for warming up
        seconds = sum(step.seconds for step in timed)
        tokens = len(timed) * args.global_batch_size * args.seq_length
        say(f"{tokens / seconds:,.0f} tokens per second on {dist.get_world_size()} {device_type} ranks")
        say(f"the optimizer took {sum(step.optimizer_seconds for step in timed) / seconds:.0%} of each step")


def _is_due(trainer: Trainer, interval: int | None) -> bool:
    return interval is not None and trainer.iteration % interval == 0
