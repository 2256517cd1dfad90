"""Run on the ranks, before the script. They only watch, and write what they saw to a file for each rank."""

import os
from pathlib import Path

import torch

from tests.host import npu_kernels


def _around_each_step(folder, watch):
    from mindspeed_muon.mcore.optimizer import MuonOptimizer

    real, seen = MuonOptimizer.step, []

    def step(optimizer):
        results = []
        seen.append(watch(optimizer, lambda: results.append(real(optimizer))))
        torch.save(seen, Path(folder, f"{os.environ['RANK']}.pt"))
        return results[0]

    MuonOptimizer.step = step


def updates(folder):
    """For each step and parameter: its weight before, its gradient, and its weight after."""

    def watch(optimizer, step):
        chunks = enumerate(optimizer.model_chunks)
        named = {f"{i}.{name}": p for i, chunk in chunks for name, p in chunk.named_parameters() if p.requires_grad}
        before = {name: (p.detach().clone(), p.main_grad.clone()) for name, p in named.items()}
        step()
        return {name: (*before[name], p.detach().clone()) for name, p in named.items()}

    _around_each_step(folder, watch)


def logits(folder, replay):
    """For each step: the kernel's largest logit, and the one that is logged.

    With `replay`, also the kernel's largest for each layer when the step's inputs go through it again.
    """
    from megatron.core.transformer.attention import Attention

    npu_kernels.LOGITS, calls, real = [], [], Attention.__call__

    def call(layer, *args, **kwargs):
        calls.append((layer, args, kwargs))
        return real(layer, *args, **kwargs)

    def watch(optimizer, step):
        largest, again = max(npu_kernels.LOGITS), []
        step()
        (logged,) = (value for name, value in optimizer.metrics.items() if name.endswith("max-attention-logit"))
        for layer, args, kwargs in calls if replay else ():
            with torch.no_grad():
                real(layer, *args, **kwargs)
            again.append(npu_kernels.LOGITS[-1])
        npu_kernels.LOGITS.clear()
        calls.clear()
        return largest, logged, again

    Attention.__call__ = call
    _around_each_step(folder, watch)


def spying(name, *arguments):
    return f"import tests.host.llm_spies as spies; spies.{name}(*{[str(arguments[0]), *arguments[1:]]!r})\n"


def seen(folder, ranks=1):
    return [torch.load(Path(folder, f"{rank}.pt")) for rank in range(ranks)]
