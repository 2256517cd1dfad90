"""Megatron's process groups, as the optimizer sees them."""

from dataclasses import dataclass

import torch.distributed as dist
from megatron.core import parallel_state

from mindspeed_muon.core.agreement import gather
from mindspeed_muon.core.balance import Replicas
from mindspeed_muon.core.records import Record


@dataclass(frozen=True)
class Topology:
    dp: dist.ProcessGroup  # context-parallel ranks included: they hold the same weights too
    expert_dp: dist.ProcessGroup
    tp: dist.ProcessGroup
    expert_tp: dist.ProcessGroup
    replicas: Replicas

    @classmethod
    def current(cls) -> "Topology":
        dp = parallel_state.get_data_parallel_group(with_context_parallel=True)
        expert_dp = parallel_state.get_expert_data_parallel_group()
        stage = parallel_state.get_pipeline_model_parallel_rank()
        everyone = gather((stage, (dp.rank(), expert_dp.rank())))
        return cls(
            dp,
            expert_dp,
            parallel_state.get_tensor_model_parallel_group(),
            parallel_state.get_expert_tensor_parallel_group(),
            Replicas(frozenset(pair for its_stage, pair in everyone if its_stage == stage)),
        )

    def dp_group(self, record: Record) -> dist.ProcessGroup:
        return self.expert_dp if record.expert else self.dp

    def tp_group(self, record: Record) -> dist.ProcessGroup:
        return self.expert_tp if record.expert else self.tp
