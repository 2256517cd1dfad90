"""The Adam that Megatron expects from Apex or Transformer Engine. On its fallback, torch's, it cannot resume."""

from typing import Any

import torch
from torch.optim.adam import adam
from torch.optim.adamw import adamw


class GroupStepAdam(torch.optim.Optimizer):
    """torch's arithmetic, with `step` kept in each group and not beside each parameter's moments."""

    def __init__(self, params: Any, adam_w_mode: bool = True, capturable: bool = False, **defaults: Any) -> None:
        super().__init__(params, {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0, **defaults})
        self.adam_w_mode = adam_w_mode

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            taken = group.get("step", 0)
            group["step"] = taken + 1  # in empty groups too: torch_dist saves only the groups of rank 0
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            (adamw if self.adam_w_mode else adam)(
                parameters,
                [parameter.grad for parameter in parameters],
                [self._moment(parameter, "exp_avg") for parameter in parameters],
                [self._moment(parameter, "exp_avg_sq") for parameter in parameters],
                [],
                [torch.tensor(float(taken)) for _ in parameters],
                amsgrad=False,
                maximize=False,
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                **{name: group[name] for name in ("lr", "eps", "weight_decay")},
            )

    def _moment(self, parameter: torch.Tensor, name: str) -> torch.Tensor:
        state = self.state[parameter]
        if name not in state:
            state[name] = torch.zeros_like(parameter)
        return state[name]


def replace_fallback(optimizer_package: Any) -> None:
    if optimizer_package.Adam is torch.optim.AdamW:
        optimizer_package.Adam = optimizer_package.distrib_optimizer.Adam = GroupStepAdam
        optimizer_package.distrib_optimizer.HAVE_APEX_OR_TE = True
        optimizer_package.USING_PYTORCH_OPTIMIZER = False  # from 0.15, which otherwise names torch's class itself
