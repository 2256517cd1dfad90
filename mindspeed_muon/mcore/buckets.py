"""Layer-wise communication in Megatron's DDP: gradients are reduced to their owner, weights are broadcast from it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.distributed.param_and_grad_buffer import _ParamAndGradBucketGroup
from torch import Tensor, nn

from mindspeed_muon.core.layout import WEIGHT_ALIGNMENT, lay_out
from mindspeed_muon.core.ownership import Share
from mindspeed_muon.mcore.topology import Topology

Plan = Mapping[nn.Parameter, tuple[Share, ...]]
_Messages = list[tuple[Tensor, int]]  # a stretch of a buffer, and its owner's global rank


class _Pending(list[Any]):
    def wait(self) -> None:
        while self:
            self.pop(0).wait()


class WeightSync:
    """Takes over the buckets of one DDP chunk, and brings each step's weights to the ranks that do not own them.

    Broadcasts start and finish in one fixed order, the forward pass's, and once per step. So it does not matter
    which modules a rank runs, or how often.
    """

    def __init__(self, chunk: Any, plan: Plan, topology: Topology, reduce_to_owner: bool) -> None:
        self._chunk = chunk
        self._groups: list[_OwnerBucketGroup] = []
        for groups, ranks in (
            (chunk.bucket_groups, topology.dp),
            (chunk.expert_parallel_bucket_groups, topology.expert_dp),
        ):
            groups[:] = [_OwnerBucketGroup(group, ranks, plan, self, reduce_to_owner) for group in groups]
            self._groups += groups
        for buffer in chunk.buffers + chunk.expert_parallel_buffers:
            _follow_new_layout(buffer)
        order = {parameter: index for index, parameter in enumerate(chunk.parameters())}
        self._groups.sort(key=lambda group: min(order[parameter] for parameter in group.params))
        for position, group in enumerate(self._groups):
            group.position = position
            chunk.param_to_bucket_group.update(dict.fromkeys(group.params, group))
        self._started = self._finished = len(self._groups)
        if chunk.ddp_config.overlap_param_gather and not chunk.use_forward_hook:
            chunk.use_forward_hook = True
            chunk.enable_forward_pre_hook()

    def publish(self) -> None:
        """The owners have new weights. They travel during the next forward pass if its hooks are on, else now."""
        self._started = self._finished = 0
        if not self._chunk.remove_forward_pre_hook_handles:
            self.finish()

    def start(self, through: int) -> None:
        while self._started <= min(through, len(self._groups) - 1):
            self._groups[self._started].broadcast()
            self._started += 1

    def finish(self, through: int | None = None) -> None:
        through = len(self._groups) - 1 if through is None else through
        self.start(through)
        while self._finished <= through:
            self._groups[self._finished].broadcasts.wait()
            self._finished += 1


class _OwnerBucketGroup(_ParamAndGradBucketGroup):
    def __init__(
        self, host_group: Any, ranks: dist.ProcessGroup, plan: Plan, sync: WeightSync, reduce_to_owner: bool
    ) -> None:
        super().__init__(host_group.buckets, host_group.ddp_config, ranks, ranks.size())
        self.position, self.broadcasts = 0, _Pending()
        self._ranks, self._sync, self._reduce_to_owner = ranks, sync, reduce_to_owner
        self._gradients: _Messages = []
        self._weights: _Messages = []
        if ranks.size() > 1:
            for bucket in self.buckets:
                shares = [plan[parameter] for parameter in bucket.params_list]
                self._gradients += self._messages(bucket.grad_data, _regroup_gradients(bucket, shares))
                stretches = _regroup_weights(bucket, shares)
                self._weights += self._messages(bucket.param_data, stretches)

    def _messages(self, buffer: Tensor, stretches: list[Share]) -> _Messages:
        return [(buffer[start:stop], dist.get_global_rank(self._ranks, rank)) for rank, start, stop in stretches]

    def start_grad_sync(self) -> None:
        assert self.grad_reduce_handle is None, "the last reduction of this bucket was never finished"
        self._sync.finish()  # every rank must be at the same point in the group's sequence of collectives
        config = self.ddp_config
        if config.check_for_nan_in_grad or config.check_for_large_grads:
            self.check_grads(config.check_for_nan_in_grad, config.check_for_large_grads)
        for bucket in self.buckets:
            if bucket.gradient_scaling_factor != 1:
                bucket.grad_data.mul_(bucket.gradient_scaling_factor)
        op = dist.ReduceOp.AVG if config.average_in_collective else dist.ReduceOp.SUM
        pending = _Pending()
        if self._reduce_to_owner:
            pending += [dist.reduce(data, owner, op, self._ranks, async_op=True) for data, owner in self._gradients]
        elif self._ranks.size() > 1:
            pending += [dist.all_reduce(bucket.grad_data, op, self._ranks, async_op=True) for bucket in self.buckets]
        if config.overlap_grad_reduce:
            self.grad_reduce_handle: _Pending | None = pending
        else:
            pending.wait()

    def broadcast(self) -> None:
        self.broadcasts += [dist.broadcast(data, owner, self._ranks, async_op=True) for data, owner in self._weights]

    def start_param_sync(self, force_sync: bool = False) -> None:
        if force_sync or not self.ddp_config.overlap_param_gather:
            self._sync.finish(self.position)
        else:
            self._sync.start(self.position)

    def finish_param_sync(self, skip_next_bucket_dispatch: bool = False) -> None:
        self._sync.finish(self.position)
        if not skip_next_bucket_dispatch:
            self._sync.start(self.position + 1)


def _regroup_gradients(bucket: Any, shares: Sequence[tuple[Share, ...]]) -> list[Share]:
    offsets, stretches = lay_out(shares)
    bucket.grad_data.zero_()
    for parameter, offset in zip(bucket.params_list, offsets, strict=True):
        parameter.main_grad = bucket.grad_data[offset : offset + parameter.numel()].view(parameter.shape)
    return stretches


@torch.no_grad()
def _regroup_weights(bucket: Any, shares: Sequence[tuple[Share, ...]]) -> list[Share]:
    """Move the weights into one buffer, so that broadcasts land in them with no copy."""
    offsets, stretches = lay_out(shares, WEIGHT_ALIGNMENT)
    dtype = bucket.params_list[0].dtype
    bucket.param_data = torch.zeros(stretches[-1].stop, dtype=dtype, device=bucket.grad_data.device)
    for parameter, offset in zip(bucket.params_list, offsets, strict=True):
        parameter.data = bucket.param_data[offset : offset + parameter.numel()].view(parameter.shape).copy_(parameter)
    return stretches


def _follow_new_layout(buffer: Any) -> None:
    """Keep the host's index true, and drop its own weight buffer if it made one."""
    if buffer.data_parallel_world_size > 1:
        buffer.param_data = None
    for parameter, (_, _, bucket_id) in buffer.param_index_map.items():
        start = parameter.main_grad.storage_offset() - buffer.grad_data.storage_offset()
        buffer.param_index_map[parameter] = (start, start + parameter.numel(), bucket_id)
