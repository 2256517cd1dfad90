"""The update rules, one object each. `reference` has Muon once more, written to be read."""

from dataclasses import replace

from mindspeed_muon.config.settings import ADAMW_RMS, MuonConfig
from mindspeed_muon.core.device import scratch_bytes
from mindspeed_muon.core.orthogonalize.coefficients import ADAMUON, coefficients
from mindspeed_muon.core.orthogonalize.newton_schulz import NewtonSchulz
from mindspeed_muon.core.plan.batching import Batcher
from mindspeed_muon.core.rules.adamuon import AdaMuon, AdaMuonForVectors
from mindspeed_muon.core.rules.adamw import AdamW
from mindspeed_muon.core.rules.base import ElementwiseRule, Rates, Rule
from mindspeed_muon.core.rules.hyperball import Hyperball
from mindspeed_muon.core.rules.lion import Lion
from mindspeed_muon.core.rules.muon import Muon
from mindspeed_muon.core.rules.normuon import NorMuon

__all__ = [
    "AdaMuon",
    "AdaMuonForVectors",
    "AdamW",
    "ElementwiseRule",
    "Hyperball",
    "Lion",
    "Muon",
    "NorMuon",
    "Rates",
    "Rule",
]

_ADAMUON_CUTOFF = 1e-2  # of the norm of M / sqrt(V), in which one element with a live gradient has about 0.2
_VARIANTS: dict[str, type[Muon]] = {"muon": Muon, "normuon": NorMuon, "adamuon": AdaMuon, "hyperball": Hyperball}


def matrix_rule(config: MuonConfig, device_type: str, tp_size: int = 1) -> Muon:
    variant = _VARIANTS[config.variant]
    table = ADAMUON if variant is AdaMuon else coefficients(config.coefficient_type, config.num_ns_steps)
    iteration = NewtonSchulz.for_device(device_type, table, config.ns_algorithm, config.fp32_matmul_prec)
    panels = iteration.panels._replace(rows=config.panel_rows or iteration.panels.rows)
    iteration = replace(iteration, panels=panels, use_syrk=config.use_syrk, fused=config.fused_kernels)
    if variant is AdaMuon:
        iteration = replace(iteration, cutoff=_ADAMUON_CUTOFF)
    scratch = scratch_bytes(device_type, config.scratch_mb)
    return variant(
        Batcher(iteration, scratch, config.tp_mode, tp_size),
        config.nesterov,
        config.scale_mode,
        config.extra_scale_factor * (ADAMW_RMS if config.match_adamw_rms else 1),
        config.cautious_wd,
    )


def scalar_rule(config: MuonConfig, device_type: str, adam: ElementwiseRule | None = None) -> ElementwiseRule:
    """`adam` stands in for our own AdamW, as a host's fused one does."""
    elements = max(1, scratch_bytes(device_type, config.scratch_mb) // 4)
    if config.saves_memory:  # the master and two moments, double-buffered. Cuts at multiples of 64 round alike
        elements = max(1, elements // 8 // 64) * 64
        if adam:
            adam.portion_elements = elements
    return Lion(elements) if config.scalar_optimizer == "lion" else adam or AdamW(max(1, elements // 4))
