"""A parameter described as data. Planning, batching and the update all read these records and nothing else."""

import math
from dataclasses import dataclass

from torch import Tensor

OUTPUTS, INPUTS = 0, 1


@dataclass(frozen=True)
class Blocks:
    """`count` equally shaped matrices inside one parameter, each orthogonalised on its own.

    A fused weight interleaves its matrices: the outputs of each come in `runs` evenly spaced runs, and each
    run starts `offset` rows into its period.
    """

    outputs: int
    inputs: int
    count: int = 1
    runs: int = 1
    offset: int = 0
    input_first: bool = False

    def view(self, tensor: Tensor) -> Tensor:
        """The matrices as they lie in memory: [count, rows, columns], or [count, runs, rows / runs, columns]."""
        if self.input_first:
            return tensor.view(self.count, self.inputs, -1).narrow(2, self.offset, self.outputs)
        runs = tensor.view(self.count, self.runs, -1, self.inputs).narrow(2, self.offset, self.outputs // self.runs)
        return runs.squeeze(1)


@dataclass(frozen=True)
class Record:
    name: str
    shape: tuple[int, ...]  # of this rank's tensor-parallel shard
    blocks: tuple[Blocks, ...] = ()  # none for a parameter that takes the element-wise rule
    tp_axis: int | None = None  # OUTPUTS or INPUTS; None if every tensor-parallel rank holds all of it
    expert: bool = False  # lives in the expert-DP and expert-TP groups
    embedding: bool = False
    cross_stage: bool = False  # its gradient is summed over pipeline stages, so its owner must be the same on each

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


def whole_matrix(name: str, outputs: int, inputs: int, tp_axis: int | None = None, expert: bool = False) -> Record:
    return Record(name, (outputs, inputs), (Blocks(outputs, inputs),), tp_axis, expert)


def qkv_blocks(query_groups: int, heads_per_group: int, head_size: int, inputs: int) -> tuple[Blocks, ...]:
    """Q, K and V of a fused weight that holds, for each query group, its Q heads, one K head and one V head."""
    query = heads_per_group * head_size
    parts = ((0, query), (query, head_size), (query + head_size, head_size))
    return tuple(Blocks(query_groups * rows, inputs, runs=query_groups, offset=offset) for offset, rows in parts)
