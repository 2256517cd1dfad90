"""What the optimizers share: checked groups, and a step that reduces, calls the engine and gathers.

One rank is the case in which it owns everything and sends nothing.
"""

import warnings
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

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
from mindspeed_muon.optim import checks, replicas
from mindspeed_muon.optim.checks import Group

REMAINDER = "master_remainder"


class EngineOptimizer(torch.optim.Optimizer, ABC):
    _averages_gradients = False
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
        super().__init__(params, defaults)
        if master_remainders and not any(p.dtype == torch.bfloat16 for g in self.param_groups for p in g["params"]):
            raise ValueError("master_remainders completes bf16 parameters, and there are none; cast the model first")

    def __getstate__(self) -> dict[str, Any]:
        if self._ranks is not None:
            raise TypeError("a sharded optimizer cannot be copied or pickled; use state_dict()")
        return {**super().__getstate__(), "_ranks": None, "_plan": {}, "_engines": {}, "_keeping": self._keeping}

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
        self._place()
        work = list(self._buckets())
        if self._ranks is None:
            for group, parameters in work:
                self._update(group, parameters, [parameter.grad for parameter in parameters])
            return
        buckets = [replicas.Bucket(parameters, self._plan, self._ranks) for _, parameters in work]
        averages = [bucket.average_gradients() for bucket in buckets if self._averages_gradients]
        broadcasts = []
        for (group, parameters), bucket in zip(work, buckets, strict=True):
            self._update(group, parameters, averages.pop(0)() if averages else [p.grad for p in parameters])
            broadcasts.append(bucket.broadcast_weights())
        for finish in broadcasts:
            finish()

    def _place(self) -> None:
        """Parameters are planned when first needed, and later ones apart, so that no state ever has to move."""
        groups = {parameter: group for group in self.param_groups for parameter in group["params"]}
        # A caller may have replaced or resized some.
        self._plan = {p: shards for p, shards in self._plan.items() if p in groups and shards[-1].stop == p.numel()}
        if new := [parameter for parameter in groups if parameter not in self._plan]:
            if self._ranks:
                replicas.require_same(new, self._ranks)
            records, costs = [self._record(parameter, groups[parameter]) for parameter in new], {}
            for parameter, record in zip(new, records, strict=True):
                if isinstance(rule := self._rule(groups[parameter], parameter, bool(record.blocks)), Muon):
                    costs[record] = rule.batcher.cost(record)
            owners = Replicas.dense(self._ranks.size() if self._ranks else 1)
            plan = plan_ownership(records, costs.__getitem__, owners)
            if self._ranks:
                plan = replicas.where_state_is(plan, [bool(self.state.get(p)) for p in new], self._ranks)
            self._plan.update(zip(new, plan, strict=True))

    def _own_shard(self, parameter: Tensor) -> Shard | None:
        rank = self._ranks.rank() if self._ranks else 0
        return next((shard for shard in self._plan[parameter] if shard.rank == rank), None)

    def _buckets(self) -> Iterator[tuple[Group, list[Tensor]]]:
        """A parameter takes part if any rank has a gradient for it, so that all ranks make the same calls."""
        if any(p.grad is not None and p.grad.is_sparse for p in self._plan):
            raise ValueError("sparse gradients are not supported; make the embedding with sparse=False")
        flags = [parameter.grad is not None for parameter in self._plan]
        if self._ranks and self._averages_gradients:
            flags = replicas.on_any_rank(flags, next(iter(self._plan)).device, self._ranks)
        elif self._ranks:  # the owner decides, and its weights are sent either way
            flags = [parameter.requires_grad or flag for parameter, flag in zip(self._plan, flags, strict=True)]
        takes_part = dict(zip(self._plan, flags, strict=True))
        for group in self.param_groups:
            alike = defaultdict(list)
            for parameter in filter(takes_part.__getitem__, group["params"]):
                alike[parameter.device, parameter.dtype].append(parameter)
            for parameters in alike.values():
                yield from ((group, bucket) for bucket in replicas.buckets(parameters, self._ranks))

    def _update(self, group: Group, parameters: list[Tensor], gradients: Sequence[Tensor | None]) -> None:
        """Of what this rank owns."""
        rules = {is_matrix: self._rule(group, parameters[0], is_matrix) for is_matrix in (False, True)}
        work, strided = defaultdict(list), []
        for parameter, gradient in zip(parameters, gradients, strict=True):
            if (shard := self._own_shard(parameter)) and gradient is not None:
                record, weight = self._record(parameter, group), parameter.detach()
                if shard.size < weight.numel() and not weight.is_contiguous():  # a part of it cannot be a view
                    strided.append((parameter, weight := weight.contiguous()))
                state = self._state(parameter, shard.of(weight), record, rules[bool(record.blocks)])
                signed = -shard.of(gradient) if group.get("maximize") else shard.of(gradient)
                work[bool(record.blocks)].append((record, state, signed))
        for is_matrix, items in work.items():
            records, states, signed_gradients = zip(*items, strict=True)
            self._engine(rules[is_matrix], records).step(states, signed_gradients, self._rates(group))
            for state in states if isinstance(rules[is_matrix], AdamW) or self._keeping.in_bf16 else ():
                state.moments["step"] = state.steps + 1
        for parameter, weight in strided:
            parameter.copy_(weight)

    def _state(self, parameter: Tensor, weight: Tensor, record: Record, rule: Rule) -> State:
        moments, keeping = self.state[parameter], self._keeping
        if keeping.remainders and weight.itemsize > 2:  # it is its own master
            keeping = replace(keeping, remainders=False)
        self._check_dtype(weight.dtype)
        state = State(weight, moments, steps=int(moments.get("step", 0)), keeping=keeping)
        if keeping.remainders:
            state.master = moments[REMAINDER] if REMAINDER in moments else state.new_master()
            moments[REMAINDER] = state.master
        else:
            moments.pop(REMAINDER, None)
        try:
            return state.prepare(rule.moment_shapes(record, weight.shape))
        except ValueError as error:
            raise ValueError(
                f"a parameter of shape {record.shape} no longer fits its state: {error}; "
                "delete its entry in optimizer.state to start it afresh"
            ) from None

    def _engine(self, rule: Rule, records: Sequence[Record]) -> Engine:
        if (rule, records) not in self._engines:
            if len(self._engines) > 1000:  # gradients that come and go make ever new sets
                self._engines.clear()
            self._engines[rule, records] = self._new_engine(rule, records)
        return self._engines[rule, records]
