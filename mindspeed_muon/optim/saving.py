"""`state_dict` and `load_state_dict` for optimizers whose state is shared out, and wider than their parameters."""

import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_muon.gloo import let_gloo_settle
from mindspeed_muon.optim import checks, dtensors, replicas
from mindspeed_muon.optim.base import REMAINDER, EngineOptimizer
from mindspeed_muon.optim.checks import Group


class SavingOptimizer(EngineOptimizer):
    _consolidated: dict[Tensor, dict[str, Any]] | None = None
    _has_state = False

    def _step(self) -> None:
        self._consolidated, self._has_state = None, True
        super()._step()

    @torch.no_grad()
    def consolidate_state_dict(self, to: int | None = 0) -> None:
        """Call on all ranks. Then `state_dict` on rank `to` of the group, or on all for None, gives the whole state."""
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        if not (self._shards_state or any(map(dtensors.is_dtensor, parameters))):
            return
        ranks: Any = self._ranks or dist.group.WORLD
        keeps, whole = to in (None, ranks.rank()), {}
        if self._shards_state:
            self._place(ranks)
        for parameter in parameters:
            state = self.state.get(parameter, {})
            if self._shards_state:
                state = replicas.whole_state(state, parameter, self._plan[parameter], ranks)
            else:
                state = {name: dtensors.whole(state[name]) for name in sorted(state)}
                state = {n: v.to("cpu", copy=True) if keeps and isinstance(v, Tensor) else v for n, v in state.items()}
            if keeps and state:
                whole[parameter] = state
        self._consolidated = whole if keeps else None
        let_gloo_settle(ranks)  # this is often a script's last collective

    def state_dict(self) -> dict[str, Any]:
        # Until it has state on some rank, there is nothing to consolidate, and accelerate asks at once.
        if self._shards_state and self._consolidated is None and self._has_state:
            raise RuntimeError(
                "this rank holds only its share of the state; call consolidate_state_dict() on all ranks first. "
                "If a trainer saves for you, use MuonAdamW, or Muon with shard=True"
            )
        own = self.state
        if self._consolidated is not None:
            self.state = self._consolidated  # type: ignore[assignment]
        try:
            saved = super().state_dict()
        finally:
            self.state = own
        if not self._shards_state:  # a later, distributed save needs DTensors again, as the other ranks have
            self._consolidated = None
        return {**saved, "param_groups": checks.without_numpy(saved["param_groups"])}

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes the whole state, or DTensors, on every rank. torch would round it to the parameters' dtype."""
        before = {"state": self.state, "param_groups": self.param_groups, "_plan": self._plan}
        state_dict = _in_our_order(self.param_groups, state_dict)
        try:
            self.param_groups = _grouped_as_saved(self.param_groups, state_dict["param_groups"])
            super().load_state_dict({**state_dict, "state": {}})
            self._plan, self._consolidated, self._join_watch = {}, None, None
            for group in self.param_groups:
                self._check(group)
            if self._ranks and self._shards_state and (state_dict["state"] or self._has_state):
                self._place(self._ranks)
                self._has_state = True
            for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
                for parameter, key in zip(group["params"], saved["params"], strict=True):
                    self._load(parameter, group, state_dict["state"].get(key, {}))
        except (KeyError, ValueError) as error:
            vars(self).update(before)
            raise ValueError(f"the state dict does not fit this optimizer: {error}") from error

    def _load(self, parameter: Tensor, group: Group, saved: dict[str, Any]) -> None:
        record = self._record(parameter, group)
        rule = self._rule(group, parameter, bool(record.blocks))
        found = {name: tuple(value.shape) for name, value in saved.items() if name not in ("step", REMAINDER)}
        if saved and found != (wanted := rule.moment_shapes(record, record.shape)):
            raise ValueError(f"it has {found} where {wanted} is needed")
        if REMAINDER in saved and saved[REMAINDER].dtype != torch.int16:
            raise ValueError(f"its {REMAINDER} is a pattern of bits, and has been cast to {saved[REMAINDER].dtype}")
        if saved and (shard := self._own_shard(parameter)):

            def own(value: Tensor) -> Tensor:
                part = dtensors.own_part(value, parameter)
                return part if dtensors.is_dtensor(parameter) else shard.of(part)

            state = self._state(parameter, own(parameter.detach()), record, rule)
            for name in sorted(found):
                state.write(name, own(saved[name]) if name in rule.moments else dtensors.whole(saved[name]))
            if REMAINDER in saved and state.master is not None:
                state.master.copy_(own(saved[REMAINDER]))
            elif REMAINDER in saved and parameter.dtype == torch.bfloat16:
                warnings.warn("without master_remainders=True, the saved remainders are dropped", stacklevel=1)
            self.state[parameter].update({"step": int(saved["step"])} if "step" in saved else {})


def _in_our_order(groups: list[Group], state_dict: dict[str, Any]) -> dict[str, Any]:
    """torch.distributed.checkpoint has matched the parameters by name already, but left the saved order in "names"."""
    saved = state_dict.get("param_groups", [])
    if len(saved) != len(groups) or not any(isinstance(key, str) for group in saved for key in group["params"]):
        return state_dict
    names = [{name: group[name] for name in ("names", "param_names") if name in group} for group in groups]
    return {**state_dict, "param_groups": [{**group, **own} for group, own in zip(saved, names, strict=True)]}


def _grouped_as_saved(groups: list[Group], saved: list[Group]) -> list[Group]:
    """`parameter_groups` may sort a model differently than it did when the state was saved.

    The saved groups win, because the state, and any schedule that was saved beside it, belong to them.
    """
    names, saved_names = ([list(group.get("names", ())) for group in each] for each in (groups, saved))
    by_name = {name: p for group in groups for name, p in zip(group.get("names", ()), group["params"], strict=False)}
    is_named = 0 < len(by_name) == sum(len(group["params"]) for group in groups)
    if not is_named or names == saved_names or sorted(by_name) != sorted(n for each in saved_names for n in each):
        return groups

    def rules(each: list[Group]) -> set[tuple[Any, ...]]:
        return {(name, g.get("kind"), g.get("input_first"), g.get("flatten")) for g in each for name in g["names"]}

    if moved := sorted(name for name, *_ in rules(groups) - rules(saved)):
        warnings.warn(
            f"the run goes on in the groups that it was saved with, which treat these otherwise: {', '.join(moved)}",
            stacklevel=4,
        )
    return [{"params": [by_name[name] for name in each]} for each in saved_names]
