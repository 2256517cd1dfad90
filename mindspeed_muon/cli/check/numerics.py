"""The devices' collectives and products, against values worked out on the host. These need no Megatron."""

import math
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_muon.config import MuonConfig
from mindspeed_muon.core import reference
from mindspeed_muon.core.agreement import gather
from mindspeed_muon.core.muon import MuonUpdate, Rates
from mindspeed_muon.core.newton_schulz import NewtonSchulz
from mindspeed_muon.core.records import INPUTS, OUTPUTS, whole_matrix
from mindspeed_muon.core.rule import Rule


def require(faults: list[str]) -> None:
    """Faults are collected first, so that no rank leaves while the others are still in a collective."""
    if faults:
        raise RuntimeError("; ".join(dict.fromkeys(faults)))


def collectives(device_type: str) -> str:
    rank, size = dist.get_rank(), dist.get_world_size()
    wrong = {"all_gather_object": gather(rank) != list(range(size))}
    for dtype in (torch.float32, torch.bfloat16, torch.int64):
        # Small sums, which bf16 holds exactly, in a slice at an odd offset, as a bucket's stretches are.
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
    # Uneven, and with nothing for some ranks.
    sizes = [target % 3 for target in range(size)]
    outgoing, incoming = torch.full((sum(sizes),), float(rank)), torch.empty(size * sizes[rank], device=device_type)
    dist.all_to_all_single(incoming, outgoing.to(device_type), [sizes[rank]] * size, sizes)
    wrong["all_to_all_single"] = incoming.tolist() != [source for source in range(size) for _ in range(sizes[rank])]
    require([f"{name} gave wrong values" for name, is_wrong in wrong.items() if is_wrong])
    return "reduce, broadcast, all_reduce, all_to_all_single, all_gather_object"


def low_precision(device_type: str) -> str:
    """The bar is the standard bf16 iteration, which is what other implementations run."""
    config, size = MuonConfig(), 64 if device_type == "cpu" else 512
    iteration = replace(NewtonSchulz.configured(config, device_type), dtype=torch.float16, panel_rows=size // 2)
    u, _, vh = torch.linalg.svd(_random(size, 4 * size), full_matrices=False)
    matrix = u * torch.logspace(0, -3, size) @ vh
    exact = reference.orthogonalize(matrix.double(), config, torch.float64)
    bar = _error(reference.orthogonalize(matrix, config, torch.bfloat16), exact)
    found, faults = [], []
    # The entries of a large normalised matrix are this small.
    subnormal = torch.full((1, 16, 16), 2.0**-20).to(device_type, torch.float16)
    if float(torch.bmm(subnormal, torch.ones_like(subnormal))[0, 0, 0]) != 2.0**-16:
        faults.append("fp16 products flush subnormal numbers to zero; use --muon-fp32-matmul-prec high")
    for algorithm in ("standard", "gram"):
        result = replace(iteration, algorithm=algorithm)(matrix[None].to(device_type, copy=True))[0].cpu().double()
        found.append(f"{algorithm} errs by {_error(result, exact):.3f}")
        if not (_error(result, exact) <= 1.25 * bar and _spectral(result) <= 1.07 * _spectral(exact)):
            faults.append(f"{found[-1]}, where plain bf16 errs by {bar:.3f}; use --muon-fp32-matmul-prec high")
    require(faults)
    return f"{', '.join(found)}, plain bf16 by {bar:.3f}"


def sharded(device_type: str) -> str:
    size = next(size for size in range(min(8, dist.get_world_size()), 0, -1) if dist.get_world_size() % size == 0)
    group, _ = dist.new_subgroups(size)
    cases = [(_random(rows * size, columns * size), axis) for rows, columns in ((8, 24), (24, 8)) for axis in (0, 1)]
    gradients = [whole.chunk(size, axis)[group.rank()].to(device_type).contiguous() for whole, axis in cases]
    axes = [(OUTPUTS, INPUTS)[axis] for _, axis in cases]
    records = [whole_matrix("check", len(g), g.shape[1], axis) for g, axis in zip(gradients, axes, strict=True)]
    faults = []
    for mode in ("duplicated", "distributed"):
        config = MuonConfig(tp_mode=mode, fp32_matmul_prec="highest")
        weights = [torch.zeros_like(gradient) for gradient in gradients]
        update = MuonUpdate(Rule.configured(config, device_type, size), records, group)
        update.step(weights, gradients, update.new_states(device_type), Rates(lr=1.0))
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
    return float(torch.linalg.matrix_norm(matrix, 2))
