"""Watching what really runs. Everything is passed on unchanged."""

import re
from typing import NamedTuple

import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode


class Collective(NamedTuple):
    name: str
    shape: tuple
    ring_bytes: int  # what this rank would send on a ring


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "c10d":
            named = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False))
            name = re.sub("_coalesced|_into_tensor|_tensor|(?<!alltoall)_base", "", operator.__name__.partition(".")[0])
            if dist.ProcessGroup.unbox(named["process_group"]).size() > 1:
                sent = next(named[key] for key in ("input", "input_tensor", "inputs", "tensors") if key in named)
                for tensor in sent if isinstance(sent, list) else [sent]:  # a coalesced call has several
                    self.seen.append(_describe(name.strip("_"), tensor, named))
        return operator(*args, **(kwargs or {}))


def _describe(name, tensor, named):
    group = dist.ProcessGroup.unbox(named["process_group"])
    rank, size = group.rank(), group.size()
    payload = tensor.numel() * tensor.element_size()
    sent = {
        "allreduce": lambda: 2 * payload * (size - 1) // size,
        "reduce_scatter": lambda: payload * (size - 1) // size,
        "allgather": lambda: payload * (size - 1),
        "reduce": lambda: payload * (rank != named["root_rank"]),
        "broadcast": lambda: payload * ((rank + 1) % size != named["root_rank"]),
        "alltoall_base": lambda: payload - named["input_split_sizes"][rank] * tensor.element_size(),
    }[name]()
    return Collective(name, tuple(tensor.shape), sent)
