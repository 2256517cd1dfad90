"""Several real ranks against one."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from mindspeed_muon.cli.bench.measures import Allocations
from mindspeed_muon.core import device
from mindspeed_muon.optim import DistMuonAdamW, Muon, MuonAdamW
from tests.optim.problems import history, parameters, through_a_file, train
from tests.support.spies import Collectives

MATRICES = [(16, 40), (40, 16)]  # fewer than three ranks
REST = [(1025, 17), (7,), (20011,)]  # none divides by two or three


def groups(params):
    return [
        {"kind": "muon", "params": params[:2], "weight_decay": 0.1},
        {"kind": "adamw", "params": params[2:], "lr": 0.01, "weight_decay": 0.1},
    ]


def _set_up(name):
    params = parameters(MATRICES + (REST if name == "DistMuonAdamW" else [(3, 8, 8)]))
    return params, DistMuonAdamW(groups(params)) if name == "DistMuonAdamW" else Muon(params, shard="state")


def _held(optimizer):
    return sum(
        value.numel() for state in optimizer.state.values() for value in state.values() if torch.is_tensor(value)
    )


def _train_on_own_gradients():
    params, optimizer = _set_up("DistMuonAdamW")
    return train(optimizer, params, rank=dist.get_rank()), _held(optimizer)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_dist_muon_adamw_equals_one_process_on_the_mean_gradient_with_one_copy_of_the_state(ranks, size):
    params = parameters(MATRICES + REST)
    optimizer = MuonAdamW(groups(params))
    for step in range(3):
        for index, parameter in enumerate(params):
            parameter.grad = sum(history(parameter.shape, index, 3, rank)[step] for rank in range(size)) / size
        optimizer.step()
    weights, held = zip(*ranks(size, _train_on_own_gradients), strict=True)
    torch.testing.assert_close(weights[0], params, rtol=0, atol=2e-5)
    torch.testing.assert_close(weights, (weights[0],) * size, rtol=0, atol=0)
    assert sum(held) == _held(optimizer) and max(held) < 1.3 * sum(held) / size


def _train_under_ddp(shard):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8, bias=False) for _ in range(4)))
    model[0].requires_grad_(False)
    wrapped, optimizer = torch.nn.parallel.DistributedDataParallel(model), Muon(model.parameters(), shard=shard)
    for batch in history((48, 8)):
        optimizer.zero_grad()
        wrapped(batch.chunk(dist.get_world_size())[dist.get_rank()]).square().mean().backward()
        optimizer.step()
    return list(model.parameters()), _held(optimizer)


@pytest.mark.parametrize(
    ("size", "shard", "held"),
    [(2, "state", [128, 64]), (3, "state", [64] * 3), (2, True, [192] * 2), (2, False, [192] * 2)],
)
def test_muon_under_ddp_shares_the_matrices_out_and_equals_one_rank(ranks, size, shard, held):
    ((expected, _),) = ranks(1, _train_under_ddp, shard)
    weights, states = zip(*ranks(size, _train_under_ddp, shard), strict=True)
    torch.testing.assert_close(weights[0], expected, rtol=0, atol=1e-4)
    torch.testing.assert_close(weights, (weights[0],) * size, rtol=0, atol=0)
    assert sorted(states) == sorted(held)


def _three_steps_and_three_more(name, saved=None):
    params, optimizer = _set_up(name)
    if saved is None:
        weights = train(optimizer, params)
        if dist.get_world_size() > 1:
            with pytest.raises(RuntimeError, match="consolidate_state_dict"):
                optimizer.state_dict()
        optimizer.consolidate_state_dict()
        saved = weights, through_a_file(optimizer.state_dict()) if dist.get_rank() == 0 else None
    else:
        torch._foreach_copy_([parameter.data for parameter in params], saved[0])
        optimizer.load_state_dict(saved[1])
        optimizer.consolidate_state_dict(to=None)
        torch.testing.assert_close(optimizer.state_dict()["state"], saved[1]["state"], rtol=0, atol=0)
    return saved, train(optimizer, params, range(3, 6))


@pytest.mark.parametrize("name", ["Muon", "DistMuonAdamW"])
@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_resume_is_exact_at_the_same_world_size_and_finds_its_state_at_any(ranks, name, size):
    saved, expected = ranks(2, _three_steps_and_three_more, name)[0]
    for _, weights in ranks(size, _three_steps_and_three_more, name, saved):
        torch.testing.assert_close(weights, expected, rtol=0, atol=0 if size == 2 else 2e-5)


def _gradients_on_one_rank_only():
    params, optimizer = _set_up("DistMuonAdamW")
    if dist.get_rank() == 1:
        params[0].grad = 2 * history(MATRICES[0])[0]
    optimizer.step()
    return params


def test_a_gradient_missing_on_some_ranks_is_zero_there_and_one_missing_on_all_is_skipped(ranks):
    params = parameters(MATRICES + REST)
    params[0].grad = history(MATRICES[0])[0]
    MuonAdamW(groups(params)).step()
    for weights in ranks(2, _gradients_on_one_rank_only):
        torch.testing.assert_close(weights, params)


class _Timeline(Collectives):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.__name__.startswith(("_foreach_sqrt", "_fused_adamw")):
            self.seen.append(("compute",))
        return super().__torch_dispatch__(operator, types, args, kwargs)


def _order_of_events():
    params, optimizer = _set_up("DistMuonAdamW")
    train(optimizer, params, range(1))
    with _Timeline() as timeline:
        optimizer.step()
    return " ".join(event[0] for event in timeline.seen)


def test_all_reductions_start_first_and_each_group_is_sent_while_the_next_is_computed(ranks):
    for events in ranks(2, _order_of_events):
        assert events.rindex(" reduce") < events.index("broadcast") < events.index("compute")


def _different_models():
    params = parameters(MATRICES)
    params[0].data += dist.get_rank()
    with pytest.raises(ValueError, match="hold different parameters"):
        train(Muon(params), params)
    own_group, _ = dist.new_subgroups(1)
    return train(Muon(params, process_group=own_group), params)


def test_ranks_that_are_not_replicas_are_refused_unless_given_their_own_group(ranks):
    first, second = ranks(2, _different_models)
    torch.testing.assert_close(second[0], first[0] + 1)


def _in_many_buckets(scratch_mb):
    with patch.dict(device.TRAITS, cpu=replace(device.TRAITS["cpu"], scratch_mb=scratch_mb)):
        params = parameters([(32, 96), (48, 32)] * 100)
        optimizer = DistMuonAdamW([{"kind": "muon", "params": params[:150]}, {"kind": "adamw", "params": params[150:]}])
        train(optimizer, params, [0], rank=dist.get_rank())
        with Allocations() as memory:
            optimizer.step()
    return memory.peak, torch.cat([parameter.detach().flatten() for parameter in params])


def test_buffers_stay_under_the_cap_and_the_cap_leaves_the_step_as_it_is(ranks):
    for (peak, weights), (roomy_peak, expected) in zip(
        *(ranks(2, _in_many_buckets, mb) for mb in (0.5, 64)), strict=True
    ):
        assert peak < 2**19 < weights.nbytes / 3 < roomy_peak
        torch.testing.assert_close(weights, expected, rtol=0, atol=2e-5)


def _momenta_of_a_compiled_run():
    params = parameters([(8, 20), (8, 20)])
    train(optimizer := Muon(params, backend_steps=1, momentum=0.9, compile=True), params)
    return [optimizer.state[parameter]["momentum_buffer"] for parameter in params]


def test_a_compiled_owner_has_the_momentum_of_its_followers_so_any_rank_saves_an_exact_resume(ranks):
    torch.testing.assert_close(*ranks(2, _momenta_of_a_compiled_run), rtol=0, atol=0)
