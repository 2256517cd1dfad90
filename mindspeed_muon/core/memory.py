"""From the settings that save memory to the way in which each shard's state is kept, and to its size."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

import torch

from mindspeed_muon.config import MuonConfig
from mindspeed_muon.config.resolving import adjusted
from mindspeed_muon.core.offload import Offload
from mindspeed_muon.core.plan.specs import ParamSpec
from mindspeed_muon.core.rules import Rule
from mindspeed_muon.core.rules.adamuon import SECOND_MOMENT
from mindspeed_muon.core.rules.adamw import EXP_AVG, EXP_AVG_SQ
from mindspeed_muon.core.rules.muon import MOMENTUM
from mindspeed_muon.core.state import MASTER, StateFormat

_FIRST, _SECOND = frozenset({MOMENTUM, EXP_AVG}), frozenset({SECOND_MOMENT, EXP_AVG_SQ})
IN_BF16 = {"fp32": frozenset[str](), "bf16": _FIRST | _SECOND, "bf16-first": _FIRST, "bf16-second": _SECOND}


class Held(NamedTuple):
    """What a rank has of one parameter."""

    rule: Rule
    spec: ParamSpec
    elements: int
    has_master: bool

    def state_bytes(self, format: StateFormat, on_cpu: bool) -> int:
        shapes = {MASTER: (self.elements * self.has_master,), **self.rule.moment_shapes(self.spec, [self.elements])}
        chosen = (name for name in shapes if (name in format.on_cpu) == on_cpu)
        return sum(prod(shapes[name]) * format.dtype(name, torch.float32).itemsize for name in chosen)


def plan_formats(config: MuonConfig, shards: Sequence[Held]) -> list[StateFormat]:
    """NorMuon's values for each neuron are few, so they stay on the device in fp32."""
    formats = [
        StateFormat(
            config.master_remainders and held.has_master and not held.spec.quantized,
            IN_BF16[config.state_dtype],
            frozenset([*held.rule.moments, *[MASTER] * held.has_master]),
            has_weight=not held.spec.quantized,
        )
        for held in shards
    ]
    if not config.offload:
        return [replace(each, on_cpu=frozenset()) for each in formats]
    sizes = [held.state_bytes(format, on_cpu=True) for held, format in zip(shards, formats, strict=True)]
    moved = _at_least(sizes, config.offload_fraction * sum(sizes))
    return [each if index in moved else replace(each, on_cpu=frozenset()) for index, each in enumerate(formats)]


def planned_bytes(config: MuonConfig, shards: Sequence[Held]) -> tuple[int, int]:
    """On the device, and in CPU memory."""
    formats = plan_formats(config, shards)
    return _total_bytes(shards, formats, on_cpu=False), _total_bytes(shards, formats, on_cpu=True)


def _total_bytes(shards: Sequence[Held], formats: Sequence[StateFormat], on_cpu: bool) -> int:
    return sum(held.state_bytes(format, on_cpu) for held, format in zip(shards, formats, strict=True))


def choices(config: MuonConfig, is_bf16: bool) -> dict[str, MuonConfig]:
    """The usual ways to keep the state, by their flags."""
    plain = adjusted(config, master_remainders=False, state_dtype="fp32", offload=False, offload_fraction=1)
    remainders, moments, offload = "--muon-master-remainders", "--muon-state-dtype bf16", "--muon-offload"
    ways = {
        "none": plain,
        remainders: adjusted(plain, master_remainders=True),
        moments: adjusted(plain, state_dtype="bf16"),
        f"{remainders} {moments}": adjusted(plain, master_remainders=True, state_dtype="bf16"),
        offload: adjusted(plain, offload=True),
        "all three": adjusted(plain, master_remainders=True, state_dtype="bf16", offload=True),
    }
    return {flags: way for flags, way in ways.items() if is_bf16 or not way.master_remainders}


def allocate_formats(
    config: MuonConfig, shards: Sequence[Held], device: torch.device
) -> tuple[list[StateFormat], Offload | None]:
    """The planned formats, with the CPU memory that they need."""
    formats = plan_formats(config, shards)
    if not (config.offload and (size := _total_bytes(shards, formats, on_cpu=True))):
        return formats, None
    offload = Offload(device, size)
    return [replace(format, offload=offload) for format in formats], offload


def _at_least(sizes: Sequence[int], wanted: float) -> set[int]:
    """All but those that can be spared, of which the largest go first."""
    chosen, surplus = set(), sum(sizes) - wanted
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        if sizes[index] <= surplus:
            surplus -= sizes[index]
        else:
            chosen.add(index)
    return chosen
