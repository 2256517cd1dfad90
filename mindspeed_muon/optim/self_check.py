"""The self-check's end of a stand-alone optimizer's step."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor

from mindspeed_muon.core.device import scratch_bytes, traits
from mindspeed_muon.core.self_check import Schedule, StepCheck, weights
from mindspeed_muon.optim import dtensors, replicas


def conclude(
    check: StepCheck,
    schedule: Schedule,
    step: int,
    named: Mapping[str, Tensor],
    shared: Mapping[str, Tensor],
    ranks: dist.ProcessGroup | None,
) -> None:
    """On all ranks that have stepped together: those of the parameters' meshes, and for the `shared` ones `ranks`."""
    by_mesh: dict[Any, dict[str, Any]] = defaultdict(dict)
    for name, parameter in named.items():
        if dtensors.is_dtensor(parameter) and parameter.grad is not None:
            by_mesh[parameter.device_mesh][name] = parameter  # type: ignore[attr-defined]
    together = []
    for mesh in sorted(by_mesh, key=lambda mesh: mesh.size()):  # so that a larger mesh hears of a fault in its parts
        for axis in range(mesh.ndim) if traits(mesh.device_type).is_deterministic else ():
            copies = {n: dtensors.local(p) for n, p in by_mesh[mesh].items() if p.placements[axis].is_replicate()}
            weights.compare_replicas(copies, mesh.get_group(axis), scratch_bytes(mesh.device_type), check.findings)
        together.append((dtensors.local(next(iter(by_mesh[mesh].values()))).device, dtensors.process_group(mesh)))
    if shared and ranks:
        device = next(iter(shared.values())).device
        alike = {name: parameter for name, parameter in shared.items() if parameter.device == device}
        weights.compare_replicas(alike, ranks, scratch_bytes(device.type), check.findings)
        together.append((device, ranks))
    known = {dist.get_rank() if dist.is_available() and dist.is_initialized() else 0: check.findings}
    for device, group in together:
        known = {rank: findings for each in replicas.gather(known, device, group) for rank, findings in each.items()}
    schedule.conclude(step, sorted(known.items(), key=lambda item: item[0]), "check_interval=0")
