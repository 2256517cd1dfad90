"""The groups that Megatron's scheduler sets a learning rate and a weight decay for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from megatron.core import parallel_state
from torch import nn

from mindspeed_muon.config import MuonConfig
from mindspeed_muon.mcore.routing import Routed

Condition = Callable[[str, nn.Parameter], bool]


class GroupKey(NamedTuple):
    is_matrix: bool
    is_expert_parallel: bool
    is_decoupled_lr: bool
    wd_mult: float
    lr_mult: float


@dataclass(frozen=True)
class Grouping:
    host_config: Any
    muon: MuonConfig
    no_weight_decay_cond: Condition | None
    scale_lr_cond: Condition | None
    lr_mult: float

    def key(self, routed: Routed) -> GroupKey:
        name, parameter = routed.host_name, routed.parameter
        if self.muon.apply_wd_to_qk_layernorm and ("q_layernorm." in name or "k_layernorm." in name):
            decays = True
        elif self.no_weight_decay_cond is not None:
            decays = not self.no_weight_decay_cond(name, parameter)
        else:
            decays = parameter.ndim != 1 and not name.endswith(".bias")
        # The embedding's copy on an MTP stage is untagged, and would drift away at another learning rate.
        tagged = any(getattr(parameter, tag, False) for tag in ("is_embedding_or_output_parameter", "shared_embedding"))
        return GroupKey(
            is_matrix=bool(routed.record.blocks),
            is_expert_parallel=routed.record.expert,
            is_decoupled_lr=tagged and self.host_config.decoupled_lr is not None,
            wd_mult=float(decays),
            lr_mult=self.lr_mult if self.scale_lr_cond is not None and self.scale_lr_cond(name, parameter) else 1.0,
        )

    def logged_keys(self) -> list[GroupKey]:
        """Groups that must exist, and come last, even if empty: Megatron logs the learning rates that they hold."""
        keys = [GroupKey(False, False, False, 1.0, 1.0)]
        first = parallel_state.is_pipeline_first_stage(ignore_virtual=True)
        last = parallel_state.is_pipeline_last_stage(ignore_virtual=True)
        if self.host_config.decoupled_lr is not None and (first or last):
            keys.append(GroupKey(False, False, True, 1.0, 1.0))
        return keys

    def settings(self, key: GroupKey) -> dict[str, Any]:
        """Ordinary groups name no `max_lr`, so they follow the scheduler when it takes a checkpoint's values."""
        config = self.host_config
        settings = {**key._asdict(), "weight_decay": config.weight_decay * key.wd_mult}
        if key.is_decoupled_lr:
            least = config.min_lr if config.decoupled_min_lr is None else config.decoupled_min_lr
            settings.update(max_lr=config.decoupled_lr, min_lr=least or 0.0)
        elif key.is_matrix and self.muon.lr is not None:
            settings.update(
                max_lr=self.muon.lr, min_lr=config.min_lr * self.muon.lr / config.lr if config.min_lr else 0.0
            )
        return {**settings, "lr": (settings.get("max_lr", config.lr) or 0.0) * key.lr_mult}
