"""The default path of an accelerator, run in its own dtype on the CPU, against fp64."""

import contextlib
import dataclasses
import random

import pytest
import torch

from mindspeed_muon import MuonConfig
from mindspeed_muon.core.orthogonalize.newton_schulz import NewtonSchulz
from mindspeed_muon.core.orthogonalize.symmetric import Panels
from mindspeed_muon.core.rules import matrix_rule, reference
from tests.support import formulas
from tests.support.ascend import UnfusedProducts


def random_batch(draw, generator):
    """At least 128 singular values: on fewer, which of two roundings errs less is a matter of luck."""
    short = draw.choice([1, 4, 16, 33, 64])
    long, rank = max(2, int(short * draw.choice([1, 1.3, 2, 4, 8]))), min(short, draw.choice([1, 2, 8, 64, 64]))
    gaussian = torch.randn(max(4, 128 // short), short, long, generator=generator)
    u, _, vh = torch.linalg.svd(gaussian, full_matrices=False)
    batch = u[:, :, :rank] * torch.logspace(0, -draw.choice([0, 1, 3, 6]), rank) @ vh[:, :rank]
    return 10.0 ** draw.choice([-12, 0, 6]) * (batch if draw.random() < 0.5 else batch.mT.contiguous())


def worst_in_fp64(table, steps):
    values = torch.cat([torch.logspace(-8, 0, 4000), torch.linspace(0, 1, 4000)]).double()
    for a, b, c in formulas.TABLES[table][:steps]:
        values = a * values + b * values**3 + c * values**5
    return values.abs().max()


def rounding_of(device):
    return UnfusedProducts() if device == "npu" else contextlib.nullcontext()


@pytest.mark.parametrize("device", ["cuda", "npu"])
@pytest.mark.parametrize("table", formulas.TABLES)
def test_it_is_finite_bounded_and_no_worse_than_standard_bf16(table, device):
    draw, generator, ours, baseline = random.Random(table), torch.Generator().manual_seed(0), [], []
    for _ in range(100):
        batch, steps = random_batch(draw, generator), draw.choice([1, 2, 3, 4, 5, 5, 6, 7, 8, 10, 12])
        config = MuonConfig(coefficient_type=table, num_ns_steps=steps)
        iteration = dataclasses.replace(
            matrix_rule(config, device).batcher.iteration, panels=Panels(draw.choice([16, 256]), in_place=True)
        )
        with rounding_of(device):
            result = iteration(batch.clone()).double()
        exact = formulas.orthogonalize(batch, table, steps)
        assert result.isfinite().all()
        assert torch.linalg.matrix_norm(result, 2).max() <= 1.07 * worst_in_fp64(table, steps)
        standard = torch.stack([reference.orthogonalize(matrix, config, torch.bfloat16) for matrix in batch])
        error, bar = formulas.error(result, exact), formulas.error(standard, exact)
        if bar < 0.5:
            assert error <= bar, (batch.shape, steps)
        elif bar < 10:
            # Many steps blow rounding noise up into the null space of a low-rank matrix, at any 16-bit precision.
            ours.append(error), baseline.append(bar)
    assert sum(ours) <= sum(baseline)


@pytest.mark.parametrize("algorithm", ["auto", "gram"])
@pytest.mark.parametrize(
    "table", [formulas.NANOCHAT, formulas.ADAMUON, *(formulas.TABLES["polar_express"][:steps] for steps in (5, 8))]
)
def test_the_npus_form_stays_bounded_under_its_rounding_on_a_long_matrix(table, algorithm):
    u, _, vh = torch.linalg.svd(torch.randn(128, 512, generator=torch.Generator().manual_seed(0)), full_matrices=False)
    batch = u * torch.logspace(0, -6, 128) @ vh
    with UnfusedProducts():
        result = NewtonSchulz.for_device("npu", tuple(table), algorithm)(batch[None].clone())
    assert torch.linalg.matrix_norm(result.double(), 2) < 1.2


def test_a_table_with_no_margin_is_kept_from_16_bits_and_tf32():
    iteration = matrix_rule(MuonConfig(coefficient_type="cans"), "cuda").batcher.iteration
    assert (iteration.dtype, iteration.allow_tf32) == (torch.float32, False)
