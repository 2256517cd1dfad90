"""The part of each parameter that this rank owns, with its fp32 master and its state."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mindspeed_muon.config import MuonConfig
from mindspeed_muon.core.ownership import Share
from mindspeed_muon.core.records import Record
from mindspeed_muon.core.rule import NEURON_MOMENT, Rule
from mindspeed_muon.core.variants import collect_neurons, spread_neurons
from mindspeed_muon.mcore.parameter_groups import GroupKey
from mindspeed_muon.mcore.routing import Routed
from mindspeed_muon.mcore.topology import Topology

MASTER = "fp32_param"


@dataclass(eq=False)
class Holding:
    routed: Routed
    share: Share
    # Whether this rank speaks for these elements among the data-parallel ranks that hold them.
    speaks: bool
    rule: Rule
    weight: Tensor = field(init=False)
    master: Tensor = field(init=False)
    state: dict[str, Tensor] = field(default_factory=dict)
    steps: int = 0

    def __post_init__(self) -> None:
        self.weight = self._rows(self.routed.parameter.detach())
        # An fp32 weight is its own master: Megatron does not refresh masters when it loads fp32 weights.
        self.master = self.weight.float()

    @property
    def record(self) -> Record:
        return self.routed.record

    @property
    def counted(self) -> bool:
        """True on exactly one rank for each element of the model."""
        return self.speaks and self.routed.primary

    @property
    def has_own_master(self) -> bool:
        return self.weight.dtype != torch.float32

    def allocate_state(self, config: MuonConfig) -> "Holding":
        names = ("exp_avg", "exp_avg_sq") if config.scalar_optimizer == "adam" else ("exp_avg",)
        shapes = self.rule.state_shapes(self.record) if self.record.blocks else dict.fromkeys(names, self.master.shape)
        self.state.update({name: self.master.new_zeros(shape) for name, shape in shapes.items()})
        return self

    def tensors(self) -> dict[str, Tensor]:
        """Master and state, all in the master's shape. After writing to them, hand them to `take_back`."""
        tensors = {MASTER: self.master.detach(), **self.state}
        if NEURON_MOMENT in tensors:
            tensors[NEURON_MOMENT] = spread_neurons(self.rule, self.record, self.state[NEURON_MOMENT])
        return tensors

    def take_back(self, tensors: dict[str, Tensor]) -> None:
        if NEURON_MOMENT in tensors:
            collect_neurons(self.rule, self.record, self.state[NEURON_MOMENT], tensors[NEURON_MOMENT])

    def state_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.state.values()) + self.master.nbytes * self.has_own_master

    def gradient(self) -> Tensor:
        return self._rows(self.routed.parameter.main_grad).float()  # type: ignore[attr-defined]

    def _rows(self, tensor: Tensor) -> Tensor:
        if self.share.stop - self.share.start == tensor.numel():
            return tensor
        width = tensor.numel() // len(tensor)
        return tensor[self.share.start // width : self.share.stop // width]


@dataclass
class RankState:
    """Everything that the optimizer knows and holds on this rank."""

    config: MuonConfig
    topology: Topology
    trainable: dict[Routed, GroupKey]
    frozen: list[Routed]
    holdings: list[Holding]
    rules: Sequence[Rule]  # for dense and for expert matrices
    steps: int = 0
