"""`--muon-to-adam`: the host's Adam goes on from one of our checkpoints, with the schedule where it stood."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import torch.distributed as dist
from megatron.core import dist_checkpointing

from mindspeed_muon import hosts
from mindspeed_muon.core.agreement import failing_together
from mindspeed_muon.mcore.checkpoint import directory
from mindspeed_muon.mcore.checkpoint.data_files import is_sharded
from mindspeed_muon.mcore.checkpoint.header import KEY, CheckpointError
from mindspeed_muon.mcore.checkpoint.rank_files import load_tensors
from mindspeed_muon.plugin.checkpointing import model_file


def load_checkpoint_wrapper(host_load: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(host_load)
    def load_checkpoint(model: Any, optimizer: Any, opt_param_scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        host = hosts.current()
        options = host.checkpoint_options()
        root = kwargs.get("load_dir") or getattr(options, kwargs.get("load_arg", "load"))
        is_resume = root and opt_param_scheduler is not None and host.loads_optimizer()
        schedule = _schedule_under_muon(Path(root), options.ckpt_step) if is_resume else None
        if schedule is None:
            return host_load(model, optimizer, opt_param_scheduler, *args, **kwargs)
        with host.leaving_optimizer_unread():
            result = host_load(model, optimizer, opt_param_scheduler, *args, **kwargs)
        opt_param_scheduler.load_state_dict(schedule)
        if dist.get_rank() == 0:
            print(f"mindspeed_muon: Adam goes on from Muon's {root}, with its schedule and fresh moments", flush=True)
        return result

    return load_checkpoint


def _schedule_under_muon(root: Path, iteration: int | None) -> dict[str, Any] | None:
    """None unless Muon saved this checkpoint."""
    directory.finish_interrupted_swap(root)
    source = directory.iteration_directory(root, iteration) if iteration else directory.tracked_directory(root)
    checkpoint = {}
    with failing_together(CheckpointError):
        if source is not None and is_sharded(source):
            checkpoint = dist_checkpointing.load_common_state_dict(str(source))
        elif source is not None and model_file(source).is_file():  # else the host says what is missing
            checkpoint = load_tensors(model_file(source), weights_only=False)
    state = checkpoint.get("optimizer")
    return checkpoint["opt_param_scheduler"] if isinstance(state, dict) and KEY in state else None
