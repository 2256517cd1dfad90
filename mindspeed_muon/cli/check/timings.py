"""Timing the choices that depend on the cluster. A run never times them itself, so that it stays reproducible."""

import statistics
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

from mindspeed_muon.cli.bench.timing import interleaved
from mindspeed_muon.cli.check.training import OVERLAP, make_trainer
from mindspeed_muon.cli.ranks import say
from mindspeed_muon.config import CHOICES, MuonConfig, flag
from mindspeed_muon.core.agreement import gather
from mindspeed_muon.core.engine import Engine
from mindspeed_muon.core.rules import Rates, matrix_rule

_ADAM = "beside Megatron's Adam"
_CLEAR_GAIN = 1.05  # less than this is noise, and the default stays


def recommend(hidden_size: int, device_type: str) -> None:
    model = (
        f"--bf16 --swiglu --hidden-size {hidden_size} --num-layers 2 {OVERLAP} --ddp-bucket-size {8 * hidden_size**2}"
    )
    trainers = {mode: make_trainer(f"{model} --muon-grad-sync {mode}") for mode in CHOICES["grad_sync"]}
    trainers[_ADAM] = make_trainer(f"{model} --optimizer adam")
    steps: dict[str, Callable[[], object]] = {name: trainer.step for name, trainer in trainers.items()}

    records = [
        parameter.record for parameter in trainers["reduce"].optimizer.owned.trainable if parameter.record.blocks
    ]
    weights, gradients = ([torch.randn(record.shape, device=device_type) for record in records] for _ in range(2))
    updates: dict[str, Callable[[], object]] = {}
    for algorithm in CHOICES["ns_algorithm"]:
        engine = Engine(matrix_rule(MuonConfig(ns_algorithm=algorithm), device_type), records)
        updates[algorithm] = partial(engine.step, engine.new_states(weights), gradients, Rates(lr=0.0))
    chosen = [_fastest("grad_sync", steps, device_type), _fastest("ns_algorithm", updates, device_type)]
    say(f"Flags for this cluster: --optimizer muon --use-distributed-optimizer {' '.join(chosen)}")


def _fastest(field: str, actions: dict[str, Callable[[], object]], device_type: str) -> str:
    own = interleaved(actions, 5, device_type, before=dist.barrier)
    everyone = gather({name: statistics.median(times) for name, times in own.items()})
    seconds = {name: max(medians[name] for medians in everyone) for name in actions}
    say(f"time  {flag(field)}: " + ", ".join(f"{name} {1000 * time:.1f} ms" for name, time in seconds.items()))
    best, default = min(CHOICES[field], key=seconds.__getitem__), getattr(MuonConfig, field)
    return f"{flag(field)} {best if seconds[default] > _CLEAR_GAIN * seconds[best] else default}"
