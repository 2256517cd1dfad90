"""What users of torch.optim expect."""

import copy
import sys

import pytest
import torch

from mindspeed_muon.optim import CosineAnnealingWarmup, DistMuonAdamW, Muon, MuonAdamW
from tests.optim.problems import MAKERS, SHAPES, each_optimizer, parameters, start, through_a_file, train
from tests.support.processes import execute


@each_optimizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_resume_with_a_scheduler_is_exact(make, dtype):
    def set_up(params):
        optimizer = make(params, lr=0.1, weight_decay=0.1)
        return optimizer, CosineAnnealingWarmup(optimizer, 0.01, 0.1, 0.02, 2, 5)

    params = parameters(SHAPES, dtype)
    optimizer, scheduler = set_up(params)
    copies = [torch.nn.Parameter(weight) for weight in train(optimizer, params, scheduler=scheduler)]
    resumed, its_scheduler = set_up(copies)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    its_scheduler.load_state_dict(through_a_file(scheduler.state_dict()))
    expected = train(optimizer, params, range(3, 6), scheduler=scheduler)
    torch.testing.assert_close(train(resumed, copies, range(3, 6), scheduler=its_scheduler), expected, rtol=0, atol=0)
    torch.testing.assert_close(resumed.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0)


@each_optimizer
def test_a_deep_copy_goes_on_as_the_original(make):
    params = parameters(SHAPES)
    optimizer = make(params)
    train(optimizer, params)
    twin, its_params = copy.deepcopy((optimizer, params))
    torch.testing.assert_close(train(twin, its_params), train(optimizer, params), rtol=0, atol=0)


@each_optimizer
def test_a_closure_is_run_with_gradients_on_and_its_loss_returned(make):
    (parameter,) = parameters(SHAPES[:1])

    def closure():
        loss = parameter.square().sum()
        loss.backward()
        return loss

    with torch.no_grad():
        loss = make([parameter]).step(closure)
    assert loss == start(SHAPES[0]).square().sum() > parameter.square().sum()


@each_optimizer
def test_missing_gradients_are_skipped_and_zero_ones_only_decay(make):
    missing, idle = parameters(SHAPES[:2])
    idle.grad = torch.zeros_like(idle)
    optimizer = make([missing, idle], lr=0.1, weight_decay=0.5)
    optimizer.step()
    assert torch.equal(missing, start(SHAPES[0])) and missing not in optimizer.state
    shape_factor = (40 / 16) ** 0.5 if optimizer.param_groups[0].get("kind") == "muon" else 1
    torch.testing.assert_close(idle, (1 - 0.05 * shape_factor) * start(SHAPES[1], 1))


@each_optimizer
def test_an_added_group_is_trained_with_its_own_options(make):
    params, alone = parameters(SHAPES[:2]), parameters(SHAPES[:2])
    optimizer = make(params[:1])
    train(optimizer, params[:1])
    optimizer.add_param_group({**optimizer.param_groups[0], "params": params[1:], "lr": 0.5})
    assert torch.equal(train(optimizer, params)[1], train(make(alone, lr=0.5), alone)[1])


@each_optimizer
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(make):
    params, others = parameters(SHAPES), parameters(SHAPES[::-1])
    optimizer, other = make(params, lr=0.1), make(others, lr=0.2)
    train(optimizer, params), train(other, others)
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ValueError, match="does not fit"):
        optimizer.load_state_dict(other.state_dict())
    torch.testing.assert_close(optimizer.state_dict()["state"], before["state"])
    assert optimizer.param_groups[0]["lr"] == 0.1


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Muon", {"lr": -1}),
        ("Muon", {"lr": torch.ones(2)}),
        ("Muon", {"momentum": 1}),
        ("Muon", {"backend": "svd"}),
        ("Muon", {"backend_steps": 0}),
        ("Muon", {"scale_mode": "big"}),
        ("Muon", {"coefficients": "quintik"}),
        ("Muon", {"coefficients": [(1, 2, 3)]}),
        ("Muon", {"ns_dtype": torch.int8}),
        ("Muon", {"weight_decay": float("nan")}),
        ("AdaMuon", {"lr": lambda step: 0.1}),
        ("AdaMuon", {"betas": (0.9, 1.0)}),
        ("AdaMuon", {"nesterov": False}),
        ("AdaMuon", {"backend": "svd"}),
        ("MuonAdamW muon", {"kind": "bad"}),
        ("MuonAdamW muon", {"ns_steps": 6}),
        ("MuonAdamW muon", {"betas": (0.9, 0.95)}),
        ("MuonAdamW adamw", {"momentum": 0.9}),
        ("MuonAdamW adamw", {"eps": -1}),
    ],
)
def test_a_bad_option_is_named_at_construction(name, options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))}: "):
        MAKERS[name](parameters(SHAPES), **options)


def test_what_cannot_work_is_refused_with_the_way_out():
    optimizer = Muon(parameters(SHAPES))
    with pytest.raises(ValueError, match=r"shape \(5,\) is not a matrix; give it to AdamW"):
        optimizer.add_param_group({"params": parameters([(5,)])})
    assert len(optimizer.param_groups) == 1
    with pytest.raises(ValueError, match="init_process_group"):
        DistMuonAdamW([{"kind": "muon", "params": parameters(SHAPES)}])
    with pytest.raises(ValueError, match=r"^init_lr: "):
        CosineAnnealingWarmup(optimizer, 0.2, 0.1, 0.01, 5, 5)
    edited = MuonAdamW([{"kind": "muon", "params": []}])
    edited.param_groups[0]["kind"] = "bad"
    with pytest.raises(ValueError, match=r"^kind: got 'bad'"):
        edited.step()


def test_the_module_needs_torch_alone():
    code = """
import sys
sys.modules.update(dict.fromkeys(["megatron", "mindspeed", "numpy", "triton", "matplotlib"]))
import torch
from mindspeed_muon.optim import MuonAdamW, parameter_groups
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
model(torch.ones(4)).sum().backward()
MuonAdamW(parameter_groups(model)).step()
"""
    status, output = execute([sys.executable, "-c", code])
    assert status == 0, output
