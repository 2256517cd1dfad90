"""Reading the state that MindSpeed-MM's own Muon saved in the `torch` format."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mindspeed_muon.config.settings import UPDATE_SETTINGS
from mindspeed_muon.core.rules.muon import MOMENTUM
from mindspeed_muon.core.state import MASTER
from mindspeed_muon.hosts.megatron.other_muons import MegatronsMuon, _groups, _verify
from mindspeed_muon.hosts.megatron.sharded_loads import dictionaries
from mindspeed_muon.hosts.mindspeed_mm import flags
from mindspeed_muon.mcore.checkpoint.header import KEY, START_AFRESH, CheckpointError
from mindspeed_muon.mcore.checkpoint.saved_shards import SavedShard
from mindspeed_muon.mcore.routing.router import ModelParameter
from mindspeed_muon.mcore.shards import RankState

_KEYS = ("use_muon", "is_expert_parallel", "is_decoupled_lr", "wd_mult", "lr_mult")


def has_saved(checkpoint: dict[str, Any]) -> bool:
    """The arguments do not tell: where MindSpeed has a Muon too, that one runs."""
    return any("matched_adamw_rms" in each for _, each in dictionaries(checkpoint.get("optimizer", {})))


class MMsMuon(MegatronsMuon):
    name = "MindSpeed-MM"

    def header(self) -> dict[str, Any]:
        header, args = super().header(), self._args
        # The saved arguments may hold the flags of MindSpeed's Muon too, which this one never read.
        saved = {name: value for name, value in header["settings"].items() if name not in UPDATE_SETTINGS}
        for name in ("matched_adamw_rms", "ns_steps"):
            saved |= flags.as_settings(name, getattr(args, name))
        return {**header, "settings": {**saved, **flags.FIXED, "momentum": args.muon_momentum}}

    def sharded(self, keys: Sequence[str]) -> tuple[dict[str, Any], dict[str, dict[str, str]]]:
        raise CheckpointError(self.refusal(f"we read its torch format only; save it once more so, or {START_AFRESH}"))

    def by_name(self, owned: RankState, model_file: Path) -> dict[str, Any]:
        """The file has no names. Each group holds its parameters in the model's order."""
        groups = {tuple(map(each[0].get, _KEYS)): each for each in _groups(self._checkpoint["optimizer"])}
        held = {shard.parameter for shard in owned.shards}
        positions, masters_taken, parameters = Counter[Any](), Counter[Any](), {}
        for parameter, ours in owned.trainable.items():
            key = (_takes_its_muon(parameter), *(getattr(ours, name) for name in _KEYS[1:]))
            spec, has_master = parameter.spec, parameter.tensor.element_size() == 2
            try:
                group, states, masters = groups[key]
                tensors = self._moments(states[group["params"][positions[key]]])
                if has_master:
                    tensors[MASTER] = masters[masters_taken[key]].detach()
            except (IndexError, KeyError) as error:
                raise CheckpointError(
                    f"{model_file} has no state for {spec.name}; resume with the frozen modules, --lr-scale-modules "
                    f"and --weight-decay-exclude-modules that it was saved with, or {START_AFRESH}"
                ) from error
            positions[key] += 1
            masters_taken[key] += has_master
            if parameter in held:
                _verify(parameter, tensors, model_file)
                steps = int(group.get("step", self._checkpoint["iteration"]))
                shard = SavedShard(shape=list(spec.shape), start=0, stop=spec.numel, steps=steps, tensors=tensors)
                parameters[spec.name] = [shard]
        return {KEY: self.header(), "parameters": parameters}

    def _moments(self, state: dict[str, Any]) -> dict[str, Any]:
        if "muon_buffer" in state:  # a decaying sum of the gradients, where ours is their moving average
            return {MOMENTUM: state["muon_buffer"] * (1 - self._args.muon_momentum)}
        return {name: state[f"adamw_{name}"] for name in ("exp_avg", "exp_avg_sq")}


def _takes_its_muon(parameter: ModelParameter) -> bool:
    name = parameter.placed.host_name
    return parameter.tensor.ndim == 2 and not (name.endswith(".bias") or "embedding" in name or "output_layer" in name)
