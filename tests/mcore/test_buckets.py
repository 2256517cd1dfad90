"""Overlap, and what goes over the wire."""

import os

import pytest
import torch
import torch.distributed as dist

from tests.support import pool, runs
from tests.support.runs import LAYER_WISE, LLAMA, MODES, MOE, OVERLAP, ep, pp, run, sync
from tests.support.spies import Collectives

VIRTUAL = f"--num-layers 4 {pp(2)} --num-layers-per-virtual-pipeline-stage 1"


@pytest.mark.parametrize(
    ("size", "flags"), [(2, ""), (2, "--bf16"), (2, "--bf16 --grad-reduce-in-bf16"), (2, MOE), (4, VIRTUAL)]
)
def test_overlap_and_the_way_of_reducing_change_no_bit_at_dp_2(ranks, size, flags):
    plain = run(ranks, size, f"{flags} {LAYER_WISE} {sync('reduce')}")
    for variant in (f"{OVERLAP} {sync('reduce')}", f"{OVERLAP} {sync('all-reduce')}"):
        overlapped = run(ranks, size, f"{flags} {variant}")
        assert overlapped.losses == plain.losses
        runs.assert_identical(overlapped, plain)


def _broadcasts_so_far(collectives):
    return sum(seen.name in ("broadcast", "allgather") for seen in collectives.seen)


def _timeline(flags):
    """How many broadcasts had started at each point of a second step, and reductions by the last layer's backward."""
    trainer = runs.make_trainer(f"{flags} {runs.UNCHECKED}")
    trainer.step()
    layers, points = trainer.models[0].decoder.layers, {}

    def note(name, count):
        points[name] = count

    with Collectives() as collectives:
        for index, layer in enumerate(layers):
            layer.register_forward_hook(lambda *_, index=index: note(index, _broadcasts_so_far(collectives)))
        layers[0].input_layernorm.weight.register_hook(
            lambda _: note("reductions", sum("reduce" in seen.name for seen in collectives.seen))
        )
        trainer.step()
    return points, _broadcasts_so_far(collectives)


@pytest.mark.parametrize("mode", MODES[:2])
def test_weights_travel_during_the_forward_pass_and_gradients_during_the_backward_pass(ranks, mode):
    flags = f"--num-layers 4 --micro-batch-size 4 {sync(mode)}"
    for points, total in ranks(2, _timeline, f"{flags} {OVERLAP}"):
        assert 0 < points[0] < points[1] < points[2] < points[3] == total
        assert points["reductions"] > 0
    for points, total in ranks(2, _timeline, f"{flags} {LAYER_WISE}"):
        assert set(points.values()) == {0} and total > 0


def _evaluate_straight_after_a_step(flags, how):
    trainer = runs.make_trainer(f"{flags} {runs.UNCHECKED}")
    trainer.step()
    if how == "hooks removed":
        trainer.chunks[0].disable_forward_pre_hook()
    elif how == "stepped with no hooks":
        trainer.chunks[0].disable_forward_pre_hook()
        trainer.step()
    elif how == "sharded state":
        trainer.optimizer.sharded_state_dict(trainer.models[0].sharded_state_dict())
    elif how == "forward passes repeated":
        for _ in range(2):
            trainer.chunks[0].start_param_sync()
            trainer.chunks[0].zero_grad_buffer()
            trainer._run(trainer.text.training_batch(0), forward_only=False)
    return {name: parameter.detach().clone() for name, parameter in trainer.models[0].named_parameters()}


@pytest.mark.parametrize("how", ["hooks removed", "stepped with no hooks", "sharded state", "forward passes repeated"])
@pytest.mark.parametrize("mode", MODES[:2])
def test_every_rank_has_the_last_steps_weights_when_they_are_needed(ranks, how, mode):
    flags = f"{OVERLAP} {sync(mode)}"
    stale = ranks(2, _evaluate_straight_after_a_step, flags, "not waited for")
    assert any(not torch.equal(stale[0][name], stale[1][name]) for name in stale[0])
    first, second = ranks(2, _evaluate_straight_after_a_step, flags, how)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def _with_aligned_dispatch(flags):
    """As Megatron's training loop sets it up by default when there are several chunks."""
    trainer = runs.make_trainer(flags)
    config = trainer.chunks[0].config
    config.param_sync_func = [chunk.start_param_sync for chunk in trainer.chunks]
    config.grad_sync_func = [chunk.start_grad_sync for chunk in trainer.chunks]
    trainer.chunks[0].ddp_config.align_param_gather = True
    return [trainer.step().loss for _ in range(3)]


def test_the_schedule_may_start_each_chunks_collectives_itself(ranks):
    # The same buckets in both runs, since their slices set the order in which the norm is summed.
    expected = run(ranks, 4, f"{VIRTUAL} {OVERLAP}".replace("--overlap-param-gather", ""))
    assert ranks(4, _with_aligned_dispatch, f"{VIRTUAL} {OVERLAP}")[0] == expected.losses


def _bytes_written():
    with open("/proc/self/io") as counters:
        return int(dict(line.split(": ") for line in counters)["wchar"])


def _bytes_of_a_step_and_of_an_all_reduce(flags):
    trainer = runs.make_trainer(flags)
    gradients = torch.zeros(sum(parameter.numel() for parameter in trainer.models[0].parameters())).to(pool.DEVICE)
    sent = []
    for action in (trainer.step, lambda: dist.all_reduce(gradients)):
        dist.barrier()
        before = _bytes_written()
        action()
        trainer.finish_weight_sync()
        dist.barrier()
        sent.append(_bytes_written() - before)
    return sent


@pytest.mark.skipif(
    not os.path.exists("/proc/self/io"), reason="needs Linux's count of the bytes that a process writes"
)
@pytest.mark.parametrize(("mode", "least", "most"), [("reduce", 0.7, 0.92), ("all-reduce", 1.24, 1.27)])
def test_bytes_on_loopback_beside_a_plain_all_reduce(ranks, mode, least, most):
    model = f"--bf16 {LLAMA} --num-layers 4 --hidden-size 256 --ffn-hidden-size 704 --seq-length 4"
    flags = f"{model} {OVERLAP} --ddp-bucket-size 1000000 {sync(mode)}"
    step, all_reduce = map(sum, zip(*ranks(4, _bytes_of_a_step_and_of_an_all_reduce, flags), strict=True))
    print(f"{sync(mode)}: {step:,} bytes, {step / all_reduce:.3f} of an all-reduce's {all_reduce:,}")
    assert least < step / all_reduce <= most


def _collectives_of_a_step(flags):
    trainer = runs.make_trainer(f"{flags} {runs.UNCHECKED}")
    with Collectives() as collectives:
        trainer.chunks[0].finish_grad_sync()
        trainer.optimizer.step()
    return len(collectives.seen)


def test_the_number_of_collectives_follows_the_ranks_and_not_the_experts(ranks):
    # A reduction and a broadcast for each of 4 owners, 4 parts of the embedding and 2 expert owners, and the norm.
    counts = ranks(4, _collectives_of_a_step, f"{MOE} {ep(2)} {LAYER_WISE} --num-experts 64 {sync('reduce')}")
    assert max(counts) <= 2 * (4 + 4 + 2) + 1
