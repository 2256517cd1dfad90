"""Megatron's process groups, as the optimizer sees them."""

from dataclasses import dataclass

import torch.distributed as dist

from mindspeed_muon.core.agreement import gather
from mindspeed_muon.core.plan.balance import Replicas
from mindspeed_muon.core.plan.records import Record


@dataclass(frozen=True)
class Topology:
    dp: dist.ProcessGroup  # context-parallel ranks included: they hold the same weights too
    expert_dp: dist.ProcessGroup
    tp: dist.ProcessGroup
    expert_tp: dist.ProcessGroup
    pp: dist.ProcessGroup
    ep: dist.ProcessGroup
    cp_size: int

    def replicas(self) -> Replicas:
        """Of this pipeline stage. Call it on all ranks."""
        everyone = gather((self.pp.rank(), (self.dp.rank(), self.expert_dp.rank())))
        return Replicas(frozenset(pair for stage, pair in everyone if stage == self.pp.rank()))

    def dp_group(self, record: Record) -> dist.ProcessGroup:
        return self.expert_dp if record.expert else self.dp

    def tp_group(self, record: Record) -> dist.ProcessGroup:
        return self.expert_tp if record.expert else self.tp
