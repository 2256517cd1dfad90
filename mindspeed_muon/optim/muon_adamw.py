"""One optimizer for a whole model: Muon for groups of matrices and AdamW for the rest, as nanochat trains."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_muon.config.settings import ADAMW_RMS, CHOICES
from mindspeed_muon.config.values import FRACTION, NON_NEGATIVE, POSITIVE, STEP_COUNT, Values, integer_from
from mindspeed_muon.core import rules
from mindspeed_muon.core.device import scratch_bytes
from mindspeed_muon.core.orthogonalize.coefficients import NANOCHAT, coefficients, usual_steps
from mindspeed_muon.core.plan.specs import ParamSpec
from mindspeed_muon.optim import hyperball
from mindspeed_muon.optim.distributed import replicas
from mindspeed_muon.optim.grouping import checks
from mindspeed_muon.optim.grouping.checks import Group
from mindspeed_muon.optim.grouping.like_adamw import MATCH_ADAMW, Grouped, groups_of, tell_if_loaded_over
from mindspeed_muon.optim.matrices import batcher, matrix_spec
from mindspeed_muon.optim.qk_clip.clip import QKClip
from mindspeed_muon.optim.saving.state_dict import SavingOptimizer

NS_STEPS = Values("an integer from 1 to 5", lambda steps: integer_from(1).accepts(steps) and steps <= 5, int)
_MUON_EPS = 1e-6  # added to the norm that the momentum is divided by
_NANOCHAT_MARGIN = 1.01  # its table is made for singular values a little below 1
_DEFAULTS: dict[str, Group] = {
    "adamw": {"lr": 3e-4, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.0},
    "muon": {
        "lr": 0.02,
        "momentum": 0.95,
        "ns_steps": 5,
        "beta2": 0.95,
        "weight_decay": 0.0,
        "ns_dtype": None,
        "eps": _MUON_EPS,
    },
}
_COMMON = {**checks.COMMON, "kind": checks.among(*_DEFAULTS)}
_OPTIONS = {
    "adamw": {**_COMMON, "betas": checks.BETAS, "eps": NON_NEGATIVE},
    "muon": {
        **_COMMON,
        **checks.MATRIX_LAYOUT,
        "momentum": FRACTION,
        "beta2": Values(FRACTION.described, lambda beta: FRACTION.accepts(beta or 0), lambda beta: beta),
        "nesterov": checks.FLAG,
        "scale_mode": checks.among(None, *CHOICES["scale_mode"], MATCH_ADAMW),
        "ns_steps": NS_STEPS,
        "ns_dtype": checks.NS_DTYPE,
        "variant": checks.among(None, "muon", "normuon", hyperball.HYPERBALL),
        "coefficients": checks.among(None, *CHOICES["coefficient_type"]),
        "update_rms": Values(POSITIVE.described, lambda rms: rms is None or POSITIVE.accepts(rms), lambda rms: rms),
        "eps": NON_NEGATIVE,
    },
}
# An orthogonal m x n matrix has an RMS of 1 / sqrt(max(m, n)), which this scale makes 1.
_AS_ADAMW = {"scale_mode": "spectral", "cautious_decay": False, "scaled_decay": False}
_AS_NANOCHAT: Group = {"nesterov": True, "scale_mode": "shape_scaling", "cautious_decay": True, "scaled_decay": True}
_SHARED_OUT_FROM = 2**14  # elements; an AdamW parameter this large is split by rows over the ranks


def nanochat_rule(like: Tensor, ns_steps: int, **changes: Any) -> rules.NorMuon:
    iteration = batcher(like, NANOCHAT[:ns_steps], None, norm_margin=(_NANOCHAT_MARGIN, _MUON_EPS))
    return rules.NorMuon(iteration, **_AS_NANOCHAT | changes)


class MuonAdamW(SavingOptimizer):
    """Nesterov momentum, Polar Express and NorMuon for hidden matrices, and AdamW for the rest.

    Given a model, it takes the place of `torch.optim.AdamW` with the same settings: a matrix's update has an RMS of
    about 0.2 x lr, and its decay is AdamW's. Given groups, it follows their options, whose defaults are nanochat's.

    Args:
        param_groups: A model, its `parameters()`, or a list of pipeline stages. Or groups such as `parameter_groups`
            makes: each has a `kind`, "muon" or "adamw", and may set the options that docs/optimizers.md lists.
        recipe: The name of a set of settings, as for `--muon-recipe`. All from here to `split_glu` need a model.
        lr: The learning rate of all parameters (default: 1e-3).
        weight_decay: Decoupled (default: 0.01). Vectors, biases and norms get none.
        betas: Of the parameters that take AdamW (default: 0.9 and 0.999).
        eps: Of the parameters that take AdamW (default: 1e-8).
        momentum: Of the matrices (default: 0.95).
        qk_clip: Whether to add a `QKClip`, which is then the attribute `clip` (default: as the recipe has it).
        exclude, split_qkv, split_per_head, split_glu: As for `parameter_groups`.
        state_dtype, master_remainders, check_interval: As for `Muon`.
    """

    clip: QKClip | None = None
    _from_model: Mapping[str, Group] = MappingProxyType({})
    _frozen: Mapping[Tensor, str] = MappingProxyType({})

    def __init__(
        self,
        param_groups: Any,
        *,
        recipe: str | None = None,
        lr: float | Tensor | None = None,
        weight_decay: float | None = None,
        betas: Sequence[float] | None = None,
        eps: float | None = None,
        momentum: float | None = None,
        qk_clip: bool | None = None,
        exclude: Sequence[str] | None = None,
        split_qkv: bool | None = None,
        split_per_head: bool | None = None,
        split_glu: bool | None = None,
        state_dtype: torch.dtype | None = None,
        master_remainders: bool | None = None,
        check_interval: int | None = None,
    ) -> None:
        grouped = groups_of(
            param_groups,
            recipe=recipe,
            lr=lr,
            weight_decay=weight_decay,
            betas=betas,
            eps=eps,
            momentum=momentum,
            qk_clip=qk_clip,
            exclude=exclude,
            split_qkv=split_qkv,
            split_per_head=split_per_head,
            split_glu=split_glu,
        )
        super().__init__(grouped.groups, {}, None, state_dtype, master_remainders, check_interval)
        self._follow_model(grouped)

    def _follow_model(self, grouped: Grouped) -> None:
        self._from_model, self._frozen = dict(grouped.defaults), dict(grouped.frozen)
        try:
            self.clip = None if grouped.to_clip is None else QKClip(grouped.to_clip, self)
        except ValueError as error:
            raise ValueError(f"{error}. qk_clip=False leaves it out") from None

    def _step(self) -> None:
        for parameter, name in self._frozen.items():
            if parameter.grad is not None:
                raise ValueError(
                    f"{name} was frozen when this optimizer was made, and now has a gradient; give it to "
                    'add_param_group with a "kind" of "muon" or "adamw", or freeze it after making the optimizer'
                )
        super()._step()

    def add_param_group(self, param_group: Group) -> None:
        """Each kind has its own defaults, so `defaults` is only for schedulers, which look there for a base rate."""
        # Hyperball's rate and decay are not AdamW's.
        usual = {} if hyperball.is_chosen(param_group) else self._from_model.get(param_group.get("kind", ""), {})
        for name, value in usual.items():
            param_group.setdefault(name, value)
        shown, self.defaults = self.defaults, {}
        try:
            super().add_param_group(param_group)
        finally:
            self.defaults = shown
        if self._frozen:
            added = set(self.param_groups[-1]["params"])
            self._frozen = {parameter: name for parameter, name in self._frozen.items() if parameter not in added}
        base = next((group for group in self.param_groups if group["kind"] == "adamw"), self.param_groups[0])
        self.defaults = {"lr": float(base.get("initial_lr", base["lr"])), "momentum": _DEFAULTS["muon"]["momentum"]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        tell_if_loaded_over(self._from_model.get("muon", {}), self.param_groups)

    def _options(self, group: Group) -> Mapping[str, Values]:
        options = _OPTIONS[checks.check("kind", group.get("kind"), _COMMON["kind"])]
        if group["kind"] == "muon" and group.get("coefficients"):
            options = {**options, "ns_steps": STEP_COUNT}
        return {**options, "momentum": FRACTION} if _is_cycled(group) else options

    def _implied(self, group: Group) -> Group:
        is_muon = group["kind"] == "muon"
        is_cautious = is_muon and group.get("scale_mode") != MATCH_ADAMW and not hyperball.is_chosen(group)
        return {"use_muon": is_muon, "cautious": is_cautious, "cautious_wd": is_cautious}

    def _takes_only_matrices(self, group: Group) -> bool:
        return bool(group["kind"] == "muon")

    def _check(self, group: Group) -> None:
        self._options(group)
        if group["kind"] == "muon" and group.get("coefficients") in CHOICES["coefficient_type"]:
            group.setdefault("ns_steps", usual_steps(group["coefficients"]))
        if group.get("update_rms") is not None and group.get("scale_mode") != MATCH_ADAMW:
            raise ValueError(f'update_rms has no effect without scale_mode="{MATCH_ADAMW}"; add that, or remove it')
        if group.get("variant") == "muon" and group.get("beta2") not in (None, _DEFAULTS["muon"]["beta2"]):
            raise ValueError('beta2 has no effect with variant="muon", which has no second moment; remove it')
        group.update({**_DEFAULTS[group["kind"]], **group})
        super()._check(group)

    def _spec(self, parameter: Tensor, group: Group) -> ParamSpec:
        if group["kind"] == "muon":
            return matrix_spec(parameter, group)
        return ParamSpec("", tuple(parameter.shape), embedding=parameter.numel() >= _SHARED_OUT_FROM)

    def _rule(self, group: Group, like: Tensor, is_matrix: bool) -> rules.Rule:
        if group["kind"] == "adamw":
            return rules.AdamW(scratch_bytes(like.device.type) // 16)
        options = _AS_NANOCHAT | {n: group[n] for n in ("nesterov", "scale_mode") if group.get(n) is not None}
        if options["scale_mode"] == MATCH_ADAMW:
            options |= {**_AS_ADAMW, "extra_scale": group.get("update_rms") or ADAMW_RMS}
        name = group.get("coefficients")
        steps = checks.check("ns_steps", group["ns_steps"], STEP_COUNT if name else NS_STEPS)
        table, margin = (coefficients(name, steps), 1) if name else (NANOCHAT[:steps], _NANOCHAT_MARGIN)
        iteration = batcher(like, table, group["ns_dtype"], norm_margin=(margin, float(group["eps"])))
        if hyperball.is_chosen(group):
            return rules.Hyperball(iteration, options["nesterov"])
        return (rules.Muon if group.get("variant") == "muon" else rules.NorMuon)(iteration, **options)

    def _rates(self, group: Group) -> rules.Rates:
        rest = (*group["betas"], group["eps"]) if group["kind"] == "adamw" else (group["momentum"], group["beta2"] or 0)
        if _is_cycled(group):
            rest = group["momentum"], *rest[1:]
        return rules.Rates(checks.learning_rate(group), *map(float, (group["weight_decay"], *rest)))


def _is_cycled(group: Group) -> bool:
    """OneCycleLR and CyclicLR set one key in all groups. In AdamW's, it stands for the first beta."""
    return "max_momentum" in group and "momentum" in group


