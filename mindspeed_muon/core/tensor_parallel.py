"""Newton-Schulz on matrices that are sharded over a tensor-parallel group."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_muon.core.batching import Kind, Method

Iteration = Callable[..., Tensor]  # as NewtonSchulz.__call__


def orthogonalize_round(
    stacks: Sequence[Tensor], kinds: Sequence[Kind], iteration: Iteration, group: dist.ProcessGroup | None
) -> list[Tensor]:
    """This rank's shard of the result for each stack of one round. The stacks are used as scratch."""
    if kinds[0].method is Method.LOCAL:
        return [iteration(stacks[0])]
    assert group is not None
    if kinds[0].method is Method.SHARED:
        return [iteration(stacks[0], group, kinds[0].sharded_axis)]
    return _exchange(stacks, kinds, iteration, group)


def _exchange(
    stacks: Sequence[Tensor], kinds: Sequence[Kind], iteration: Iteration, group: dist.ProcessGroup
) -> list[Tensor]:
    """Rank `i` receives every shard of stack `i`, orthogonalises the whole matrices and returns the shards.

    Both ways go in fp32, the only dtype that Ascend documents for all-to-all.
    """
    rank, ranks = group.rank(), group.size()
    sizes = [stack.numel() for stack in stacks] + [0] * (ranks - len(stacks))
    outgoing = torch.cat([stack.flatten() for stack in stacks])
    incoming = outgoing.new_empty(ranks * sizes[rank])
    dist.all_to_all_single(incoming, outgoing, [sizes[rank]] * ranks, sizes, group=group)
    if sizes[rank]:
        # Shards of a fused weight interleave in the real matrix, but the result does not depend on that order.
        shards, axis = incoming.view(ranks, *stacks[rank].shape).unbind(), 1 + kinds[rank].sharded_axis
        torch._foreach_copy_(shards, iteration(torch.cat(shards, axis)).chunk(ranks, axis))
    dist.all_to_all_single(outgoing, incoming, sizes, [sizes[rank]] * ranks, group=group)
    return [flat.view_as(stack) for flat, stack in zip(outgoing.split(sizes), stacks, strict=False)]
