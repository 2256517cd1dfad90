"""What the optimizers share: checked groups, and a step that hands their parameters to the engine."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_muon.config.values import Values, integer_from
from mindspeed_muon.core.engine import Engine
from mindspeed_muon.core.exchange import Ranks
from mindspeed_muon.core.memory import IN_BF16
from mindspeed_muon.core.plan.specs import ParamSpec
from mindspeed_muon.core.plan.storage import Shard
from mindspeed_muon.core.rules import Rates, Rule
from mindspeed_muon.core.self_check import Schedule
from mindspeed_muon.core.state import State, StateFormat
from mindspeed_muon.optim import hyperball, masters, self_check, surroundings
from mindspeed_muon.optim.distributed import dtensors, offloaded, sharded
from mindspeed_muon.optim.grouping import checks, group_keys
from mindspeed_muon.optim.grouping.checks import Group
from mindspeed_muon.optim.matrices import check_three_axes
from mindspeed_muon.optim.qk_clip.scaling import Clipping
from mindspeed_muon.optim.work import Work

Entry = dict[str, Any]  # one parameter's part of `optimizer.state`
_MOST_ENGINES = 1000  # gradients that come and go make ever new sets of parameters


class EngineOptimizer(torch.optim.Optimizer, ABC):
    _why_no_dtensors: str | None = None
    _replicas: Ranks | None = None  # that share the steps of whole parameters
    _idle_steps = 0  # in which some parameter had no gradient
    _steps_taken = 0  # by this object
    _step_check: self_check.CheckedStep | None = None  # during a step that is checked
    _qk_clip: Callable[[], Clipping | None] | None = None  # a `QKClip` sets it, and each step calls it once
    _clipping: Clipping | None = None  # during a step that clips
    _known_nonzero = frozenset[Tensor]()  # Hyperball's parameters, as they were when last looked at
    _format = StateFormat()  # not an option of the groups, which a state dict would overwrite

    def __init__(
        self,
        params: Any,
        defaults: Group,
        state_dtype: torch.dtype | None,
        master_remainders: bool | None,
        check_interval: int | None,
    ) -> None:
        if check_interval is not None:
            checks.check("check_interval", check_interval, integer_from(0))
        self._checks = Schedule(check_interval)
        checks.check("state_dtype", state_dtype, checks.among(None, torch.float32, torch.bfloat16))
        checks.check("master_remainders", master_remainders, checks.FLAG)
        in_bf16 = IN_BF16["bf16" if state_dtype == torch.bfloat16 else "fp32"]
        self._format = StateFormat(master_remainders is None or master_remainders, in_bf16)
        self._engines: dict[object, Engine] = {}
        self._sharded_step, self._staging = sharded.ShardedStep(), offloaded.Staging()
        super().__init__(params, defaults)
        if master_remainders and not any(parameter.dtype in masters.NAME_FOR for parameter, _ in self._members()):
            raise ValueError("master_remainders completes bf16 and fp16 parameters, and there are none; remove it")

    def __getstate__(self) -> dict[str, Any]:
        plans = {"_engines": {}, "_sharded_step": sharded.ShardedStep(), "_staging": offloaded.Staging()}
        return {**super().__getstate__(), **plans, "_format": self._format, "_checks": self._checks}

    @abstractmethod
    def _options(self, group: Group) -> Mapping[str, Values]:
        """What the group may set."""

    @abstractmethod
    def _spec(self, parameter: Tensor, group: Group) -> ParamSpec: ...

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
        if hyperball.is_chosen(group):
            hyperball.check_options(group)
        self._check_group_parameters(group)
        for name in self._options(group):  # so that a state dict's keys do not depend on which of them were given
            group.setdefault(name, None)

    def _takes_only_matrices(self, group: Group) -> bool:
        return False

    def _check_group_parameters(self, group: Group) -> None:
        checks.check_parameters(group, self._takes_only_matrices(group), self._why_no_dtensors)
        if self._format.in_bf16 and any(parameter.dtype == torch.float64 for parameter in group["params"]):
            raise ValueError("state_dtype cannot serve a parameter of dtype torch.float64; remove it, or use bf16")

    def _check_parameters(self) -> None:
        """A trainer may shard, cast or replace them after the optimizer is built."""
        for group in self.param_groups:
            if self._takes_only_matrices(group):
                checks.check_still_matrices(group)
            self._check_group_parameters(group)

    def _check_spheres(self) -> None:
        """Before each parameter's first step, since a trainer may initialise it after the optimizer is built."""
        described = {}
        for group in filter(hyperball.is_chosen, self.param_groups):
            hyperball.check_options(group)
            for index, parameter in enumerate(group["params"]):
                if parameter.requires_grad and parameter not in self._known_nonzero:
                    described[parameter] = checks.name_of(group, index), self._spec(parameter, group)
        if described and self_check.has_values(self.param_groups):
            hyperball.require_no_zero_matrix(described)
            self._known_nonzero = frozenset(p for p, _ in self._members() if p in described or p in self._known_nonzero)

    def _unread(self, group: Group) -> dict[str, str]:
        return group_keys.unread(group, self._options(group), self._implied(group))

    def _check_keys(self, group: Group) -> None:
        if unread := self._unread(group):
            raise ValueError("\n".join(unread.values()))

    def _members(self) -> list[tuple[Tensor, Group]]:
        return [(parameter, group) for group in self.param_groups for parameter in group["params"]]

    def _new_engine(self, rule: Rule, specs: Sequence[ParamSpec]) -> Engine:
        return Engine(rule, specs)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        try:
            self._check(group)
            self._check_keys(group)
            if self._takes_only_matrices(group):
                check_three_axes(group)
        except ValueError:
            self.param_groups.pop()
            raise

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:  # callers may edit a group between steps
            self._check_keys(group)
        with torch.no_grad():
            torch.compiler.disable(self._step)()  # it plans in Python, which a caller's torch.compile cannot trace
        return loss

    def _step(self) -> None:
        self._check_parameters()
        everything = [parameter for parameter, _ in self._members()]
        self._check_idle([p for p in everything if p.requires_grad and p.grad is None])
        if any(p.grad is not None and p.grad.is_sparse for p in everything):
            raise ValueError("sparse gradients are not supported; make the embedding with sparse=False")
        self._check_spheres()
        self._checks.require_no_failure()
        self._steps_taken += 1
        self._step_check = None
        if self._checks.is_due(self._steps_taken) and self_check.has_values(self.param_groups):
            self._step_check = self_check.CheckedStep(self._steps_taken, self.param_groups, bool(self._format.in_bf16))
        self._clipping = self._qk_clip() if self._qk_clip else None

        self._staging.prepare(everything)
        # The self-check reads the state between one piece of work and the next, so then each waits for its own copies.
        with nullcontext() if self._step_check else self._staging.overlapped():
            if any(map(dtensors.is_dtensor, everything)):
                self._step_dtensors()
            if self._clipping:
                self._clip_the_rest(self._clipping)
        shared = self._step_shared()
        alone = {p for p in everything if p.grad is not None and not dtensors.is_dtensor(p) and p not in shared}
        for group, parameters in self._alike(alone):
            self._update(group, parameters, [parameter.grad for parameter in parameters])

        if self._step_check:
            check, self._step_check = self._step_check, None
            check.conclude(self._checks, shared, self._replicas)

    @abstractmethod
    def _step_shared(self) -> dict[Tensor, Sequence[Tensor]]:
        """Step the parameters that replicas share. Returns them, each with the tensors that its owner has sent."""

    def _run(self, work: Work, only_moments: bool = False) -> None:
        """On this rank alone."""
        if (engine := self._engines.get((work.rule, work.specs))) is None:
            if len(self._engines) > _MOST_ENGINES:
                self._engines.clear()
            engine = self._engines[work.rule, work.specs] = self._new_engine(work.rule, work.specs)
        if only_moments:
            engine.move_moments(work.states, work.gradients, work.rates)
        elif self._step_check:
            self._step_check.watch(work, engine)
            with self._staging.overlapped():
                engine.step(work.states, work.gradients, work.rates)
            self._step_check.compare([work])
        else:
            engine.step(work.states, work.gradients, work.rates)
        if not only_moments:
            self._clip(work)
        self._count_step(work)

    def _clip(self, work: Work) -> None:
        """Where the master is, and before its owner sends the weight to any replica."""
        if self._clipping is None:
            return
        self._staging.fence()
        for parameter, state in zip(work.parameters, work.states, strict=True):
            if parameter in self._clipping and (shard := self._own_shard(parameter)):
                self._clipping.scale(parameter, state, shard.start)

    def _clip_the_rest(self, clipping: Clipping) -> None:
        """Biases that another optimizer steps. Every replica scales its own."""
        for bias in clipping.of_other_optimizers:
            clipping.scale(bias, self._staging.on_device(State(dtensors.local(bias.detach()), {}), bias))

    def _check_idle(self, idle: list[Tensor]) -> None:
        """A parameter may lack a gradient because the model has got a new one in its place."""
        if any(parameter.is_meta for parameter in idle):
            raise ValueError(
                "this optimizer holds parameters on the meta device, so it would train nothing; "
                "build it after to_empty or load_state_dict(assign=True) has replaced them"
            )
        whole = [parameter for parameter in idle if not dtensors.is_dtensor(parameter)]
        if not (whole and dist.is_available() and dist.is_initialized()) or self._idle_steps >= surroundings.SEARCHES:
            return
        if surroundings.were_replaced_by_shards(whole, {parameter for parameter, _ in self._members()}):
            raise ValueError(
                "the model has been sharded since this optimizer was built, and has new parameters that it would not "
                "train; build it after fully_shard and parallelize_module, and do not use FSDP1"
            )
        self._idle_steps += 1

    def _alike(self, chosen: set[Tensor]) -> Iterator[tuple[Group, list[Tensor]]]:
        for group in self.param_groups:
            alike = defaultdict(list)
            for parameter in filter(chosen.__contains__, group["params"]):
                alike[parameter.device, parameter.dtype, getattr(parameter, "device_mesh", None)].append(parameter)
            yield from ((group, parameters) for parameters in alike.values())

    def _step_dtensors(self) -> None:
        places = {p: (g, i) for g in self.param_groups for i, p in enumerate(g["params"]) if dtensors.is_dtensor(p)}
        self._sharded_step.require_agreement({parameter: checks.name_of(*place) for parameter, place in places.items()})
        together = []
        for group, parameters in self._alike({p for p in places if p.grad is not None}):
            gradients = [dtensors.own_part(parameter.grad, parameter) for parameter in parameters]
            for work in self._work(group, parameters, list(map(dtensors.local, parameters)), gradients):
                if sharded.needs_whole(work.rule):
                    together.append(work)
                else:
                    self._run(work)
        self._sharded_step.step(together, self._step_check, self._staging)
        for work in together:
            self._clip(work)
            self._count_step(work)

    def _own_shard(self, parameter: Tensor) -> Shard | None:
        """The elements whose state this rank keeps."""
        return Shard(0, 0, parameter.numel())

    def _update(
        self, group: Group, parameters: list[Tensor], gradients: Sequence[Tensor | None], only_moments: bool = False
    ) -> None:
        """`gradients` are those of this rank's shards."""
        chosen, strided = [], []
        for parameter, gradient in zip(parameters, gradients, strict=True):
            if gradient is not None and (shard := self._own_shard(parameter)):
                weight = parameter.detach()
                if shard.size < weight.numel() and not weight.is_contiguous():  # a part of it cannot be a view
                    strided.append((parameter, weight := weight.contiguous()))
                chosen.append((parameter, shard.of(weight), gradient))
        if chosen:
            for work in self._work(group, *zip(*chosen, strict=True)):
                self._run(work, only_moments)
        for parameter, weight in strided:
            parameter.copy_(weight)

    def _work(
        self, group: Group, parameters: Sequence[Tensor], weights: Sequence[Tensor], gradients: Sequence[Tensor]
    ) -> Iterator[Work]:
        rules = {is_matrix: self._rule_of_step(group, parameters[0], is_matrix) for is_matrix in (False, True)}
        found = defaultdict(list)
        for parameter, weight, gradient in zip(parameters, weights, gradients, strict=True):
            spec = self._spec(parameter, group)
            state = self._state(self.state[parameter], parameter, weight, group, rules[bool(spec.blocks)])
            if state.master is not None and not state.format.remainders:
                masters.follow_weight(state.master, weight)
            signed = -gradient if group.get("maximize") else gradient
            found[bool(spec.blocks)].append((parameter, spec, self._staging.on_device(state, parameter), signed))
        for is_matrix, items in found.items():
            yield Work(rules[is_matrix], self._rates(group), *zip(*items, strict=True))

    def _rule_of_step(self, group: Group, like: Tensor, is_matrix: bool) -> Rule:
        if dtensors.is_offloaded(like):
            return offloaded.with_room_for_copies(self._rule(group, offloaded.stand_in(like), is_matrix))
        return self._rule(group, like, is_matrix)

    def _count_step(self, work: Work) -> None:
        for parameter, state in zip(work.parameters, work.states, strict=True):
            self.state[parameter]["step"] = state.steps + 1

    def _master_name(self, dtype: torch.dtype) -> str | None:
        """None for a weight that is its own master."""
        return masters.NAME_FOR.get(dtype) if self._format.remainders else None

    def _state(self, entry: Entry, parameter: Tensor, weight: Tensor, group: Group, rule: Rule | None = None) -> State:
        """Of `weight`, which is this rank's part of the parameter. What `entry` lacks is added to it."""
        spec = self._spec(parameter, group)
        rule = rule or self._rule(group, parameter, bool(spec.blocks))
        try:
            if not dtensors.is_dtensor(parameter):
                return self._prepared(entry, weight, spec, rule)
            replicated = getattr(rule, "matrix_moments", ())
            state = self._prepared(dtensors.local_state(entry, parameter, replicated), weight, spec, rule)
            if dtensors.is_offloaded(parameter) and weight.is_pinned():
                state = self._prepared(offloaded.pinned(state.moments), weight, spec, rule)
            dtensors.store_state(entry, state.moments, parameter, replicated)
            return state
        except ValueError as error:
            raise ValueError(
                f"a parameter of shape {spec.shape} no longer fits its state: {error}; "
                "delete its entry in optimizer.state to start it afresh"
            ) from None

    def _prepared(self, entry: Entry, weight: Tensor, spec: ParamSpec, rule: Rule) -> State:
        name = self._master_name(weight.dtype)
        format = replace(self._format, remainders=name == masters.REMAINDER)
        state = State(weight, entry, masters.prepare(entry, weight, name), int(entry.get("step", 0)), format)
        return state.prepare(rule.moment_shapes(spec, weight.shape))
