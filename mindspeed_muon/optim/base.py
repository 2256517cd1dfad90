"""What the optimizers share: ownership, the step's order of reduce, compute and gather, and saving.

One rank is the case in which it owns everything and sends nothing.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_muon.core.agreement import gather
from mindspeed_muon.core.balance import Replicas
from mindspeed_muon.core.muon import MuonUpdate, Rates
from mindspeed_muon.core.ownership import Share, plan_ownership
from mindspeed_muon.core.records import Record
from mindspeed_muon.core.rule import Rule
from mindspeed_muon.gloo import let_gloo_settle
from mindspeed_muon.optim.checks import Group
from mindspeed_muon.optim.exchange import Exchange

State = dict[str, Any]
_BUCKET_ELEMENTS = 2**25


class Placement(NamedTuple):
    record: Record
    shares: tuple[Share, ...]
    own: Share | None

    def owned_part(self, tensor: Tensor) -> Tensor:
        assert self.own is not None
        return tensor if len(self.shares) == 1 else tensor.reshape(-1)[self.own.start : self.own.stop]


@dataclass
class Work:
    """This rank's part of one bucket: contiguous tensors, with gradients in the dtype of the state."""

    records: list[Record]
    weights: list[Tensor]
    gradients: list[Tensor]
    states: list[State]

    def only(self, wanted: Callable[[Record], bool]) -> "Work":
        chosen = list(map(wanted, self.records))
        return Work(*(list(compress(column, chosen)) for column in vars(self).values()))


def state_dtype(parameter: Tensor) -> torch.dtype:
    return torch.promote_types(parameter.dtype, torch.float32)


