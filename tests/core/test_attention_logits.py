from itertools import pairwise

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mindspeed_muon.core.attention_logits import Packing, largest_logits


def inputs(tokens, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(tokens, 2, 6, 4, generator=generator), torch.randn(tokens, 2, 3, 4, generator=generator)


def whole(query, key, window=None):
    scores = torch.einsum("qbhd,kbhd->hbqk", query, key.repeat_interleave(2, dim=2))
    visible = torch.ones(len(query), len(query)).tril().triu(-(len(query) if window is None else window))
    return scores.masked_fill(visible == 0, -torch.inf).amax((1, 2, 3))


@pytest.mark.parametrize("tokens", [1, 7, 33])
@pytest.mark.parametrize("scratch", [1, 2000, 2**30])
@pytest.mark.parametrize("window", [None, 0, 5])
def test_tiles_give_the_maximum_of_the_whole_masked_matrix(tokens, scratch, window):
    for seed in range(3):
        query, key = inputs(tokens, seed)
        torch.testing.assert_close(largest_logits(query, key, scratch, window), whole(query, key, window))


def test_packed_sequences_see_neither_each_other_nor_their_padding():
    (query, key), edges, lengths = inputs(30), [0, 4, 4, 19, 30], [3, 0, 15, 8]
    for tensor in (query, key):
        tensor[3] *= 100
        tensor[27:] *= 100
    spans = [
        slice(start, start + length) for (start, _), length in zip(pairwise(edges), lengths, strict=True) if length
    ]
    expected = torch.stack([whole(query[span], key[span]) for span in spans]).amax(0)
    packing = Packing(torch.tensor(edges[:-1], dtype=torch.int32), torch.tensor(lengths, dtype=torch.int32))
    torch.testing.assert_close(largest_logits(query, key, 2000, packing=packing), expected)


@pytest.mark.parametrize(("scratch", "most"), [(2**30, 12 * 64 * 64), (2**16, 2**16 // 4)])
def test_no_sequence_by_sequence_matrix_is_ever_held(scratch, most):
    class Sizes(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            self.largest = max(self.largest, result.numel())
            return result

    with Sizes() as sizes:
        largest_logits(*inputs(256), scratch)
    assert sizes.largest <= most
