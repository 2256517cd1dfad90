"""A matrix whose gradient stops, such as an expert that is no longer chosen, comes to rest."""

import pytest
import torch
from torch.distributed.tensor import Shard, distribute_tensor

from mindspeed_muon.optim import AdaMuon, Muon, muon_step_fused
from tests.optim.problems import MAKERS, history, mesh_of, parameters, start, train, whole
from tests.support import formulas

SHAPE, LIVE, MOST = (8, 12), 20, 450
pytestmark = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="torch.optim.Muon came with torch 2.9")


class _Fused:
    def __init__(self, params, weight_decay):
        (self._weight,), self._moments = params, (torch.zeros(1, *SHAPE), torch.zeros(1, 1, SHAPE[1]))

    def step(self):
        stacks = self._weight.grad[None], self._weight.data[None]
        muon_step_fused(*stacks, *self._moments, 0.95, 0.02, 0.0, 0.95, 5, -2)


WAYS = {
    "torch": lambda params, **options: torch.optim.Muon(params, lr=0.02, **options),
    **{name: MAKERS[name] for name in ("Muon", "AdaMuon", "MuonAdamW muon")},
    "compiled": lambda params, **options: Muon(params, compile=True, **options),
    "fp16 iteration": lambda params, **options: Muon(params, ns_dtype=torch.float16, **options),
    "fused": _Fused,
}


def _steps_until_rest(way, is_sharded=False, **options):
    """After the last gradient, until a step has less than half the size that the last live one had."""

    def placed(tensor):
        return distribute_tensor(tensor, mesh_of((2,)), [Shard(0)]) if is_sharded else tensor

    weight, zeros, sizes = torch.nn.Parameter(placed(start(SHAPE))), placed(torch.zeros(SHAPE)), []
    optimizer = WAYS[way]([weight], weight_decay=0, **options)
    for gradient in [*map(placed, history(SHAPE, steps=LIVE)), *[zeros] * MOST]:
        before, weight.grad = whole(weight), gradient
        optimizer.step()
        sizes.append((whole(weight) - before).norm())
        if len(sizes) > LIVE and sizes[-1] < sizes[LIVE - 1] / 2:
            break
    return len(sizes) - LIVE


@pytest.fixture(scope="module")
def torchs():
    return _steps_until_rest("torch")


@pytest.mark.parametrize("way", ["Muon", "compiled", "fp16 iteration"])
def test_muon_rests_when_torchs_does(torchs, way):
    assert _steps_until_rest(way) == pytest.approx(torchs, abs=5)


@pytest.mark.parametrize("way", ["AdaMuon", "MuonAdamW muon", "fused"])
def test_the_other_rules_rest_no_later(torchs, way):
    assert _steps_until_rest(way) <= torchs


@pytest.mark.parametrize("way", ["Muon", "AdaMuon", "MuonAdamW muon"])
def test_a_sharded_matrix_rests_when_a_whole_one_does(ranks, way):
    assert ranks(2, _steps_until_rest, way, True, eps=1e-2) == [_steps_until_rest(way, eps=1e-2)] * 2


@pytest.mark.parametrize(
    ("way", "default", "fading"),
    [("Muon", 1e-7, 0.95), ("MuonAdamW muon", 1e-6, 0.95), ("AdaMuon", 1e-7, 0.8 / 0.95**0.5)],
)
def test_a_larger_eps_brings_the_rest_forward_by_the_steps_in_which_the_direction_fades_as_much(way, default, fading):
    earlier = _steps_until_rest(way) - _steps_until_rest(way, eps=default / fading**30)
    assert earlier == pytest.approx(30, abs=1)


def test_without_eps_gradients_of_any_size_give_the_full_step():
    (tiny,) = params = parameters([SHAPE])
    tiny.grad = 1e-12 * history(SHAPE)[0]
    Muon(params, eps=0).step()
    expected = formulas.muon(start(SHAPE), history(SHAPE)[:1], 0.02, mode="shape_scaling", table="simple")
    formulas.assert_moved_to(tiny.detach(), expected, start(SHAPE))


def test_a_vector_under_adamuon_rests_too():
    (vector,) = params = parameters([(7,)])
    train(optimizer := AdaMuon(params, weight_decay=0), params)
    vector.grad.zero_()
    for _ in range(100):
        before = vector.detach().clone()
        optimizer.step()
    torch.testing.assert_close(vector.detach(), before, rtol=0, atol=1e-6)