class OwnedOptimizer(torch.optim.Optimizer, ABC):
    _averages_gradients = False

    def __init__(self, params: Any, defaults: dict[str, Any], ranks: dist.ProcessGroup | None = None) -> None:
        self._ranks = ranks if ranks is not None and ranks.size() > 1 else None
        self._placements: dict[Tensor, Placement] = {}
        self._updates: dict[object, MuonUpdate] = {}
        self._consolidated: dict[Tensor, State] | None = None
        super().__init__(params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        if self._ranks is not None:
            raise TypeError("a sharded optimizer cannot be copied or pickled; use state_dict()")
        return {**super().__getstate__(), "_ranks": None, "_placements": {}, "_updates": {}, "_consolidated": None}

    @abstractmethod
    def _check(self, group: Group) -> None:
        """Raise a ValueError for anything in the group that cannot be honoured."""

    @abstractmethod
    def _record(self, parameter: Tensor, group: Group) -> Record: ...

    @abstractmethod
    def _rule(self, group: Group, like: Tensor) -> Rule: ...

    @abstractmethod
    def _rates(self, group: Group) -> Rates: ...

    def _state_shapes(self, parameter: Tensor, record: Record, group: Group) -> dict[str, tuple[int, ...]]:
        return self._rule(group, parameter).state_shapes(record)

    def _update(self, work: Work, group: Group) -> None:
        self._matrix_update(work, group).step(work.weights, work.gradients, work.states, self._rates(group))

    def _matrix_update(self, work: Work, group: Group) -> MuonUpdate:
        rule = self._rule(group, work.weights[0])
        key = (rule, work.weights[0].device, work.weights[0].dtype, *work.records)
        if key not in self._updates:
            if len(self._updates) > 1000:  # gradients that come and go make ever new sets
                self._updates.clear()
            self._updates[key] = self._new_update(rule, work.records)
        return self._updates[key]

    def _new_update(self, rule: Rule, records: list[Record]) -> MuonUpdate:
        return MuonUpdate(rule, records)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        try:
            self._check(self.param_groups[-1])
        except ValueError:
            self.param_groups.pop()
            raise

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            self._place()
            self._consolidated = None
            buckets = list(self._buckets())
            averaging = [self._average(parameters) for _, parameters in buckets]
            sending = []
            for group, parameters in buckets:
                reduction = averaging.pop(0)
                self._compute(group, parameters, reduction.wait() if reduction else [p.grad for p in parameters])
                if self._ranks:
                    exchange = self._exchange(parameters, parameters[0].dtype)
                    sending.append((parameters, exchange.broadcast_from_owners(parameters)))
            for parameters, exchange in sending:
                torch._foreach_copy_(parameters, exchange.wait())
        return loss

    def _place(self) -> None:
        """Groups are planned when first needed, and later ones apart, so that no state ever has to move."""
        new = {p: group for group in self.param_groups for p in group["params"] if p not in self._placements}
        if not new:
            return
        records = [self._record(parameter, group) for parameter, group in new.items()]
        rank, size = (self._ranks.rank(), self._ranks.size()) if self._ranks else (0, 1)
        if self._ranks:
            self._require_replicas(list(new))
        rules = {r: self._rule(group, p) for r, (p, group) in zip(records, new.items(), strict=True) if r.blocks}
        plan = plan_ownership(records, lambda record: rules[record].batcher.cost(record), Replicas.dense(size))
        for parameter, record, shares in zip(new, records, plan, strict=True):
            own = next((share for share in shares if share.rank == rank), None)
            self._placements[parameter] = Placement(record, shares, own)

    def _require_replicas(self, parameters: Sequence[Tensor]) -> None:
        prints = [(tuple(p.shape), str(p.dtype), p.detach().flatten()[:8].tolist()) for p in parameters]
        if len(set(gather(repr(prints), self._ranks))) > 1:
            raise ValueError(
                "the ranks of the process group hold different parameters, so they cannot share the work; "
                "start them from the same weights, as DDP does, or pass the group of ranks that are replicas"
            )

    def _buckets(self) -> Iterator[tuple[Group, list[Tensor]]]:
        has_gradient = self._gradient_flags()
        for group in self.param_groups:
            alike = defaultdict(list)
            for parameter in filter(has_gradient.__getitem__, group["params"]):
                alike[parameter.device, parameter.dtype].append(parameter)
            for parameters in alike.values():
                yield from ((group, bucket) for bucket in self._cut(parameters))

    def _gradient_flags(self) -> dict[Tensor, bool]:
        """A parameter takes part if any rank has a gradient for it, so that all ranks make the same calls."""
        if any(p.grad is not None and p.grad.is_sparse for p in self._placements):
            raise ValueError("sparse gradients are not supported; make the embedding with sparse=False")
        flags = [parameter.grad is not None for parameter in self._placements]
        if self._ranks and self._averages_gradients:
            counts = torch.tensor(flags, dtype=torch.float32, device=next(iter(self._placements)).device)
            dist.all_reduce(counts, group=self._ranks)
            flags = counts.bool().tolist()
        elif self._ranks:  # the owner decides, and its weights are sent either way
            flags = [parameter.requires_grad or flag for parameter, flag in zip(self._placements, flags, strict=True)]
        return dict(zip(self._placements, flags, strict=True))

    def _cut(self, parameters: list[Tensor]) -> Iterator[list[Tensor]]:
        """Several buckets let one be computed while the next is still on the wire."""
        start = filled = 0
        for stop, parameter in enumerate(parameters, start=1):
            filled += parameter.numel()
            if stop == len(parameters) or (self._ranks and filled >= _BUCKET_ELEMENTS * self._ranks.size()):
                yield parameters[start:stop]
                start, filled = stop, 0

    def _exchange(self, parameters: list[Tensor], dtype: torch.dtype) -> Exchange:
        assert self._ranks is not None
        return Exchange(parameters, [self._placements[p].shares for p in parameters], dtype, self._ranks)

    def _average(self, parameters: list[Tensor]) -> Exchange | None:
        if not (self._ranks and self._averages_gradients):
            return None
        return self._exchange(parameters, state_dtype(parameters[0])).average_on_owners([p.grad for p in parameters])

    def _compute(self, group: Group, parameters: list[Tensor], gradients: Sequence[Tensor | None]) -> None:
        work, strided = Work([], [], [], []), []
        for parameter, gradient in zip(parameters, gradients, strict=True):
            placement = self._placements[parameter]
            if placement.own is None or gradient is None:
                continue
            weight = parameter.contiguous()
            if weight is not parameter:
                strided.append((parameter, weight))
            work.records.append(placement.record)
            work.weights.append(placement.owned_part(weight))
            work.gradients.append(placement.owned_part(gradient.contiguous()).to(state_dtype(parameter)))
            work.states.append(self.state[parameter] or self._start_state(parameter, group))
        if work.records:
            self._update(work, group)
        for parameter, weight in strided:
            parameter.copy_(weight)

    def _start_state(self, parameter: Tensor, group: Group) -> State:
        placement, state = self._placements[parameter], self.state[parameter]
        assert placement.own is not None
        for name, shape in self._state_shapes(parameter, placement.record, group).items():
            shape = shape if len(placement.shares) == 1 else (placement.own.stop - placement.own.start,)
            state[name] = parameter.new_zeros(shape, dtype=state_dtype(parameter))
        return state

    def consolidate_state_dict(self, to: int | None = 0) -> None:
        """Call on all ranks. Then `state_dict` on rank `to` of the group, or on all for None, gives the whole state."""
        if self._ranks is None:
            return
        self._place()
        keeps, whole = to in (None, self._ranks.rank()), {}
        for parameter, placement in self._placements.items():
            pieces = [self._fetch(parameter, share.rank) for share in placement.shares]
            if keeps and pieces[0]:
                whole[parameter] = pieces[0] if len(pieces) == 1 else _joined(pieces, parameter.shape)
        self._consolidated = whole if keeps else None
        let_gloo_settle(self._ranks)  # this is often a script's last collective

    def _fetch(self, parameter: Tensor, owner: int) -> State:
        assert self._ranks is not None
        state = self.state.get(parameter, {})
        box = [{name: value.cpu() if isinstance(value, Tensor) else value for name, value in state.items()}]
        dist.broadcast_object_list(box, dist.get_global_rank(self._ranks, owner), self._ranks)
        return box[0]

    def state_dict(self) -> dict[str, Any]:
        if self._ranks is None:
            return super().state_dict()
        if self._consolidated is None:
            raise RuntimeError(
                "this rank holds only its share of the state; call consolidate_state_dict() on all ranks first"
            )
        own, self.state = self.state, self._consolidated  # type: ignore[assignment]
        try:
            return super().state_dict()
        finally:
            self.state = own

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes the whole state, on every rank, at any world size. torch would round it to the parameters' dtype."""
        before = {"state": self.state, "param_groups": self.param_groups, "_placements": self._placements}
        super().load_state_dict({**state_dict, "state": {}})
        self._placements, self._consolidated = {}, None
        try:
            for group in self.param_groups:
                self._check(group)
            self._place()
            for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
                for parameter, key in zip(group["params"], saved["params"], strict=True):
                    self._load(parameter, group, state_dict["state"].get(key, {}))
        except (KeyError, ValueError) as error:
            vars(self).update(before)
            raise ValueError(f"the state dict does not fit this optimizer: {error}") from error

    def _load(self, parameter: Tensor, group: Group, saved: State) -> None:
        placement = self._placements[parameter]
        found = {name: tuple(value.shape) for name, value in saved.items() if name != "step"}
        if saved and found != (wanted := self._state_shapes(parameter, placement.record, group)):
            raise ValueError(f"it has {found} where {wanted} is needed")
        if saved and placement.own is not None:
            state = self._start_state(parameter, group)
            for name, value in saved.items():
                state[name] = int(value) if name == "step" else state[name].copy_(placement.owned_part(value))


def _joined(pieces: list[State], shape: torch.Size) -> State:
    def join(name: str) -> Any:
        return pieces[0][name] if name == "step" else torch.cat([piece[name] for piece in pieces]).view(shape)

    return {name: join(name) for name in pieces[0]}


def default_ranks(process_group: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
    if process_group is None and dist.is_available() and dist.is_initialized():
        return dist.group.WORLD
    return process_group
