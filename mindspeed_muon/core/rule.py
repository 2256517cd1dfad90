"""Which member of the Muon family a matrix follows, and the state that it needs."""

import math
from dataclasses import dataclass

from mindspeed_muon.config import MuonConfig
from mindspeed_muon.core.batching import Batcher
from mindspeed_muon.core.coefficients import needs_fp32
from mindspeed_muon.core.records import Record

MOMENTUM, SECOND_MOMENT, NEURON_MOMENT = "momentum_buffer", "second_moment", "neuron_moment"
ADAMW_RMS = 0.2  # of AdamW's update at a learning rate of 1 (Moonlight, arXiv 2502.16982)


def update_scale(mode: str, outputs: int, inputs: int) -> float:
    squares = {
        "spectral": max(outputs, inputs),
        "unit_rms_norm": outputs / inputs,
        "shape_scaling": max(1, outputs / inputs),
    }
    return math.sqrt(squares[mode])


@dataclass(frozen=True)
class Rule:
    batcher: Batcher
    variant: str = "muon"
    nesterov: bool = False
    scale_mode: str = "spectral"
    extra_scale: float = 1.0
    cautious_decay: bool = False
    scaled_decay: bool = False  # the shape's scale belongs to the learning rate, and so applies to the decay too
    allow_tf32: bool = True

    @classmethod
    def configured(cls, config: MuonConfig, device_type: str, tp_size: int = 1) -> "Rule":
        batcher = Batcher.configured(config, device_type, tp_size)
        return cls(
            batcher,
            config.variant,
            config.nesterov,
            config.scale_mode,
            config.extra_scale_factor * (ADAMW_RMS if config.match_adamw_rms else 1),
            config.cautious_wd,
            allow_tf32=config.fp32_matmul_prec != "highest" and not needs_fp32(batcher.iteration.coefficients),
        )

    def scale(self, outputs: int, inputs: int) -> float:
        return self.extra_scale * (1 if self.variant == "adamuon" else update_scale(self.scale_mode, outputs, inputs))

    def update_rms(self, outputs: int, inputs: int) -> float:
        """Of a perfectly orthogonal update at a learning rate of 1."""
        return self.scale(outputs, inputs) / (1 if self.variant == "adamuon" else math.sqrt(max(outputs, inputs)))

    def state_shapes(self, record: Record) -> dict[str, tuple[int, ...]]:
        shapes = {MOMENTUM: record.shape}
        if self.variant == "adamuon":
            shapes[SECOND_MOMENT] = record.shape
        elif self.variant == "normuon":
            shapes[NEURON_MOMENT] = (sum(map(math.prod, self.neuron_shapes(record))),)
        return shapes

    def neuron_shapes(self, record: Record) -> list[tuple[int, int, int]]:
        """NorMuon keeps, for the record's blocks one after another, a value for each row or for each column."""
        shapes = []
        for blocks in record.blocks:
            kind = self.batcher.kind(blocks, record.tp_axis)
            rows, columns = kind.shard_shape
            shapes.append((blocks.count, 1, columns) if kind.neuron_axis else (blocks.count, rows, 1))
        return shapes
