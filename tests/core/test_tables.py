"""Every table at every step count, against U Vᵀ itself. Agreeing with a table's own polynomial proves nothing here."""

import pytest
import torch

from mindspeed_muon.config.settings import CHOICES
from mindspeed_muon.optim import Muon
from tests.support import formulas

QUINTIC = formulas.TABLES["quintic"][:5]
PUBLISHED_AOL = [(4.0098, -7.0585, 2.4635), *formulas.TABLES["aol"][1:4]]
each_table = pytest.mark.parametrize("table", CHOICES["coefficient_type"])


def update(gradient, table, steps, **options):
    weight = torch.nn.Parameter(torch.zeros_like(gradient))
    weight.grad = gradient
    Muon([weight], lr=1, backend_steps=steps, coefficients=table, shard=False, **options).step()
    return -weight.detach()


@each_table
def test_the_update_points_along_the_polar_factor_and_has_its_size(table):
    gradient = torch.randn(128, 512, generator=torch.Generator().manual_seed(0))
    u, _, vh = torch.linalg.svd(gradient, full_matrices=False)
    for steps in range(1, 13):
        result = update(gradient, table, steps)
        cosine = torch.cosine_similarity(result.flatten(), (u @ vh).flatten(), dim=0)
        # Polar Express and its like spread their first steps over [0, 2] by design.
        assert cosine > (0.97 if steps >= 5 else 0.75), steps
        assert steps < 5 or 0.8 < result.norm() / 128**0.5 < 1.1, steps


@each_table
def test_no_singular_value_is_reversed_blown_up_or_lost_again(table):
    """Each matrix is diag(σ, sqrt(1 - σ²)), which normalising leaves as it is."""
    values = torch.linspace(0.001, 1, 1000).double()
    gradients = torch.stack([values, (1 - values.square()).sqrt()], dim=1).diag_embed()
    for steps in range(1, 13):
        result = update(gradients, table, steps)[:, 0, 0]
        torch.testing.assert_close(result, formulas.orthogonalize(gradients, table, steps)[:, 0, 0], rtol=0, atol=1e-7)
        assert result.min() > 0 and result.max() < (1.21 if steps >= 5 else 2), steps
        assert steps < 5 or result[values >= 0.02].min() > 0.67, steps


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (PUBLISHED_AOL, r"by step 1 it takes a singular value of 0\.8\d+ to -"),
        ((QUINTIC * 2)[:6], "to 0.12 on average"),
        ((QUINTIC * 2)[:7], "to 0.47 on average"),
        ([(3.4445, 4.7750, 2.0315)] * 5, "by step 2 it takes"),
        ([(0, 0, 0)], "to 0"),
        ([(2.0315, -4.7750, 3.4445)] * 5, "to 0.5. on average, not to 1"),  # (c, b, a)
        ([(1, 0, 0)] * 5, "does not raise small"),
        ([(0.5, 2, -1.5)] * 5, "does not raise small"),
    ],
)
def test_a_users_table_that_does_not_orthogonalise_is_refused(table, cause):
    with pytest.raises(ValueError, match=f"^coefficients: .*{cause}"):
        update(torch.ones(2, 2), table, len(table))


@each_table
def test_every_named_table_would_pass_as_a_users(table):
    gradient = torch.randn(8, 8, generator=torch.Generator().manual_seed(0))
    for steps in range(1, 13):
        torch.testing.assert_close(
            update(gradient, formulas.TABLES[table][:steps], steps), update(gradient, table, steps)
        )


def test_a_users_table_with_no_margin_for_rounding_does_not_run_in_16_bits():
    table = [(8.2872, -23.5959, 17.3004), (4.1071, -2.9478, 0.5448), (3.9487, -2.9089, 0.5518), (3.3184, -2.4885, 0.51)]
    gradient = torch.randn(64, 8, 32, generator=torch.Generator().manual_seed(0)) * torch.logspace(0, -4, 8)[:, None]
    assert torch.equal(update(gradient, table, 4, ns_dtype=torch.bfloat16), update(gradient, table, 4))