class DistMuonAdamW(MuonAdamW):
    """MuonAdamW in place of DDP: it averages the gradients itself, and each rank keeps the state of its share only.

    Args:
        param_groups: A model or groups, as for `MuonAdamW`, with the same weights on every rank.
        process_group: The ranks that train together (default: all).
        state_dtype, master_remainders, check_interval: As for `Muon`.
        settings: With a model, those that `MuonAdamW` takes with one, such as `lr` and `weight_decay`.
    """

    _averages_gradients = _shards_state = True
    _why_no_dtensors = "DistMuonAdamW takes the place of DDP and FSDP; use MuonAdamW"
    # A GradScaler then always calls `step`, and leaves the skipping to us: an overflow on one rank must stop all.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        param_groups: Any,
        *,
        process_group: dist.ProcessGroup | None = None,
        state_dtype: torch.dtype | None = None,
        master_remainders: bool | None = None,
        check_interval: int | None = None,
        **settings: Any,
    ) -> None:
        ranks = replicas.default_group(process_group)
        if ranks is None:
            raise ValueError("DistMuonAdamW needs torch.distributed; call init_process_group first, or use MuonAdamW")
        grouped = groups_of(param_groups, **settings)
        SavingOptimizer.__init__(self, grouped.groups, {}, ranks, state_dtype, master_remainders, check_interval)
        self._follow_model(grouped)

    def _step(self) -> None:
        if (found_inf := getattr(self, "found_inf", None)) is not None:
            parameters = [parameter for group in self.param_groups for parameter in group["params"]]
            overflows = [bool(found_inf)]
            if self._replicas:
                overflows = replicas.on_any_rank(overflows, parameters[0].device, self._replicas)
            if any(overflows):
                return
            if (scale := getattr(self, "grad_scale", None)) is not None:  # each rank's scaler has a scale of its own
                for gradient in (parameter.grad for parameter in parameters if parameter.grad is not None):
                    gradient.div_(scale.to(gradient.device))
        super()._step()
