"""A linear warm-up, a cosine decay and then a constant learning rate."""

import math
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from mindspeed_muon.optim import checks


class CosineAnnealingWarmup(LRScheduler):
    """From `init_lr` up to `base_lr`, then down to `anneal_lr`.

    A group whose own rate is not `base_lr` is scaled in proportion during the warm-up and after the decay, but
    its cosine ends at `anneal_lr` itself.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        init_lr: float,
        base_lr: float,
        anneal_lr: float,
        warmup_steps: int,
        anneal_steps: int,
    ) -> None:
        checks.check_non_negative("base_lr", base_lr)
        checks.require(base_lr > 0, "base_lr", base_lr, "a number above 0")
        for name, rate in {"init_lr": init_lr, "anneal_lr": anneal_lr}.items():
            checks.check_non_negative(name, rate)
            checks.require(rate <= base_lr, name, rate, f"at most base_lr, {base_lr}")
        for name, steps in {"warmup_steps": warmup_steps, "anneal_steps": anneal_steps}.items():
            checks.require(type(steps) is int and steps >= 0, name, steps, "an integer of 0 or more")
        self.init_lr, self.base_lr, self.anneal_lr = init_lr, base_lr, anneal_lr
        self.warmup_steps, self.anneal_steps = warmup_steps, anneal_steps
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        step = self.last_epoch
        if step < self.warmup_steps:
            rate = self.init_lr + (self.base_lr - self.init_lr) * step / self.warmup_steps
        elif step < self.warmup_steps + self.anneal_steps:
            left = (1 + math.cos(math.pi * (step - self.warmup_steps) / self.anneal_steps)) / 2
            return [self.anneal_lr + (peak - self.anneal_lr) * left for peak in self.base_lrs]
        else:
            rate = self.anneal_lr
        return [peak * rate / self.base_lr for peak in self.base_lrs]
