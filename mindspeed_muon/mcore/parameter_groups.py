"""The groups that Megatron's scheduler sets a learning rate and a weight decay for."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch.distributed as dist

from mindspeed_muon.config import MuonConfig
from mindspeed_muon.mcore.routing.placed import PlacedParameter
from mindspeed_muon.mcore.routing.router import ModelParameter

Overrides = Callable[[PlacedParameter], dict[str, Any]]  # what the factory's caller asks for one parameter
_GROUP_OPTIONS = ("max_lr", "min_lr", "start_wd", "end_wd", "eps")
_BEFORE_DECISION = "muon_declared_and_decided"


class GroupKey(NamedTuple):
    is_matrix: bool = False
    is_expert_parallel: bool = False
    is_decoupled_lr: bool = False
    wd_mult: float = 1.0
    lr_mult: float = 1.0
    options: tuple[tuple[str, Any], ...] = ()


class ScaledGroup(dict[str, Any]):
    """A group whose schedule is the scheduler's own, scaled so that it peaks at `peak_lr` or by `lr_factor`.

    The scheduler asks for `group.get("max_lr", its own)`, and then for "min_lr". Answering from those defaults
    keeps the group on the schedule that is in force, which may come from a checkpoint and not from the flags.
    """

    _factor = 1.0

    def get(self, key: str, default: Any = None) -> Any:
        if key not in ("max_lr", "min_lr") or default is None:
            return super().get(key, default)
        if "peak_lr" not in self:
            return super().get(key, default) * self["lr_factor"]
        if key == "max_lr":
            self._factor = 1 / default if default else 0.0
            return self["peak_lr"]
        return default * self["peak_lr"] * self._factor


@dataclass(frozen=True)
class Grouping:
    host_config: Any
    muon: MuonConfig
    overrides: Overrides
    scheduler_applies_lr_mult: bool
    kept_rules: dict[str, bool]  # from a checkpoint
    mup_width: float | None  # what muP divides the rate of Adam's hidden weights by; None without muP

    def declared_muon(self, placed: PlacedParameter) -> bool | None:
        rule = self.overrides(placed).get("optimizer")
        if rule not in (None, "muon", "dist_muon", self.muon.scalar_optimizer):
            raise ValueError(
                f"{placed.name} is given to {rule!r}, but the rules are muon and {self.muon.scalar_optimizer}"
            )
        by_default = True if placed.has("muon_blocks") else self.kept_rules.get(placed.global_name)
        return getattr(placed.tensor, "use_muon", by_default) if rule is None else "muon" in rule

    def key(self, parameter: ModelParameter) -> GroupKey:
        placed, asked = parameter.placed, self.overrides(parameter.placed)
        if unknown := asked.keys() - {"optimizer", "wd_mult", "lr_mult", *_GROUP_OPTIONS}:
            raise ValueError(f"config_overrides sets {min(unknown)} for {placed.name}, which Muon would not read")
        norms_decay = getattr(self.host_config, "rmsnorm_weight_decay_mult", None)
        is_settled = norms_decay is not None and placed.has("is_rmsnorm_weight")
        if self.muon.apply_wd_to_qk_layernorm and is_qk_norm(placed) and not is_settled:
            asked["wd_mult"] = asked.get("wd_mult") or 1.0
        # The embedding's copy on an MTP stage is untagged, and would drift away at another learning rate.
        tagged = placed.has("is_embedding_or_output_parameter") or placed.has("shared_embedding")
        return GroupKey(
            is_matrix=bool(parameter.spec.blocks),
            is_expert_parallel=parameter.spec.expert,
            is_decoupled_lr=tagged and self.host_config.decoupled_lr is not None,
            wd_mult=float(asked.get("wd_mult", 1.0)),
            lr_mult=asked.get("lr_mult", 1.0),
            options=tuple((name, asked[name]) for name in _GROUP_OPTIONS if name in asked),
        )

    def logged_keys(self, pp: dist.ProcessGroup) -> list[GroupKey]:
        """Groups that must exist, and come last, even if empty: Megatron logs the learning rates that they hold."""
        has_decoupled = self.host_config.decoupled_lr is not None and pp.rank() in (0, pp.size() - 1)
        return [GroupKey(), GroupKey(is_decoupled_lr=True)] if has_decoupled else [GroupKey()]

    def group(self, key: GroupKey) -> dict[str, Any]:
        """Ordinary groups name no `max_lr`, so they follow the scheduler when it takes a checkpoint's values."""
        config, group = self.host_config, key._asdict()
        if key.is_decoupled_lr:
            group["max_lr"] = config.decoupled_lr
            if config.decoupled_min_lr is not None:
                group["min_lr"] = config.decoupled_min_lr
        betas = (self.muon.lion_beta1, self.muon.lion_beta2) if self.muon.scalar_optimizer == "lion" else None
        # Frameworks expect Adam's options in every group.
        group.update(betas=betas or (config.adam_beta1, config.adam_beta2), eps=config.adam_eps)
        group.update(group.pop("options"), weight_decay=config.weight_decay * key.wd_mult)
        if key.is_matrix and self.muon.weight_decay is not None:  # the scheduler overwrites the usual key
            group["muon_weight_decay"] = self.muon.weight_decay * key.wd_mult
        factor = 1.0 if self.scheduler_applies_lr_mult else key.lr_mult
        peak = group.get("max_lr", config.lr)
        has_matrix_rate = key.is_matrix and "max_lr" not in group
        if has_matrix_rate and self.muon.lr is not None:
            group, peak = ScaledGroup(group, peak_lr=self.muon.lr * factor), self.muon.lr
        elif has_matrix_rate and self.takes_mups_rate and self.mup_width and self.mup_width != 1:
            group, peak = ScaledGroup(group, lr_factor=factor / self.mup_width), (peak or 0.0) / self.mup_width
        elif factor != 1:
            group = ScaledGroup(group, lr_factor=factor)
        group["default_config"] = key.lr_mult == 1 and not group.keys() & {"max_lr", "min_lr", "peak_lr", "lr_factor"}
        group["lr"] = (peak or 0.0) * key.lr_mult
        return group

    @property
    def takes_mups_rate(self) -> bool:
        """Steps of Adam's size must shrink with the width. The other scale modes do that themselves."""
        has_adams_rate = self.muon.lr is None and self.muon.scale_mode == "spectral"
        return self.muon.mup_rate and has_adams_rate and self.mup_width is not None


def show_decisions(parameters: Iterable[ModelParameter]) -> None:
    """Set each parameter's `use_muon`, which predicates of the host and of `config_overrides` read."""
    for parameter in parameters:
        attributes, takes_muon = vars(parameter.tensor), bool(parameter.spec.blocks)
        if attributes.get("use_muon") != takes_muon:
            attributes[_BEFORE_DECISION] = attributes.get("use_muon"), takes_muon
            attributes["use_muon"] = takes_muon


def hide_decisions(chunks: Iterable[Any]) -> None:
    """Undo `show_decisions` before routing again. Otherwise our decisions would look like the model's own."""
    for attributes in (vars(tensor) for chunk in chunks for tensor in chunk.parameters()):
        declared, decided = attributes.pop(_BEFORE_DECISION, (None, None))
        if decided is not None and attributes.get("use_muon") == decided:
            del attributes["use_muon"]
            if declared is not None:
                attributes["use_muon"] = declared


def is_qk_norm(placed: PlacedParameter) -> bool:
    return "q_layernorm." in placed.name or "k_layernorm." in placed.name
