"""`state_dict` and `load_state_dict` for optimizers whose state is shared out, and wider than their parameters."""

import warnings
from typing import Any

import torch
from torch import Tensor

from mindspeed_muon.gloo import let_gloo_settle
from mindspeed_muon.optim import checks, replicas
from mindspeed_muon.optim.base import REMAINDER, EngineOptimizer
from mindspeed_muon.optim.checks import Group


class SavingOptimizer(EngineOptimizer):
    _consolidated: dict[Tensor, dict[str, Any]] | None = None

    def _step(self) -> None:
        self._consolidated = None
        super()._step()

    def consolidate_state_dict(self, to: int | None = 0) -> None:
        """Call on all ranks. Then `state_dict` on rank `to` of the group, or on all for None, gives the whole state."""
        if self._ranks is None:
            return
        self._place()
        keeps, whole = to in (None, self._ranks.rank()), {}
        for parameter, storage in self._plan.items():
            state = replicas.whole_state(self.state.get(parameter, {}), parameter.shape, storage, self._ranks)
            if keeps and state:
                whole[parameter] = state
        self._consolidated = whole if keeps else None
        let_gloo_settle(self._ranks)  # this is often a script's last collective

    def state_dict(self) -> dict[str, Any]:
        if self._ranks is not None and self._consolidated is None:
            raise RuntimeError(
                "this rank holds only its share of the state; call consolidate_state_dict() on all ranks first"
            )
        own = self.state
        if self._consolidated is not None:
            self.state = self._consolidated  # type: ignore[assignment]
        try:
            saved = super().state_dict()
        finally:
            self.state = own
        return {**saved, "param_groups": checks.without_numpy(saved["param_groups"])}

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes the whole state, on every rank, at any world size. torch would round it to the parameters' dtype."""
        before = {"state": self.state, "param_groups": self.param_groups, "_plan": self._plan}
        try:
            self.param_groups = _grouped_as_saved(self.param_groups, state_dict["param_groups"])
            super().load_state_dict({**state_dict, "state": {}})
            self._plan, self._consolidated = {}, None
            for group in self.param_groups:
                self._check(group)
            self._place()
            for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
                for parameter, key in zip(group["params"], saved["params"], strict=True):
                    self._load(parameter, group, state_dict["state"].get(key, {}))
        except (KeyError, ValueError) as error:
            vars(self).update(before)
            raise ValueError(f"the state dict does not fit this optimizer: {error}") from error

    def _load(self, parameter: Tensor, group: Group, saved: dict[str, Any]) -> None:
        record, shard = self._record(parameter, group), self._own_shard(parameter)
        rule = self._rule(group, parameter, bool(record.blocks))
        found = {name: tuple(value.shape) for name, value in saved.items() if name not in ("step", REMAINDER)}
        if saved and found != (wanted := rule.moment_shapes(record, record.shape)):
            raise ValueError(f"it has {found} where {wanted} is needed")
        if saved and shard:
            state = self._state(parameter, shard.of(parameter.detach()), record, rule)
            for name in found:
                state.write(name, shard.of(saved[name]) if name in rule.moments else saved[name])
            if REMAINDER in saved and state.master is not None:
                state.master.copy_(shard.of(saved[REMAINDER]))
            elif REMAINDER in saved and parameter.dtype == torch.bfloat16:
                warnings.warn("without master_remainders=True, the saved remainders are dropped", stacklevel=1)
            state.moments.update({"step": int(saved["step"])} if "step" in saved else {})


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
