"""The torch optimizer inside Megatron's. It has the groups and the state that callers see, and calls the engine."""

from collections.abc import Callable
from typing import Any

import torch

from mindspeed_muon.core.engine import Engine, Iteration
from mindspeed_muon.core.plan.storage import Shard
from mindspeed_muon.core.rules import Lion, Muon, Rates
from mindspeed_muon.mcore.parameter_groups import Grouping
from mindspeed_muon.mcore.routing import ModelParameter
from mindspeed_muon.mcore.shards import OwnedShard, RankState


class InnerOptimizer(torch.optim.Optimizer):
    def __init__(self, owned: RankState, shards: dict[ModelParameter, tuple[Shard, bool]], grouping: Grouping) -> None:
        """`shards` has what this rank owns of each parameter, and whether it is the main replica of that."""
        self._owned, self._host_config = owned, grouping.host_config
        owned.shards = [OwnedShard(p, shard, owned.rule(p.record), main, self) for p, (shard, main) in shards.items()]
        # Empty groups stay, so that tensor-parallel partners go through theirs in one order.
        logged = grouping.logged_keys(owned.topology.pp)
        keys = [key for key in dict.fromkeys(owned.trainable.values()) if key not in logged] + logged
        self._members = [[shard for shard in owned.shards if owned.trainable[shard.parameter] == key] for key in keys]
        groups = list(map(grouping.group, keys))
        for group, members in zip(groups, self._members, strict=True):
            group["params"] = [shard.master for shard in members]
        super().__init__(groups, {})
        self._engines = [self._engine(members) if members else None for members in self._members]
        for shard in owned.shards:
            shard.state()

    def _engine(self, members: list[OwnedShard]) -> Engine:
        records = [shard.record for shard in members]
        return Engine(members[0].rule, records, self._owned.topology.tp_group(records[0]))

    def follow_groups(self) -> None:
        """Take up masters that a caller has replaced in `param_groups`, as one that offloads them does."""
        if [len(group["params"]) for group in self.param_groups] != list(map(len, self._members)):
            raise ValueError("parameters were added to or taken from param_groups; build the optimizer again")
        ours = {shard.master for shard in self._owned.shards}
        for group, members in zip(self.param_groups, self._members, strict=True):
            for name in filter(group.get, ("maximize", "amsgrad", "nesterov", "dampening")):
                raise ValueError(f"a group in param_groups sets {name}, which Muon would not read there; remove it")
            for master, shard in zip(group["params"], members, strict=True):
                if master is not shard.master:
                    if master in ours:
                        raise ValueError(f"{shard.record.name} was moved within param_groups; keep their order")
                    moments = self.state.pop(shard.master, {})
                    self.state[master], shard.master = self.state.get(master) or moments, master
                self.state.setdefault(master, {})

    @torch.no_grad()
    def step(self, watch: Callable[[Iteration], Iteration] | None = None) -> None:  # type: ignore[override]
        for group, members, engine in zip(self.param_groups, self._members, self._engines, strict=True):
            if engine is not None:
                iteration = watch(engine.rule.batcher.iteration) if watch and isinstance(engine.rule, Muon) else None
                gradients: list[Any] = [shard.master.grad for shard in members]
                engine.step([shard.state() for shard in members], gradients, self._rates(group, engine), iteration)
            for shard in members:
                shard.steps += 1

    def _rates(self, group: dict[str, Any], engine: Engine) -> Rates:
        muon, host = self._owned.config, self._host_config
        rest: tuple[float, ...] = (
            *group.get("betas", (host.adam_beta1, host.adam_beta2)),
            group.get("eps", host.adam_eps),
        )
        if isinstance(engine.rule, Muon):
            rest = group.get("momentum", muon.momentum), muon.beta2
        elif isinstance(engine.rule, Lion):
            rest = group.get("betas", (muon.lion_beta1, muon.lion_beta2))
        return Rates(*map(float, (group["lr"], group["weight_decay"], *rest)))
