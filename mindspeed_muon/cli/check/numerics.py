"""The devices' collectives and products, against values worked out on the CPU. These need no Megatron."""

import math
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_muon.config.settings import CHOICES, MuonConfig
from mindspeed_muon.core.agreement import gather
from mindspeed_muon.core.device import fp32_products, traits
from mindspeed_muon.core.engine import Engine
from mindspeed_muon.core.exchange import Ranks
from mindspeed_muon.core.orthogonalize.coefficients import ADAMUON, NANOCHAT, coefficients
from mindspeed_muon.core.orthogonalize.newton_schulz import NewtonSchulz
from mindspeed_muon.core.orthogonalize.symmetric import Panels
from mindspeed_muon.core.plan.specs import INPUTS, OUTPUTS, whole_matrix
from mindspeed_muon.core.rules import Rates, matrix_rule, reference

_SIDE = 512  # the short one of the matrices that are tried on an accelerator


def require(faults: list[str]) -> None:
    """Faults are collected first, so that no rank leaves while the others are still in a collective."""
    if faults:
        raise RuntimeError("; ".join(dict.fromkeys(faults)))


def collectives(device_type: str) -> str:
    rank, size = dist.get_rank(), dist.get_world_size()
    wrong = {"all_gather_object": gather(rank) != list(range(size))}
    for dtype in (torch.float32, torch.bfloat16, torch.int64):
        # Small sums, which bf16 holds exactly, in a slice at an odd offset, as a bucket's shards are.
        pattern = torch.arange(1001) % 7
        own, total = pattern * (rank % math.ceil(size / 8) == 0), pattern * len(range(0, size, math.ceil(size / 8)))
        calls = {"all_reduce": (dist.all_reduce, (), total)}
        if dtype.is_floating_point:
            calls["reduce"] = (dist.reduce, (size - 1,), total if rank == size - 1 else None)  # type: ignore[assignment]
            calls["broadcast"] = (dist.broadcast, (0,), pattern)  # type: ignore[assignment]
        for name, (call, root, expected) in calls.items():
            buffer = (own + (rank if name == "broadcast" else 0)).to(device_type, dtype)
            call(buffer[3:], *root, async_op=True).wait()
            wrong[f"{name} of {dtype}"] = expected is not None and not torch.equal(
                buffer[3:].cpu().long(), expected[3:]
            )
        if dtype.is_floating_point:
            rows = own[:8].repeat(size).to(device_type, dtype)
            dist.reduce_scatter_tensor(rows[8 * rank : 8 * rank + 8], rows)
            dist.all_gather_into_tensor(rows, rows[8 * rank : 8 * rank + 8])
            wrong[f"reduce_scatter or all_gather of {dtype}"] = rows.tolist() != total[:8].tolist() * size
    wrong |= _messages(device_type)
    require([f"{name} gave wrong values" for name, is_wrong in wrong.items() if is_wrong])
    return "reduce, broadcast, all_reduce, reduce_scatter, all_gather, batch_isend_irecv, all_gather_object"


def _messages(device_type: str) -> dict[str, bool]:
    """As in a step: to each neighbour at once, values in fp16 from an odd offset, and then others in fp32."""
    ranks = Ranks.of(dist.group.WORLD)  # type: ignore[arg-type]
    neighbours = sorted({(ranks.rank + step) % ranks.size for step in (-1, 1)} - {ranks.rank})

    def message(source: int, dtype: torch.dtype) -> Tensor:
        return (torch.arange(1000 + source % 3) % 7 + source % 1000).to(device_type, dtype)[3:]

    pairs = [(peer, dtype) for dtype in (torch.float16, torch.float32) for peer in neighbours]
    receives = [(peer, torch.zeros_like(message(peer, dtype))) for peer, dtype in pairs]
    ranks.start([(peer, message(ranks.rank, dtype)) for peer, dtype in pairs], receives).wait()
    return {"batch_isend_irecv": not all(torch.equal(each, message(peer, each.dtype)) for peer, each in receives)}


