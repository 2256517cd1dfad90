"""The torch optimizer inside Megatron's: it applies each group's rule to what this rank owns."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import megatron.core.optimizer
import torch
from torch import Tensor

from mindspeed_muon.config import MuonConfig
from mindspeed_muon.core.batching import scratch_bytes
from mindspeed_muon.core.lion import lion_step
from mindspeed_muon.core.muon import MuonUpdate, Rates
from mindspeed_muon.core.tensor_parallel import Iteration
from mindspeed_muon.mcore.holdings import Holding
from mindspeed_muon.mcore.topology import Topology

Step = Callable[[Sequence[Tensor], float, float], None]  # gradients, learning rate, weight decay


class OwnedUpdate(torch.optim.Optimizer):
    def __init__(
        self,
        groups: Sequence[tuple[dict[str, Any], list[Holding]]],
        config: MuonConfig,
        host_config: Any,
        topology: Topology,
    ) -> None:
        super().__init__([{**settings, "params": [h.master for h in held]} for settings, held in groups], {})
        self._config, self._host_config, self._topology = config, host_config, topology
        self._held = [held for _, held in groups]
        self.state.update({holding.master: holding.state for held in self._held for holding in held})
        self.watch: Callable[[Iteration], Iteration] | None = None
        self.bind_rules()

    def bind_rules(self) -> None:
        """Call again after changing a holding's step count, of which the host's Adam keeps its own copy."""
        self._rules = [self._rule(held) if held else None for held in self._held]

    def _rule(self, held: list[Holding]) -> Step:
        config, masters = self._config, [holding.master for holding in held]
        if held[0].record.blocks:
            update = MuonUpdate(held[0].rule, [h.record for h in held], self._topology.tp_group(held[0].record))
            states = [holding.state for holding in held]

            def step_matrices(gradients: Sequence[Tensor], lr: float, weight_decay: float) -> None:
                watched = self.watch(update.rule.batcher.iteration) if self.watch else None
                update.step(masters, gradients, states, Rates(lr, weight_decay, config.momentum, config.beta2), watched)

            return step_matrices
        if config.scalar_optimizer == "adam":
            return _HostAdam(held, self._host_config).step
        momenta = [holding.state["exp_avg"] for holding in held]
        betas, scratch = (config.lion_beta1, config.lion_beta2), scratch_bytes(config, masters[0].device.type)
        return lambda gradients, lr, decay: lion_step(masters, momenta, gradients, lr, decay, betas, scratch)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group, held, rule in zip(self.param_groups, self._held, self._rules, strict=True):
            if rule is not None:
                rule([master.grad for master in group["params"]], group["lr"], group["weight_decay"])
            for holding in held:
                holding.steps += 1


def host_adam() -> Any:
    """Transformer Engine's, Apex's or MindSpeed's fused AdamW, or else torch's. Looked up late, after any patching."""
    return megatron.core.optimizer.Adam


class _HostAdam:
    def __init__(self, held: list[Holding], host_config: Any) -> None:
        # The fused optimizers count steps per group, and state that began late has a count of its own.
        by_steps = defaultdict(list)
        for holding in held:
            by_steps[holding.steps].append(holding.master)
        adam = host_adam()
        # MindSpeed's needs the count as a tensor up to 26.0.0, and takes one later; the others want a number.
        count: Callable[[int], object] = torch.tensor if adam.__module__.startswith("mindspeed.") else int
        self._adam = adam(
            [{"params": masters, "step": count(steps)} for steps, masters in by_steps.items()],
            betas=(host_config.adam_beta1, host_config.adam_beta2),
            eps=host_config.adam_eps,
            **({"fused": True} if adam is torch.optim.AdamW else {}),
        )
        for holding in held:
            state = self._adam.state[holding.master] = dict(holding.state)
            if isinstance(self._adam, torch.optim.AdamW):
                state["step"] = holding.master.new_full((), holding.steps)

    def step(self, gradients: Sequence[Tensor], lr: float, weight_decay: float) -> None:
        """The host's optimizer reads the gradients off the masters."""
        for group in self._adam.param_groups:
            group.update(lr=lr, weight_decay=weight_decay)
        self._adam.step()
