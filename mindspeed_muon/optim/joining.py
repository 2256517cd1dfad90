"""Noticing `DistributedDataParallel.join`, under which a rank that has run out of inputs stops calling `step`."""

import gc
import weakref
from collections.abc import Iterable

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel


class JoinWatch:
    def __init__(self, parameters: Iterable[Tensor]) -> None:
        # Nothing leads from a parameter to its wrapper, so it is looked for, once.
        own = set(parameters)
        wrappers = (each for each in gc.get_objects() if issubclass(type(each), DistributedDataParallel))
        self._wrappers = weakref.WeakSet(w for w in wrappers if "_join_config" in vars(w) and own & {*w.parameters()})

    def ranks_may_leave(self) -> bool:
        """torch leaves this set after the context ends, by when the ranks' momenta differ anyway."""
        configs = (wrapper._join_config for wrapper in self._wrappers)
        return any(config.enable and not config.throw_on_early_termination for config in configs)
