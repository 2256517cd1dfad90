"""Every training script under MindSpeed-LLM's examples/mcore, with `--optimizer muon` added."""

import re
from argparse import Namespace
from collections import defaultdict

import pytest
import torch

from mindspeed_muon.plugin import MuonOptimizerFeature
from tests.host.llm_examples import examples
from tests.host.llm_launching import (
    MINDSPEED_LLM,
    assert_same_weights,
    launch,
    needs_mindspeed_llm,
    saved_weights,
    train,
)

pytestmark = needs_mindspeed_llm
EXAMPLES = examples(MINDSPEED_LLM) if MINDSPEED_LLM else {}
RUNS = defaultdict(list)  # scripts that differ only in size share a run
for name, example in EXAMPLES.items():
    RUNS[example.entry, example.shrunk()].append(name)


def for_adam(flags):
    """The host's own savings of memory need an NPU."""
    return re.sub(r"--(reuse-fp32-param|swap-optimizer(-times \d+)?|o2-optimizer)", "", flags)


def adam_resumes(folder, entry, flags):
    flags = for_adam(flags).replace("--use-distributed-optimizer", "")  # which cannot load fp32 weights among bf16 ones
    train(1, f"{flags} --save {folder}", "", entry)
    train(1, f"{flags} --load {folder} --ckpt-step 2 --save {folder}/again", "", entry)
    return all(map(torch.equal, saved_weights(folder).values(), saved_weights(folder / "again").values()))


@pytest.mark.parametrize(("entry", "flags"), RUNS, ids=["+".join(names) for names in RUNS.values()])
def test_the_script_trains_saves_and_resumes_exactly_at_toy_size(tmp_path, entry, flags):
    first, second = tmp_path / "first", tmp_path / "second"
    if "--stage dpo" in flags and launch(1, f"{for_adam(flags)} --save {tmp_path}/reference", "", entry).status == 0:
        flags += f" --ref-model {tmp_path}/reference"  # else the host takes the resumed weights for the reference
    log = launch(1, f"{flags} --optimizer muon --save {first}", entry=entry)
    if log.status and (adam := launch(1, for_adam(flags), set_up="", entry=entry)).status:
        error, adams = (run.text.strip().splitlines()[-1] for run in (log, adam))
        pytest.skip(f"does not run here with the host's Adam either: {adams} (with Muon: {error})")
    assert log.status == 0 and "mindspeed_muon: " in log.text, log.text[-4000:]
    if not any(log.values("grad norm")) and not any(train(1, for_adam(flags), "", entry).values("grad norm")):
        pytest.skip("has no gradient here, with the host's Adam either")
    before, after = saved_weights(first, 2), saved_weights(first, 3)
    assert all(weight.isfinite().all() for weight in after.values())
    assert any(not after[name].equal(weight) for name, weight in before.items() if "linear_" in name or "_proj" in name)

    if "--qlora" in flags:
        pytest.skip("trains and saves, but the host loads only weights that were quantised beforehand")
    (first / "latest_checkpointed_iteration.txt").write_text("2")
    loading = f"--load {first}"
    if "--lora-ckpt-filter" in flags:  # it saves the adapters alone
        train(
            1, f"{for_adam(flags).replace('--lora-ckpt-filter', '')} --no-save-optim --save {tmp_path}/base", "", entry
        )
        loading = f"--load {tmp_path}/base --lora-load {first}"
    resumed = train(1, f"{flags} --optimizer muon {loading} --save {second}", entry=entry)
    assert resumed.losses == log.losses[2:]
    is_exact = all(map(torch.equal, saved_weights(second, 3).values(), after.values()))
    if not is_exact and not adam_resumes(tmp_path / "adam", entry, flags):
        pytest.skip("trains and resumes, but the first gradient after a resume differs, with the host's Adam too")
    assert resumed.values("grad norm") == log.values("grad norm")[2:]
    assert_same_weights(saved_weights(second, 3), after)


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_scripts_flags_are_accepted_at_full_size(tmp_path, name):
    flags = EXAMPLES[name].flags
    values = {flag.replace("-", "_"): value or True for flag, value in flags.items()}
    args = Namespace(**{"expert_tensor_parallel_size": flags.get("tensor-model-parallel-size"), **values})
    args.optimizer, args.save = "muon", tmp_path
    if "tp-2d" in flags:  # one script of 26.0.0
        with pytest.raises(ValueError, match="--tp-2d"):
            MuonOptimizerFeature().check_flags(args)
    else:
        assert MuonOptimizerFeature().check_flags(args) is None
