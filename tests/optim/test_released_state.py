"""State dicts that earlier releases wrote, after two steps from zero weights. DistMuonAdamW's is from two ranks."""

import pytest
import torch

from mindspeed_muon import optim
from tests.optim.problems import train
from tests.support.released import RELEASED, stand_alone


def _resume(version, name):
    saved = torch.load(RELEASED / version / f"optim/{name}.pt", weights_only=True)
    optimizer, params = stand_alone(name, optim)
    torch._foreach_copy_([parameter.data for parameter in params], saved["weights"])
    optimizer.load_state_dict(saved["state_dict"])
    optimizer.consolidate_state_dict(to=None)
    torch.testing.assert_close(optimizer.state_dict()["state"], saved["state_dict"]["state"], rtol=0, atol=0)
    return train(optimizer, params, range(2, 3)), saved["weights_after_step_3"]


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("name", ["Muon", "AdaMuon", "MuonAdamW", "DistMuonAdamW"])
def test_a_released_state_dict_opens_whole_and_trains_on(ranks, name, size):
    for actual, expected in ranks(size, _resume, "v1", name):
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-6)


def test_a_released_schedule_goes_on():
    optimizer, _ = stand_alone("AdaMuon", optim)
    schedule = optim.CosineAnnealingWarmup(optimizer, 0, 1, 0, 0, 0)
    schedule.load_state_dict(torch.load(RELEASED / "v1/optim/CosineAnnealingWarmup.pt")["state_dict"])
    schedule.step()
    assert schedule.get_last_lr() == pytest.approx([1e-5 + 0.75 * (1e-3 - 1e-5)])  # a third of the way down the cosine
