"""`state_dtype` and `master_remainders` on the stand-alone classes."""

import copy

import pytest
import torch

from mindspeed_muon.optim import AdaMuon, DistMuonAdamW, Muon, MuonAdamW
from tests.optim.problems import SHAPES, history, parameters, start, through_a_file, train
from tests.support import formulas

NARROW = {"state_dtype": torch.bfloat16, "master_remainders": True}
MAKERS = {
    "Muon": lambda params, **options: Muon(params, 1e-4, **options),
    "AdaMuon": lambda params, **options: AdaMuon(params, 1e-5, **options),
    "MuonAdamW muon": lambda params, **options: MuonAdamW([{"kind": "muon", "params": params, "lr": 1e-4}], **options),
    "MuonAdamW adamw": lambda params, **options: MuonAdamW([{"kind": "adamw", "params": params}], **options),
}
each_optimizer = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


def master(optimizer, parameter):
    return (parameter.detach().float().view(torch.int32) + optimizer.state[parameter]["master_remainder"]).view(
        torch.float32
    )


@each_optimizer
def test_a_bf16_model_takes_the_steps_of_an_fp32_one(make):
    short = parameters(SHAPES, torch.bfloat16)
    wide = [torch.nn.Parameter(parameter.detach().float()) for parameter in short]
    ours, expected = make(short), make(wide)
    train(ours, short)
    for step in range(3):
        for index, parameter in enumerate(wide):
            parameter.grad = history(parameter.shape, index)[step].bfloat16().float()
        expected.step()
    assert all(torch.equal(master(ours, s), w) for s, w in zip(short, wide, strict=True))


@each_optimizer
def test_bf16_moments_take_half_the_memory_and_nearly_the_same_steps(make):
    short, wide = parameters(SHAPES), parameters(SHAPES)
    optimizer = make(short, state_dtype=torch.bfloat16)
    for index, (actual, expected) in enumerate(zip(train(optimizer, short), train(make(wide), wide), strict=True)):
        formulas.assert_moved_to(actual, expected, start(actual.shape, index), 0.06)
    moments = [t for p in short for t in optimizer.state[p].values() if getattr(t, "shape", None) == p.shape]
    assert {moment.dtype for moment in moments} == {torch.bfloat16}


@each_optimizer
def test_a_resume_and_a_copy_are_bit_identical(make):
    params = parameters(SHAPES, torch.bfloat16)
    train(optimizer := make(params, **NARROW), params)
    again, copied = copy.deepcopy(params), copy.deepcopy(optimizer)
    (resumed := make(again, **NARROW)).load_state_dict(through_a_file(optimizer.state_dict()))
    runs = [(each, each.param_groups[0]["params"]) for each in (optimizer, resumed, copied)]
    for each, own in runs:
        train(each, own, range(3, 6))
    masters = [torch.cat([master(each, p).flatten() for p in own]) for each, own in runs]
    assert torch.equal(masters[0], masters[1]) and torch.equal(masters[0], masters[2])


def test_both_can_be_switched_at_a_load(capsys):
    params = parameters(SHAPES[:1], torch.bfloat16)
    train(narrow := Muon(params, **NARROW), params)
    (plain := Muon(params, master_remainders=False)).load_state_dict(narrow.state_dict())
    assert "remainders are dropped" in capsys.readouterr().out and "master_remainder" not in plain.state[params[0]]
    saved, widened = (each.state[params[0]]["momentum_buffer"] for each in (narrow, plain))
    assert widened.dtype == torch.float32 and torch.equal(widened, saved.float())
    cast = copy.deepcopy(narrow.state_dict())
    cast["state"][0]["master_remainder"] = cast["state"][0]["master_remainder"].bfloat16()
    with pytest.raises(ValueError, match="has been cast"):
        narrow.load_state_dict(cast)
    narrow.load_state_dict(plain.state_dict())
    assert torch.equal(narrow.state[params[0]]["momentum_buffer"], saved)
    assert torch.equal(master(narrow, params[0]), params[0].float())


def _shared_out():
    def make(params):
        groups = [{"kind": "muon", "params": params[:2]}, {"kind": "adamw", "params": params[2:]}]
        return (
            DistMuonAdamW(groups, **NARROW) if torch.distributed.get_world_size() > 1 else MuonAdamW(groups, **NARROW)
        )

    params = parameters([*SHAPES[:2], (256, 64)], torch.bfloat16)
    train(first := make(params), params)
    first.consolidate_state_dict(None)
    (second := make(params)).load_state_dict(first.state_dict())
    return train(second, params, range(3, 6))


def test_ranks_that_share_the_state_out_equal_one_through_a_resume(ranks):
    (expected,) = ranks(1, _shared_out)
    for weights in ranks(2, _shared_out):
        torch.testing.assert_close(weights, expected, rtol=0, atol=0)


def test_the_compiled_step_keeps_them_too():
    results = []
    for compiled in (False, True):
        params = parameters(SHAPES[:1], torch.bfloat16)
        train(optimizer := Muon(params, 1e-3, compile=compiled, **NARROW), params)
        results.append(master(optimizer, params[0]))
    formulas.assert_moved_to(*results, start(SHAPES[0], 0, torch.bfloat16).float(), 0.02)


@pytest.mark.parametrize(
    ("dtypes", "options", "message"),
    [
        ([torch.float32], {"master_remainders": True}, "master_remainders completes bf16"),
        ([torch.float32], {"state_dtype": torch.float16}, "state_dtype: got torch.float16"),
        ([torch.float64], {"state_dtype": torch.bfloat16}, "state_dtype cannot serve.*float64"),
    ],
)
def test_what_cannot_be_kept_so_is_refused_at_once(dtypes, options, message):
    with pytest.raises(ValueError, match=message):
        Muon([torch.nn.Parameter(torch.ones(2, 2, dtype=dtype)) for dtype in dtypes], **options)
