import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from mindspeed_muon import MuonConfig
from mindspeed_muon.config.settings import CHOICES
from mindspeed_muon.core.device import fp32_products
from mindspeed_muon.core.orthogonalize.coefficients import coefficients
from mindspeed_muon.core.orthogonalize.newton_schulz import NewtonSchulz
from mindspeed_muon.core.orthogonalize.symmetric import Panels, symmetric_product
from mindspeed_muon.core.rules import matrix_rule
from tests.support import formulas


def iteration(algorithm="auto", table="quintic", steps=5, dtype=torch.float32, panel_rows=16):
    return NewtonSchulz(coefficients(table, steps), algorithm, dtype, Panels(panel_rows))


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def ill_conditioned(rows, columns):
    u, _, vh = torch.linalg.svd(random(4, rows, columns), full_matrices=False)
    return u * torch.logspace(0, -4, min(rows, columns)) @ vh


@pytest.mark.parametrize("table", CHOICES["coefficient_type"])
@pytest.mark.parametrize("algorithm", ["standard", "gram"])
@pytest.mark.parametrize("steps", [1, 3, 5, 12])
def test_every_table_applies_its_polynomial_to_the_singular_values(table, algorithm, steps):
    batch = random(2, 40, 72).double()
    result = iteration(algorithm, table, steps, torch.float64)(batch.clone())
    assert formulas.error(result, formulas.orthogonalize(batch, table, steps)) < 1e-9


@pytest.mark.parametrize("shape", [(64, 64), (24, 100), (100, 24), (1, 30), (30, 1), (1, 1), (83, 131)])
@pytest.mark.parametrize("algorithm", ["auto", "standard", "gram"])
def test_fp32_is_accurate_on_any_shape(shape, algorithm):
    batch = random(3, *shape)
    assert formulas.error(iteration(algorithm)(batch.clone()), formulas.orthogonalize(batch)) < 2e-4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_matrix_of_a_batch_is_independent_of_its_scale_and_zero_stays_zero(dtype):
    scales = torch.tensor([1, 2.0**-40, 2.0**-80, 2.0**20, 2.0**80, 0])
    result = iteration(dtype=dtype)(random(1, 16, 48) * scales[:, None, None])
    assert all(torch.equal(scaled, result[0]) for scaled in result[1:-1])
    assert result[0].any() and not result[-1].any()


def test_a_momentum_that_has_decayed_to_subnormals_stays_bounded():
    result = iteration()(random(1, 16, 48) * torch.logspace(-28, -44, 17)[:, None, None])
    assert torch.linalg.matrix_norm(result, 2).max() < 1.25


@pytest.mark.parametrize("table", ["quintic", "polar_express"])
def test_the_16_bit_gram_form_uses_fp16_and_errs_less_than_standard_bf16(table):
    batch = ill_conditioned(48, 192)
    gram, standard = (iteration(form, table, dtype=torch.bfloat16)(batch.clone()) for form in ("gram", "standard"))
    assert (gram.dtype, standard.dtype) == (torch.float16, torch.bfloat16)
    expected = formulas.orthogonalize(batch, table)
    assert formulas.error(gram, expected) < formulas.error(standard, expected)
    assert torch.linalg.matrix_norm(gram.float(), 2).max() < 1.25


@pytest.mark.parametrize("shape", [(64, 64), (48, 200), (200, 48)])
def test_flops_are_those_that_torch_counts_and_auto_takes_the_fewer(shape):
    counted = {}
    for algorithm in ("auto", "standard", "gram"):
        with FlopCounterMode(display=False) as counter:
            iteration(algorithm)(random(1, *shape))
        counted[algorithm] = counter.get_total_flops()
        assert counted[algorithm] == iteration(algorithm).flops(*sorted(shape))
    assert counted["standard"] != counted["gram"]
    assert counted["auto"] == min(counted.values())


@pytest.mark.parametrize("size", [5, 32, 50, 200])
@pytest.mark.parametrize("panels", [Panels(16), Panels(8, in_place=True)])
def test_a_symmetric_product_equals_the_full_one(size, panels):
    x = random(2, size, 7)
    gram = x @ x.mT
    torch.testing.assert_close(symmetric_product(x, x.mT, panels), gram)
    torch.testing.assert_close(symmetric_product(x, x.mT, panels, addend=gram, beta=2, alpha=3), 5 * gram)


@pytest.mark.parametrize(
    ("device", "precision", "dtype"),
    [
        ("cuda", "low", torch.float16),
        ("npu", "medium", torch.float16),
        ("cuda", "high", torch.float32),
        ("npu", "highest", torch.float32),
        ("cpu", "medium", torch.float32),
    ],
)
def test_precision_flags_are_floors(device, precision, dtype):
    assert matrix_rule(MuonConfig(fp32_matmul_prec=precision), device).batcher.iteration.dtype == dtype


@pytest.mark.parametrize(
    ("device", "allow_tf32", "inside"), [("cuda", True, "high"), ("cuda", False, "highest"), ("cpu", True, "highest")]
)
def test_the_programs_own_matmul_precision_is_overridden_and_then_restored(device, allow_tf32, inside):
    torch.set_float32_matmul_precision("medium")
    try:
        with fp32_products(device, allow_tf32):
            assert torch.get_float32_matmul_precision() == inside
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
