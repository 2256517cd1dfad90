"""The Triton kernel. Triton chooses between interpreter and compiler on import, so each gets a process of its own."""

import importlib.util
import sys

import pytest
import torch

from tests.support.processes import execute

pytestmark = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="Triton is not installed")


def interpret():
    """bf16 is left out: the interpreter gets it wrong, and the default path never uses it."""
    from mindspeed_muon.core.orthogonalize.coefficients import coefficients
    from mindspeed_muon.core.orthogonalize.newton_schulz import NewtonSchulz
    from mindspeed_muon.core.orthogonalize.syrk import symmetric_product
    from tests.support import formulas

    torch.manual_seed(0)
    for dtype, tolerance in ((torch.float32, 1e-6), (torch.float16, 1e-3)):
        for size, inner in ((5, 3), (64, 64), (100, 70), (130, 33), (250, 16)):
            for x in (torch.randn(2, size, inner).to(dtype), torch.randn(2, inner, size).to(dtype).mT):
                gram, exact = symmetric_product(x, x.mT), x.double() @ x.double().mT
                assert torch.equal(gram, gram.mT) and formulas.error(gram, exact) < tolerance
                fused = symmetric_product(x, x.mT, addend=gram, beta=-2, alpha=0.5)
                assert formulas.error(fused, 0.5 * exact - 2 * gram.double()) < tolerance
    for shape in ((2, 70, 200), (1, 200, 70)):
        batch = torch.randn(shape)
        iteration = NewtonSchulz(coefficients("quintic", 5), "gram", torch.float16, 256, use_syrk=True)
        assert formulas.error(iteration(batch.clone()), formulas.orthogonalize(batch)) < 0.02


def compile_for_sm_90():
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from mindspeed_muon.core.orthogonalize.syrk import _symmetric_product as kernel

    for pointer, precision, tile, depth in (
        ("*fp16", "ieee", 128, 64),
        ("*fp16", "ieee", 64, 64),
        ("*fp32", "tf32", 64, 32),
    ):
        constants = {"HAS_ADDEND": tile == 128, "PRECISION": precision, "TILE": tile, "DEPTH": depth}
        types = [pointer] * 4 + ["i32"] * 8 + ["fp32"] * 2 + ["constexpr"] * 4
        source = ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)), constants)
        compiled = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": tile // 16, "num_stages": 3})
        assert compiled.asm["cubin"] and "wgmma" in compiled.asm["ptx"]
        offsets = [line for line in compiled.asm["ttir"].splitlines() if "tt.addptr" in line]
        assert offsets and all("i64" in line for line in offsets)


@pytest.mark.parametrize(("function", "interpreter"), [("interpret", "1"), ("compile_for_sm_90", "0")])
def test_the_kernel(tmp_path, function, interpreter):
    code = f"from tests.core.test_syrk import {function}; {function}()"
    status, output = execute([sys.executable, "-c", code], TRITON_INTERPRET=interpreter, TRITON_CACHE_DIR=str(tmp_path))
    assert status == 0, output