def low_precision(device_type: str) -> str:
    """Every table, in the form that this device takes in 16 bits. The bar is the standard iteration in bf16."""
    size, advice = 64 if device_type == "cpu" else _SIDE, "use --muon-fp32-matmul-prec high"
    u, gaussian, vh = torch.linalg.svd(_random(size, 4 * size).double(), full_matrices=False)
    decaying, one_large = torch.logspace(0, -3, size), torch.cat([torch.ones(1), torch.full((size - 1,), 1e-3)])
    spectra = torch.stack([gaussian, decaying, decaying**4, one_large])
    spectra /= spectra.norm(dim=1, keepdim=True)
    batch = (u * spectra[:, None] @ vh).float()
    faults, worst = [], (0.0, 0.0)
    # The entries of a large normalised matrix are this small.
    subnormal = torch.full((1, 16, 16), 2.0**-20).to(device_type, torch.float16)
    if float(torch.bmm(subnormal, torch.ones_like(subnormal))[0, 0, 0]) != 2.0**-16:
        faults.append(f"fp16 products flush subnormal numbers to zero; {advice}")
    tables = {name: coefficients(name, 5) for name in CHOICES["coefficient_type"]}
    tables |= {"polar_express at 8 steps": coefficients("polar_express", 8), "AdaMuon": ADAMUON, "MuonAdamW": NANOCHAT}
    for name, table in tables.items():
        values = torch.cat([spectra.flatten(), torch.linspace(0, 1, 1000)])
        for a, b, c in table:
            values = a * values + b * values**3 + c * values**5
        exact = u * values[: spectra.numel()].view_as(spectra)[:, None] @ vh
        iteration = replace(
            NewtonSchulz.for_device(device_type, table, dtype=torch.float16),
            panels=Panels(size // 4, traits(device_type).panels_in_place),
        )
        with fp32_products(device_type, iteration.allow_tf32):
            result = iteration(batch.to(device_type, copy=True)).cpu().double()
        plain = NewtonSchulz(table, "standard", torch.bfloat16, Panels(size))(batch.clone())
        error, bar = _error(result, exact), _error(plain, exact)
        largest = _spectral(result) if result.isfinite().all() else math.inf
        worst = max(worst, (error, bar))
        if not (largest <= 1.07 * values.max() and (error <= 1.25 * bar or math.isnan(bar))):
            found = f"errs by {error:.3f} (plain bf16: {bar:.3f}), with singular values up to {largest:.2f}"
            faults.append(f"{name} {found}; {advice}")
    require(faults)
    return f"{len(tables)} tables err by at most {worst[0]:.3f}, where plain bf16 errs by {worst[1]:.3f}"


def sharded(device_type: str) -> str:
    size = next(size for size in range(min(8, dist.get_world_size()), 0, -1) if dist.get_world_size() % size == 0)
    group, _ = dist.new_subgroups(size)
    cases = [(_random(rows * size, columns * size), axis) for rows, columns in ((8, 24), (24, 8)) for axis in (0, 1)]
    gradients = [whole.chunk(size, axis)[group.rank()].to(device_type).contiguous() for whole, axis in cases]
    axes = [(OUTPUTS, INPUTS)[axis] for _, axis in cases]
    specs = [whole_matrix("check", len(g), g.shape[1], axis) for g, axis in zip(gradients, axes, strict=True)]
    faults = []
    for mode in ("duplicated", "distributed"):
        config = MuonConfig(tp_mode=mode, fp32_matmul_prec="highest")
        weights = [torch.zeros_like(gradient) for gradient in gradients]
        engine = Engine(matrix_rule(config, device_type, size), specs, Ranks.of(group))
        engine.step(engine.new_states(weights), gradients, Rates(lr=1.0))
        for weight, (whole, axis) in zip(weights, cases, strict=True):
            expected = -math.sqrt(max(whole.shape)) * reference.orthogonalize(whole.double(), config, torch.float64)
            if not _error(weight.cpu(), expected.chunk(size, axis)[group.rank()]) < 1e-3:
                faults.append(f"--muon-tp-mode {mode} differs from the whole matrix's update")
    require(faults)
    return f"duplicated and distributed at TP={size}"


def _random(rows: int, columns: int) -> Tensor:
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(0))


def _error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.double() - expected).norm() / expected.norm())


def _spectral(matrix: Tensor) -> float:
    return float(torch.linalg.matrix_norm(matrix, 2).max())
