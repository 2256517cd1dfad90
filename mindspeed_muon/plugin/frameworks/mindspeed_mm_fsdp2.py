"""MindSpeed-MM's FSDP2 back end gets `MuonAdamW` when its config says `optimizer: muon`."""

import inspect
import os
from functools import wraps
from typing import Any

from mindspeed_muon.config.values import FRACTION, POSITIVE
from mindspeed_muon.patching import replace_everywhere
from mindspeed_muon.plugin.first_import import once_imported

FACTORY = "mindspeed_mm.fsdp.optimizer.optimizer"
_CHECKPOINTER = "mindspeed_mm.fsdp.checkpoint.dcp_checkpointer"


def patch(factory: Any) -> None:
    from mindspeed_muon.optim.grouping.checks import check  # these take time, and most programs need none
    from mindspeed_muon.optim.muon_adamw import NS_STEPS
    from mindspeed_muon.plugin.frameworks.replacing_muon import refuse_flag_file, replace

    host_build = factory.build_optimizer

    @wraps(host_build)
    def build_optimizer(*args: Any, **kwargs: Any) -> Any:
        refuse_flag_file()
        given = inspect.signature(host_build).bind(*args, **kwargs).arguments
        built = host_build(*args, **kwargs)
        if given.get("optimizer_type") != "muon":
            return built
        if hasattr(given["model"], "_mindspeed_mm_patch_optimizer"):  # Qwen3-ASR
            raise ValueError(
                f"training.optimizer muon: {type(given['model']).__name__} steps with an AdamW of its own, whatever "
                "optimizer it is given; use adamw"
            )
        for name, values in {"matched_adamw_rms": POSITIVE, "muon_momentum": FRACTION, "ns_steps": NS_STEPS}.items():
            if name in given:
                check(f"training.{name}", given[name], values)
        once_imported(_CHECKPOINTER, _guard_load)
        return replace(built, given["model"], "MindSpeed-MM")

    replace_everywhere("build_optimizer", host_build, build_optimizer)


def _guard_load(module: Any) -> None:
    """Its load skips the keys that a checkpoint lacks, so another optimizer's state would be dropped in silence."""
    host_load = module.DistributedCheckpointer.load

    def load(path: str, state: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if "optimizer" in state and os.path.isfile(tracker := module.get_checkpoint_tracker_filename(path)):
            folder = module.get_checkpoint_name(path, *module.read_metadata(tracker))
            keys = module.FileSystemReader(folder).read_metadata().state_dict_metadata
            saved = [key for key in keys if key.startswith("optimizer.")]
            if saved and not any(key.endswith(".kind") for key in saved):  # which each of MuonAdamW's groups has
                raise ValueError(
                    f"training.load: {folder} has the state of AdamW or of MindSpeed-MM's own Muon, which MuonAdamW "
                    "cannot read; set training.no_load_optim to start the moments afresh"
                )
        return host_load(path, state, *args, **kwargs)

    module.DistributedCheckpointer.load = staticmethod(load)
