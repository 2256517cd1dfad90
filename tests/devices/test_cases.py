import sys

import pytest

from tests.devices import megatron_cases, name_of, stand_alone_cases
from tests.support.pool import ROOT, TEST_DEVICE
from tests.support.processes import execute


@pytest.mark.parametrize("case", [*stand_alone_cases.CASES, *megatron_cases.CASES], ids=name_of)
def test_on_a_device(case, device_ranks, ranks, tmp_path):
    case(device_ranks, ranks, tmp_path)


@pytest.mark.skipif(TEST_DEVICE != "cpu", reason="on a GPU, run the script itself")
def test_the_gpu_report_runs_on_the_simulated_device_without_pytest(tmp_path):
    (tmp_path / "pytest.py").write_text("raise ImportError")
    command = [sys.executable, ROOT / "scripts/gpu_report.py", "--simulated", tmp_path / "report.txt"]
    status, output = execute(command, [tmp_path], time_limit=500)
    report = (tmp_path / "report.txt").read_text()
    assert status == 0 and report.endswith("\nAll 5 parts passed.\n"), output[-3000:]
    assert "Flags for this cluster" in report and "torch.optim.Muon" in report
