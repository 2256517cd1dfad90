"""Timing the choices that depend on the cluster. A run never times them itself, so that it stays reproducible."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.distributed as dist

from mindspeed_muon.cli.bench.timing import interleaved
from mindspeed_muon.cli.check.training import OVERLAP, make_trainer
from mindspeed_muon.config.settings import CHOICES, MuonConfig
from mindspeed_muon.config.spelling import flag
from mindspeed_muon.core.agreement import gather
from mindspeed_muon.core.device import traits
from mindspeed_muon.core.engine import Engine
from mindspeed_muon.core.rules import Rates, matrix_rule

_ADAM = "beside Megatron's Adam"
_DEFAULTS = "defaults"
_CLEAR_GAIN = 1.05  # less than this is noise, and the default stays


def recommendation(hidden_size: int, device_type: str, with_kernels: bool) -> list[str]:
    model = (
        f"--bf16 --swiglu --hidden-size {hidden_size} --num-layers 2 {OVERLAP} --ddp-bucket-size {8 * hidden_size**2}"
    )
    trainers = {mode: make_trainer(f"{model} --muon-grad-sync {mode}") for mode in CHOICES["grad_sync"]}
    trainers[_ADAM] = make_trainer(f"{model} --optimizer adam")
    steps: dict[str, Callable[[], object]] = {name: trainer.step for name, trainer in trainers.items()}

    specs = [parameter.spec for parameter in trainers["reduce"].optimizer.owned.trainable if parameter.spec.blocks]
    weights, gradients = ([torch.randn(spec.shape, device=device_type) for spec in specs] for _ in range(2))
    states, configs = (
        Engine(matrix_rule(MuonConfig(), device_type), specs).new_states(weights),
        _tunings(device_type, with_kernels),
    )

    def update(config: MuonConfig) -> Callable[[], object]:
        return partial(Engine(matrix_rule(config, device_type), specs).step, states, gradients, Rates(lr=0.0))

    mode, mode_times = _fastest(flag("grad_sync"), steps, CHOICES["grad_sync"], device_type)
    tuning, tuning_times = _fastest(
        "the update", {name: update(c) for name, c in configs.items()}, list(configs), device_type
    )
    chosen = f"--muon-grad-sync {mode} {tuning.replace(_DEFAULTS, '')}".strip()
    return [mode_times, tuning_times, f"Flags for this cluster: --optimizer muon --use-distributed-optimizer {chosen}"]


def _tunings(device_type: str, with_kernels: bool) -> dict[str, MuonConfig]:
    """Ways to the same update, by their flags."""
    rows = traits(device_type).panel_rows
    configs = {_DEFAULTS: MuonConfig()}
    configs |= {f"--muon-ns-algorithm {form}": MuonConfig(ns_algorithm=form) for form in ("standard", "gram")}
    configs |= {f"--muon-panel-rows {n}": MuonConfig(panel_rows=n) for n in (rows // 4, rows // 2, 2 * rows, 64 * rows)}
    if with_kernels:
        configs["--muon-use-syrk"] = MuonConfig(use_syrk=True)
        configs["--muon-fused-kernels"] = MuonConfig(fused_kernels=True)
        configs["--muon-fused-kernels --muon-use-syrk"] = MuonConfig(fused_kernels=True, use_syrk=True)
    return configs


def _fastest(
    title: str, actions: dict[str, Callable[[], object]], choices: Sequence[str], device_type: str
) -> tuple[str, str]:
    """The choice, and a line with the times. The first of the choices is the default."""
    own = interleaved(actions, 5, device_type, before=dist.barrier)
    everyone = gather({name: statistics.median(times) for name, times in own.items()})
    seconds = {name: max(medians[name] for medians in everyone) for name in actions}
    line = f"time  {title}: " + ", ".join(f"{name} {1000 * time:.1f} ms" for name, time in seconds.items())
    best = min(choices, key=seconds.__getitem__)
    return best if seconds[choices[0]] > _CLEAR_GAIN * seconds[best] else choices[0], line
