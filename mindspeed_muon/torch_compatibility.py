"""What Megatron 0.12 needs before it can save `torch_dist` with a newer torch."""

import functools
import importlib
import importlib.util
import inspect
from typing import Any

from torch.distributed.checkpoint import filesystem

WRITER = "megatron.core.dist_checkpointing.strategies.filesystem_async"


def mend_distributed_save(writer: Any = None) -> None:
    """torch 2.8 gave its private `_write_item` a required argument that Megatron's `writer` module does not pass.

    From 0.13 Megatron passes it, by the same keyword. From 0.20 it has no such module.
    """
    if writer is None and importlib.util.find_spec(WRITER) is None:
        return
    writer = writer or importlib.import_module(WRITER)
    parameter = inspect.signature(writer._write_item).parameters.get("serialization_format")
    if parameter is not None and parameter.default is parameter.empty:
        saved_as = filesystem.SerializationFormat.TORCH_SAVE
        writer._write_item = functools.partial(writer._write_item, serialization_format=saved_as)
