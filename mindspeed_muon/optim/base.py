"""What the optimizers share: checked groups, and a step that reduces, calls the engine and gathers.

One rank is the case in which it owns everything and sends nothing. DTensors are shared out by their meshes.
"""

import warnings
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_muon.config import SWITCH, Values
from mindspeed_muon.core.engine import Engine
from mindspeed_muon.core.memory import IN_BF16
from mindspeed_muon.core.plan.balance import Replicas
from mindspeed_muon.core.plan.ownership import plan_ownership
from mindspeed_muon.core.plan.records import Record
from mindspeed_muon.core.plan.storage import Shard, Storage
from mindspeed_muon.core.rules import AdamW, Muon, Rates, Rule
from mindspeed_muon.core.state import Keeping, State
from mindspeed_muon.optim import checks, dtensors, replicas, sharded
from mindspeed_muon.optim.checks import Group
from mindspeed_muon.optim.follower import Follower
from mindspeed_muon.optim.joining import JoinWatch

REMAINDER = "master_remainder"


class EngineOptimizer(torch.optim.Optimizer, ABC):
    _averages_gradients = False
    _shards_state = False  # over `_ranks`; otherwise they share only the work
    _why_no_dtensors: str | None = None
    _join_watch: JoinWatch | None = None
    _checked: object = None  # the DTensors as the ranks last compared them
    _keeping = Keeping()  # not an option of the groups, which a state dict would overwrite

    def __init__(
        self,
        params: Any,
        defaults: dict[str, Any],
        ranks: dist.ProcessGroup | None,
        state_dtype: torch.dtype | None,
        master_remainders: bool,
    ) -> None:
        checks.check("state_dtype", state_dtype, checks.among(None, torch.float32, torch.bfloat16))
        checks.check("master_remainders", master_remainders, SWITCH)
        self._keeping = Keeping(master_remainders, IN_BF16["bf16" if state_dtype == torch.bfloat16 else "fp32"])
        self._ranks = ranks if ranks is not None and ranks.size() > 1 else None
        self._plan: dict[Tensor, Storage] = {}
        self._engines: dict[object, Engine] = {}
        self._shards_state = self._shards_state and self._ranks is not None
        self._sharded_step = sharded.ShardedStep()
        super().__init__(params, defaults)
        if master_remainders and not any(p.dtype == torch.bfloat16 for g in self.param_groups for p in g["params"]):
            raise ValueError("master_remainders completes bf16 parameters, and there are none; cast the model first")

    def __getstate__(self) -> dict[str, Any]:
        if self._ranks is not None:
            raise TypeError("a sharded optimizer cannot be copied or pickled; use state_dict()")
        plans: Group = {"_ranks": None, "_plan": {}, "_engines": {}, "_sharded_step": sharded.ShardedStep()}
        return {**super().__getstate__(), **plans, "_keeping": self._keeping}

    @abstractmethod
    def _options(self, group: Group) -> Mapping[str, Values]:
        """What the group may set."""

    @abstractmethod
    def _record(self, parameter: Tensor, group: Group) -> Record: ...

    @abstractmethod
    def _rule(self, group: Group, like: Tensor, is_matrix: bool) -> Rule: ...

    @abstractmethod
    def _rates(self, group: Group) -> Rates: ...

    def _implied(self, group: Group) -> Group:
        """Options of other optimizers that describe what this group does anyway."""
        return {}

    def _check(self, group: Group) -> None:
        """Raise a ValueError for anything in the group that cannot be honoured."""
        for name, values in self._options(group).items():
            checks.check(name, group.get(name), values)
        checks.check_storage(group, self._why_no_dtensors)
        for parameter in group["params"]:
            self._check_dtype(parameter.dtype)

    def _check_dtype(self, dtype: torch.dtype) -> None:
        if (self._keeping.remainders and dtype == torch.float16) or (self._keeping.in_bf16 and dtype == torch.float64):
            option = "master_remainders" if dtype == torch.float16 else "state_dtype"
            raise ValueError(f"{option} cannot serve a parameter of dtype {dtype}; remove it, or use bf16")

    def _new_engine(self, rule: Rule, records: Sequence[Record]) -> Engine:
        return Engine(rule, records)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        try:
            self._check(group)
            for message in checks.unread_options(group, self._options(group), self._implied(group)):
                raise ValueError(message)
        except ValueError:
            self.param_groups.pop()
            raise
        for message in checks.misspelt_options(group, self._options(group)):
            warnings.warn(message, stacklevel=2)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:  # callers may edit a group between steps
            for message in checks.unread_options(group, self._options(group), self._implied(group)):
                warnings.warn(message.partition(":")[0] + " was put into a group that never reads it", stacklevel=2)
        with torch.no_grad():
            self._step()
        return loss

    def _step(self) -> None:
        for group in self.param_groups:  # a trainer may shard the model after the optimizer is built
            checks.check_storage(group, self._why_no_dtensors)
        everything = [parameter for group in self.param_groups for parameter in group["params"]]
        if any(p.grad is not None and p.grad.is_sparse for p in everything):
            raise ValueError("sparse gradients are not supported; make the embedding with sparse=False")
        if any(map(dtensors.is_dtensor, everything)):
            self._step_dtensors()
        whole = [parameter for parameter in everything if not dtensors.is_dtensor(parameter)]
        if whole and self._ranks and not self._ranks_may_leave(whole):
            self._step_replicas(self._ranks)
        else:
            for group, parameters in self._alike({p for p in whole if p.grad is not None}):
                self._update(group, parameters, [parameter.grad for parameter in parameters])

    def _alike(self, chosen: set[Tensor]) -> Iterator[tuple[Group, list[Tensor]]]:
        for group in self.param_groups:
            alike = defaultdict(list)
            for parameter in filter(chosen.__contains__, group["params"]):
                alike[parameter.device, parameter.dtype, getattr(parameter, "device_mesh", None)].append(parameter)
            yield from ((group, parameters) for parameters in alike.values())

    def _step_dtensors(self) -> None:
        places = {p: (g, i) for g in self.param_groups for i, p in enumerate(g["params"]) if dtensors.is_dtensor(p)}
        seen = [(dtensors.layout(p), p.device, p.grad is None) for p in places]
        if seen != self._checked:
            sharded.check({parameter: checks.name_of(*place) for parameter, place in places.items()})
            self._checked = seen
        together = []
        for group, parameters in self._alike({p for p in places if p.grad is not None}):
            gradients = [dtensors.own_part(parameter.grad, parameter) for parameter in parameters]
            for work in self._work(group, parameters, list(map(dtensors.local, parameters)), gradients):
                if sharded.needs_whole(work.rule):
                    together.append(work)
                else:
                    self._engine(work.rule, work.records).step(work.states, work.gradients, work.rates)
                    self._count_step(work)
        self._sharded_step(together)
        for work in together:
            self._count_step(work)

    def _ranks_may_leave(self, parameters: list[Tensor]) -> bool:
        self._join_watch = self._join_watch or JoinWatch(parameters)
        if (may_leave := self._join_watch.ranks_may_leave()) and self._shards_state:
            raise ValueError(
                "under DDP's join() a rank may stop stepping, and it holds a share of the state; "
                "use Muon with shard=True or MuonAdamW, or pass throw_on_early_termination=True"
            )
        return may_leave

    def _step_replicas(self, ranks: dist.ProcessGroup) -> None:
        """While one wave is computed, the next one's gradients and the last one's weights are on their way."""
        self._place(ranks)
        # A parameter takes part if any rank has a gradient for it, so that all ranks make the same calls.
        flags = [parameter.grad is not None for parameter in self._plan]
        if self._averages_gradients:
            flags = replicas.on_any_rank(flags, next(iter(self._plan)).device, ranks)
        else:  # the owner decides, and its weights are sent either way
            flags = [parameter.requires_grad or flag for parameter, flag in zip(self._plan, flags, strict=True)]
        alike = self._alike({parameter for parameter, flag in zip(self._plan, flags, strict=True) if flag})
        waves = [(group, wave) for group, each in alike for wave in replicas.waves(each, self._plan, ranks.size())]
        transfers = replicas.Transfers(self._plan, ranks)
        for index, (group, wave) in enumerate(waves):
            if self._averages_gradients:
                for _, upcoming in waves[index + bool(index) : index + 2]:
                    transfers.start_averaging(upcoming)
                self._update(group, wave, transfers.averages(wave))
            else:
                own = {parameter for parameter in wave if self._plan[parameter][0].rank == ranks.rank()}
                self._update(group, wave, [p.grad if p in own else None for p in wave])
                self._update(group, wave, [None if p in own else p.grad for p in wave], follows=True)
            transfers.start_broadcasting({parameter: parameter for parameter in wave})
            if self._keeping.remainders and wave[0].itemsize == 2 and not self._shards_state:
                transfers.start_broadcasting({p: self._remainder(p, group).view(p.dtype) for p in wave})
        transfers.finish()

    def _place(self, ranks: dist.ProcessGroup) -> None:
        """Parameters are planned when first needed, and later ones apart, so that no state ever has to move."""
        groups = {p: group for group in self.param_groups for p in group["params"] if not dtensors.is_dtensor(p)}
        # A caller may have replaced or resized some.
        self._plan = {p: shards for p, shards in self._plan.items() if p in groups and shards[-1].stop == p.numel()}
        if new := [parameter for parameter in groups if parameter not in self._plan]:
            replicas.require_same(new, ranks)
            records, costs = [self._record(parameter, groups[parameter]) for parameter in new], {}
            for parameter, record in zip(new, records, strict=True):
                if isinstance(rule := self._rule(groups[parameter], parameter, bool(record.blocks)), Muon):
                    costs[record] = rule.batcher.cost(record)
            plan = plan_ownership(records, costs.__getitem__, Replicas.dense(ranks.size()))
            plan = replicas.where_state_is(plan, [bool(self.state.get(p)) for p in new], new[0].device, ranks)
            self._plan.update(zip(new, plan, strict=True))

    def _own_shard(self, parameter: Tensor) -> Shard | None:
        """The elements whose state this rank keeps."""
        if not (self._ranks and self._shards_state):
            return Shard(0, 0, parameter.numel())
        return next((shard for shard in self._plan[parameter] if shard.rank == self._ranks.rank()), None)

    def _update(
        self, group: Group, parameters: list[Tensor], gradients: Sequence[Tensor | None], follows: bool = False
    ) -> None:
        """`gradients` are those of this rank's shards. If it `follows` another rank, only the moments move."""
        chosen, strided = [], []
        for parameter, gradient in zip(parameters, gradients, strict=True):
            if gradient is not None and (shard := self._own_shard(parameter)):
                weight = parameter.detach()
                if shard.size < weight.numel() and not weight.is_contiguous():  # a part of it cannot be a view
                    strided.append((parameter, weight := weight.contiguous()))
                chosen.append((parameter, shard.of(weight), gradient))
        for work in self._work(group, *zip(*chosen, strict=True)) if chosen else ():
            self._engine(work.rule, work.records, follows).step(work.states, work.gradients, work.rates)
            self._count_step(work)
        for parameter, weight in strided:
            parameter.copy_(weight)

    def _work(
        self, group: Group, parameters: Sequence[Tensor], weights: Sequence[Tensor], gradients: Sequence[Tensor]
    ) -> Iterator[sharded.Work]:
        rules = {is_matrix: self._rule(group, parameters[0], is_matrix) for is_matrix in (False, True)}
        found = defaultdict(list)
        for parameter, weight, gradient in zip(parameters, weights, gradients, strict=True):
            record = self._record(parameter, group)
            state = self._state(parameter, weight, record, rules[bool(record.blocks)])
            signed = -gradient if group.get("maximize") else gradient
            found[bool(record.blocks)].append((parameter, record, state, signed))
        for is_matrix, items in found.items():
            yield sharded.Work(rules[is_matrix], self._rates(group), *zip(*items, strict=True))

    def _count_step(self, work: sharded.Work) -> None:
        if isinstance(work.rule, AdamW) or self._keeping.in_bf16:
            for parameter, state in zip(work.parameters, work.states, strict=True):
                self.state[parameter]["step"] = state.steps + 1

    def _remainder(self, parameter: Tensor, group: Group) -> Tensor:
        self._state(parameter, parameter.detach(), self._record(parameter, group), self._rule(group, parameter, True))
        return self.state[parameter][REMAINDER]

    def _state(self, parameter: Tensor, weight: Tensor, record: Record, rule: Rule) -> State:
        self._check_dtype(weight.dtype)
        try:
            if not dtensors.is_dtensor(parameter):
                return self._prepared(self.state[parameter], weight, record, rule)
            replicated = getattr(rule, "matrix_moments", ())
            state = self._prepared(
                dtensors.local_state(self.state[parameter], parameter, replicated), weight, record, rule
            )
            dtensors.store_state(self.state[parameter], state.moments, parameter, replicated)
            return state
        except ValueError as error:
            raise ValueError(
                f"a parameter of shape {record.shape} no longer fits its state: {error}; "
                "delete its entry in optimizer.state to start it afresh"
            ) from None

    def _prepared(self, moments: dict[str, Any], weight: Tensor, record: Record, rule: Rule) -> State:
        keeping = self._keeping
        if keeping.remainders and weight.itemsize > 2:  # it is its own master
            keeping = replace(keeping, remainders=False)
        state = State(weight, moments, steps=int(moments.get("step", 0)), keeping=keeping)
        if keeping.remainders:
            state.master = moments[REMAINDER] if REMAINDER in moments else state.new_master()
            moments[REMAINDER] = state.master
        else:
            moments.pop(REMAINDER, None)
        return state.prepare(rule.moment_shapes(record, weight.shape))

    def _engine(self, rule: Rule, records: Sequence[Record], follows: bool = False) -> Engine:
        if (key := (rule, records, follows)) not in self._engines:
            if len(self._engines) > 1000:  # gradients that come and go make ever new sets
                self._engines.clear()
            self._engines[key] = Follower(cast(Muon, rule), records) if follows else self._new_engine(rule, records)
        return self._engines[key]
