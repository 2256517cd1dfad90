"""`plan` on the hosts' own scripts."""

import json
import re
import sys
from pathlib import Path

import pytest

from mindspeed_muon import units
from tests.cli.test_plan_on_meta import command, planned
from tests.host.launching import FAKE_NPU, MEGATRON_LM, MOE, MUON, OVERLAP, RELEASES, TINY, start, state_line
from tests.host.llm_examples import examples, unparse
from tests.host.llm_launching import MINDSPEED_LLM, PATHS, needs_mindspeed_llm
from tests.support.processes import execute

HOSTS = [host for host in (MEGATRON_LM, *RELEASES) if host]
EXAMPLES = examples(MINDSPEED_LLM) if MINDSPEED_LLM else {}


def script_of(host):
    return next(filter(Path.is_file, [Path(host, "pretrain_gpt.py"), Path(__file__).with_name("wheel_pretrain.py")]))


@pytest.mark.parametrize("host", HOSTS)
def test_a_script_is_planned_as_it_runs_and_nothing_is_written(host, tmp_path):
    flags = f"""{TINY} {MUON} {MOE} {OVERLAP} --bf16 --pipeline-model-parallel-size 2 --expert-model-parallel-size 2
        --muon-exclude *.layers.1.*.router.weight --muon-explain"""
    files = f"--save {tmp_path}/save --tensorboard-dir {tmp_path}/board --log-progress"
    result = planned([script_of(host), *f"{flags} {files} --world-size 4 --device cpu".split()], paths=[host])
    assert list(tmp_path.iterdir()) == []

    log = start(host, 4, f"{flags} --train-iters 1 --eval-iters 0")
    sizes = [rank["muon"]["state_bytes"] for rank in result["ranks"]]
    assert state_line(log) == f"{units.size(min(sizes))} to {units.size(max(sizes))}"
    assert result["explanation"] in log.text


@pytest.mark.parametrize("host", HOSTS[:1])
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--muon-split-glu", "--muon-split-glu matches nothing on any rank"),
        ("--no-such-flag", "unrecognized arguments: --no-such-flag"),
        ("--pipeline-model-parallel-size 2 --use-tp-pp-dp-mapping", "--use-tp-pp-dp-mapping"),
    ],
)
def test_a_refusal_of_the_host_or_of_muon_is_one_line(host, flags, message):
    finished = command([script_of(host), *f"{TINY} {flags} --world-size 4".split()], paths=[host])
    assert finished.status == 2 and len(finished.output.splitlines()) == 1 and message in finished.output


@needs_mindspeed_llm
@pytest.mark.parametrize("name", EXAMPLES)
def test_every_example_of_mindspeed_llm_is_planned_at_full_size(name, tmp_path):
    entry, flags = EXAMPLES[name]
    flags = {"vocab-size": "151936", **flags, "save": f"{tmp_path}/save"}
    tp, pp, cp, ep = (
        int(flags.get(f"{kind}-parallel-size") or 1)
        for kind in ("tensor-model", "pipeline-model", "context", "expert-model")
    )
    flags |= {"world-size": pp * tp * max(cp, ep, 2 * cp), "global-batch-size": 1536}
    program = f"{FAKE_NPU}import sys, mindspeed_muon.cli; sys.exit(mindspeed_muon.cli.main())"
    words = ["plan", Path(MINDSPEED_LLM, entry), *unparse(flags).split(), "--json", "--muon-explain"]
    finished = execute([sys.executable, "-c", program, *words], PATHS, tmp_path, HF_HUB_OFFLINE="1")
    assert finished.status == 0, finished.output[-3000:]
    result = json.loads(finished.output)
    assert len(result["ranks"]) == flags["world-size"] and re.search(r" Muon ", result["explanation"])
    assert list(tmp_path.iterdir()) == []
