"""Counts that hold on any device. Nothing here is timed."""

from collections import Counter

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from mindspeed_muon import MuonConfig
from mindspeed_muon.cli.bench.measures import Allocations
from mindspeed_muon.core.engine import Engine
from mindspeed_muon.core.plan.records import Blocks, Record, whole_matrix
from mindspeed_muon.core.rules import Rates, matrix_rule, reference
from tests.support import real_shapes

DEVICES = ["cpu", "cuda", "npu"]


def counted_flops(function, *args):
    with FlopCounterMode(display=False) as counter:
        function(*args)
    return counter.get_total_flops()


@pytest.mark.parametrize(("device", "floor"), [("cpu", "medium"), ("cuda", "medium"), ("npu", "high")])
@pytest.mark.parametrize(("model", "least"), [("llama3-8b", 1.9), ("deepseek-v3", 1.6), ("qwen3-30b-a3b", 1.45)])
def test_matmul_flops_are_well_below_the_standard_iterations(device, floor, model, least):
    shapes = Counter((b.outputs, b.inputs) for record in real_shapes.records(model) for b in record.blocks)
    config, ours, standard = MuonConfig(fp32_matmul_prec=floor), 0, 0
    for shape, count in shapes.items():
        matrix = torch.empty(shape, device="meta")
        ours += count * counted_flops(matrix_rule(config, device).batcher.iteration, matrix[None])
        standard += count * counted_flops(reference.orthogonalize, matrix, config, torch.float32)
    print(f"{model} on {device}: {standard / ours:.2f}")
    assert standard / ours >= least


def one_step(records, device="cpu", **settings):
    """With that device's batching, run on the CPU in fp32."""
    update = Engine(matrix_rule(MuonConfig(**{"fp32_matmul_prec": "high", **settings}), device), records)
    weights = [torch.ones(record.shape) for record in records]
    states = update.new_states(weights)
    with Allocations() as counts:
        update.step(states, weights, Rates(0.1, 0.1))
    return counts


def experts(count):
    return [whole_matrix("fc1", 96, 128), whole_matrix("fc2", 128, 48)] * count


@pytest.mark.parametrize("device", DEVICES)
def test_128_experts_take_30_times_fewer_operations_than_a_loop(device):
    items = [(record, *torch.ones(3, *record.shape)) for record in experts(128)]
    with Allocations() as loop:
        for item in items:
            reference.step(MuonConfig(), *item, 0.1, 0.1)
    ours = one_step(experts(128), device).operations
    print(f"{device}: {loop.operations / ours:.0f} times fewer")
    assert loop.operations >= 30 * ours


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"ns_algorithm": "gram", "nesterov": True},
        {"variant": "normuon", "cautious_wd": True},
        {"variant": "adamuon", "fp32_matmul_prec": "medium"},
    ],
)
@pytest.mark.parametrize("count", [10, 100])
def test_scratch_stays_under_the_cap_whatever_the_number_of_matrices(settings, count):
    stacked = Record("stacked", (count, 16, 200), (Blocks(16, 200, count),))
    records = [*[whole_matrix("square", 32, 32), whole_matrix("tall", 200, 8)] * count, stacked]
    assert 0 < one_step(records, "cuda", scratch_mb=0.25, **settings).peak <= 0.25 * 2**20


def test_ten_times_the_matrices_take_at_most_ten_times_the_operations():
    assert one_step(experts(320)).operations <= 10 * one_step(experts(32)).operations
