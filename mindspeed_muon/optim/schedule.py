"""A linear warm-up, a cosine decay and then a constant learning rate."""

import math
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from mindspeed_muon.config.values import NON_NEGATIVE, POSITIVE, integer_from
from mindspeed_muon.optim.grouping import checks


class CosineAnnealingWarmup(LRScheduler):
    """From `init_lr` up to `base_lr` in `warmup_steps`, then down to `anneal_lr` in `anneal_steps` more.

    A group whose own rate is not `base_lr` follows the same curve, scaled in proportion.

    Args:
        optimizer: Whose groups' rates it sets.
        init_lr: The rate of the first step.
        base_lr: The rate at the end of the warm-up.
        anneal_lr: The rate at the end of the cosine, and from then on.
        warmup_steps, anneal_steps: The lengths of the two phases.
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
        self.base_lr = checks.check("base_lr", base_lr, POSITIVE)
        self.init_lr = checks.check("init_lr", init_lr, NON_NEGATIVE)
        self.anneal_lr = checks.check("anneal_lr", anneal_lr, NON_NEGATIVE)
        for name, rate in {"init_lr": init_lr, "anneal_lr": anneal_lr}.items():
            checks.require(rate <= base_lr, name, rate, f"at most base_lr, {base_lr}")
        self.warmup_steps = checks.check("warmup_steps", warmup_steps, integer_from(0))
        self.anneal_steps = checks.check("anneal_steps", anneal_steps, integer_from(0))
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        step = self.last_epoch
        if step < self.warmup_steps:
            rate = self.init_lr + (self.base_lr - self.init_lr) * step / self.warmup_steps
        elif step < self.warmup_steps + self.anneal_steps:
            left = (1 + math.cos(math.pi * (step - self.warmup_steps) / self.anneal_steps)) / 2
            rate = self.anneal_lr + (self.base_lr - self.anneal_lr) * left
        else:
            rate = self.anneal_lr
        return [peak * rate / self.base_lr for peak in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        return dict(checks.without_numpy(super().state_dict()))
