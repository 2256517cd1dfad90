"""The seams in Megatron's save and load. They only tell `mcore.checkpoint` where the files are."""

import importlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint import CheckpointException

from mindspeed_muon.core.agreement import failing_together
from mindspeed_muon.mcore.checkpoint import directory
from mindspeed_muon.mcore.checkpoint.data_files import find_unreadable
from mindspeed_muon.mcore.checkpoint.header import CheckpointError
from mindspeed_muon.mcore.checkpoint.stand_ins import Loading, Saving
from mindspeed_muon.mcore.optimizer import MuonOptimizer
from mindspeed_muon.torch_compatibility import mend_distributed_save

_LOADING = "mindspeed_muon"  # our entry in the `checkpointing_context` that Megatron passes down


def _host() -> Any:
    return importlib.import_module("megatron.training.checkpointing")


def _named(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> inspect.BoundArguments:
    call = inspect.signature(function).bind(*args, **kwargs)
    call.apply_defaults()
    return call


def save_checkpoint_wrapper(host_save: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(host_save)
    def save_checkpoint(*positional: Any, **keywords: Any) -> Any:
        call = _named(host_save, positional, keywords)
        optimizer, iteration = call.arguments["optimizer"], call.arguments["iteration"]
        if not isinstance(optimizer, MuonOptimizer):
            return host_save(*positional, **keywords)
        host, args = _host(), _host().get_args()
        host.open = _open_tracker_atomically  # it stays, because an asynchronous save writes the tracker later
        mend_distributed_save()
        if call.arguments["non_persistent_ckpt"]:
            call.arguments["optimizer"] = Saving(optimizer, None)
            return host_save(*call.args, **call.kwargs)
        with _protected_save(args, iteration):
            writes_files = args.ckpt_format == "torch" and not args.no_save_optim
            target = Path(host.get_checkpoint_name(args.save, iteration, return_base_dir=True))
            call.arguments["optimizer"] = Saving(optimizer, target if writes_files else None)
            return host_save(*call.args, **call.kwargs)

    return save_checkpoint


@contextmanager
def _protected_save(args: Any, iteration: int) -> Iterator[None]:
    root, asynchronous = args.save, args.async_save
    with directory.save_root(Path(root), iteration) as target:
        if target != Path(root):
            args.save, args.async_save = str(target), False
        try:
            yield
        finally:
            args.save, args.async_save = root, asynchronous


def _open_tracker_atomically(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    if mode == "w" and Path(file).name == directory.TRACKER:
        return directory.AtomicText(Path(file))
    return open(file, mode, *args, **kwargs)


def load_checkpoint_wrapper(host_load: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(host_load)
    def load_checkpoint(*positional: Any, **keywords: Any) -> Any:
        call = _named(host_load, positional, keywords)
        if not isinstance(call.arguments["optimizer"], MuonOptimizer):
            return host_load(*positional, **keywords)
        root = getattr(_host().get_args(), call.arguments["load_arg"])
        if root is not None:
            directory.finish_interrupted_swap(Path(root))
        context = call.arguments["checkpointing_context"]
        context = call.arguments["checkpointing_context"] = {} if context is None else context
        call.arguments["optimizer"] = context[_LOADING] = Loading(call.arguments["optimizer"])
        try:
            return host_load(*call.args, **call.kwargs)
        except SystemExit as stop:
            if stop.code or stop.__context__ is None:
                raise
            # Megatron exits with status 0 here, which a job scheduler would take for a finished run.
            raise CheckpointError(
                f"Megatron could not load {root} ({stop.__context__!r}); "
                "at another tensor- or pipeline-parallel size, add --no-load-rng"
            ) from stop.__context__
        finally:
            del context[_LOADING]

    return load_checkpoint


def load_base_checkpoint_wrapper(host_read: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(host_read)
    def load_base_checkpoint(*positional: Any, **keywords: Any) -> Any:
        call = _named(host_read, positional, keywords).arguments
        loading = (call["checkpointing_context"] or {}).get(_LOADING)
        if loading is None:
            return host_read(*positional, **keywords)
        if call["sharded_state_dict"] is not None:  # collective, so the ranks cannot stop to agree on a failure
            with _explained(call["load_dir"], call["args"]):
                return host_read(*positional, **keywords)
        with failing_together(CheckpointError), _explained(call["load_dir"], call["args"]):
            result = checkpoint, path, *_ = host_read(*positional, **keywords)
            if checkpoint is not None and not (isinstance(checkpoint, dict) and "checkpoint_version" in checkpoint):
                raise CheckpointError(f"{path} is not a Megatron checkpoint")
        if checkpoint is not None:
            loading.found(Path(path), checkpoint)
        return result

    return load_base_checkpoint


@contextmanager
def _explained(root: str, args: Any) -> Iterator[None]:
    """Megatron reports an unreadable file without its name, and then exits that one rank with status 0."""
    try:
        yield
    except CheckpointError:
        raise
    except (Exception, SystemExit, CheckpointException) as error:
        cause = error.__context__ if isinstance(error, SystemExit) else error
        if cause is None:  # --exit-on-missing-checkpoint
            raise
        iteration = getattr(args, "ckpt_step", None) or directory.tracked_iteration(Path(root))
        if iteration is None:
            raise CheckpointError(f"cannot load {Path(root) / directory.TRACKER}: {cause!r}") from cause
        target = directory.iteration_directory(Path(root), iteration)
        fault = find_unreadable(target, Path(_host().get_checkpoint_name(root, iteration)))
        raise CheckpointError(fault or f"cannot load {target}: {cause}") from cause
