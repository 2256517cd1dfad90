"""Putting `MuonAdamW` in the place of the Muon that an FSDP2 back end of MindSpeed-LLM or MindSpeed-MM has built."""

from collections import defaultdict
from typing import Any

from torch import nn

from mindspeed_muon.config.settings import ADAMW_RMS
from mindspeed_muon.notices import notify
from mindspeed_muon.optim import MuonAdamW, parameter_groups
from mindspeed_muon.optim.grouping.checks import Group
from mindspeed_muon.optim.grouping.like_adamw import MATCH_ADAMW
from mindspeed_muon.plugin import environment


def refuse_flag_file() -> None:
    if environment.is_set():
        raise ValueError(
            f"{environment.VARIABLE} has Megatron's flags, which an FSDP2 back end cannot take; unset it, and choose "
            "`optimizer: muon` under `training` in the config"
        )


def replace(built: Any, model: nn.Module, host: str) -> Any:
    """`built` is the host's Muon or, under expert parallelism, a container with one for each device mesh."""
    ours = parameter_groups(model)
    matrices = sum(len(group["params"]) for group in ours if group["kind"] == "muon")
    notify(f"MuonAdamW takes the place of {host}'s built-in Muon, with {matrices} weights under Muon")
    if not hasattr(built, "optimizers_dict"):
        return _like(built, ours)
    built.optimizers_dict.update({name: _like(each, ours) for name, each in built.optimizers_dict.items()})
    return built


def _like(theirs: Any, ours: list[Group]) -> MuonAdamW:
    """We say which weights are matrices, and how they lie. The host's groups give every rate and setting."""
    host_group_of = {p: index for index, group in enumerate(theirs.param_groups) for p in group["params"]}
    groups = []
    for group in sorted(ours, key=lambda group: group["kind"]):  # AdamW's first: hosts log the first group's rate
        members = defaultdict(list)
        for name, parameter in zip(group["param_names"], group["params"], strict=True):
            if parameter in host_group_of:
                members[host_group_of[parameter]].append((name, parameter))
        options = {key: value for key, value in group.items() if key not in ("param_names", "names")}
        for index, named in members.items():
            groups.append(options | _settings(theirs.param_groups[index], group["kind"]) | {"params": named})
    return MuonAdamW(groups)


def _settings(theirs: Group, kind: str) -> Group:
    lr, decay = theirs["lr"], theirs["wd" if "wd" in theirs else "weight_decay"]
    if kind == "adamw":
        return {"lr": lr, "weight_decay": decay, "betas": tuple(theirs["adamw_betas"]), "eps": theirs["adamw_eps"]}
    # A larger rate gives the larger step. The decay is a product with that rate, and must not grow with it.
    factor = theirs.get("matched_adamw_rms", ADAMW_RMS) / ADAMW_RMS
    own = {name: theirs[name] for name in ("momentum", "ns_steps")}
    return {**own, "scale_mode": MATCH_ADAMW, "lr": lr * factor, "weight_decay": decay / factor}
