"""Noticing `DistributedDataParallel.join`, under which a rank that has run out of inputs stops calling `step`."""

import gc
import weakref
from collections.abc import Iterable

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

_SEARCHES = 4  # torch's get_state_dict and set_state_dict each take a step, perhaps before the model is wrapped


class JoinWatch:
    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._own, self._searches = set(parameters), 0
        self._wrappers = weakref.WeakSet[DistributedDataParallel]()

    def _search(self) -> None:
        """Nothing leads from a parameter to its wrapper, so it is looked for, in the first steps only."""
        self._searches += 1
        wrappers = (each for each in gc.get_objects() if issubclass(type(each), DistributedDataParallel))
        self._wrappers.update(w for w in wrappers if "_join_config" in vars(w) and self._own & {*w.parameters()})

    def ranks_may_leave(self) -> bool:
        """torch leaves this set after the context ends, by when the ranks' momenta differ anyway."""
        if not self._wrappers and self._searches < _SEARCHES:
            self._search()
        configs = (wrapper._join_config for wrapper in self._wrappers)
        return any(config.enable and not config.throw_on_early_termination for config in configs)
