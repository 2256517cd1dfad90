"""The part of each parameter that this rank owns, with its fp32 master and its state."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from mindspeed_muon.config import MuonConfig
from mindspeed_muon.core.ownership import Share
from mindspeed_muon.core.records import Record
from mindspeed_muon.mcore.parameter_groups import GroupKey
from mindspeed_muon.mcore.routing import Routed
from mindspeed_muon.mcore.topology import Topology

MASTER = "fp32_param"


def state_names(record: Record, config: MuonConfig) -> tuple[str, ...]:
    if record.blocks:
        return ("momentum_buffer",)
    return ("exp_avg", "exp_avg_sq") if config.scalar_optimizer == "adam" else ("exp_avg",)


@dataclass(eq=False)
class Holding:
    routed: Routed
    share: Share
    # Whether this rank speaks for these elements among the data-parallel ranks that hold them.
    speaks: bool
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
        self.state.update({name: torch.zeros_like(self.master) for name in state_names(self.record, config)})
        return self

    def tensors(self) -> dict[str, Tensor]:
        return {MASTER: self.master.detach(), **self.state}

    def state_bytes(self) -> int:
        return 4 * self.master.numel() * (len(self.state) + self.has_own_master)

    def gradient(self) -> Tensor:
        return self._rows(self.routed.parameter.main_grad).float()  # type: ignore[attr-defined]

    def _rows(self, tensor: Tensor) -> Tensor:
        if self.share.stop - self.share.start == tensor.numel():
            return tensor
        width = tensor.numel() // len(tensor)
        return tensor[self.share.start // width : self.share.stop // width]


@dataclass(frozen=True)
class RankState:
    """Everything that the optimizer knows and holds on this rank."""

    config: MuonConfig
    topology: Topology
    trainable: dict[Routed, GroupKey]
    frozen: list[Routed]
    holdings: list[Holding]
