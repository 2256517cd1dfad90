"""The whole update as one compiled graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from mindspeed_muon.core.device import fp32_products
from mindspeed_muon.core.engine import Engine, Iteration
from mindspeed_muon.core.rules import Rates
from mindspeed_muon.core.state import State


class CompiledEngine(Engine):
    """Tracing first leaves the compiler only tensor operations, so the planning code needs no guards."""

    _graphs: dict[object, Callable[..., Any]] | None = None

    def step(
        self, states: Sequence[State], gradients: Sequence[Tensor], rates: Rates, iteration: Iteration | None = None
    ) -> None:
        like = gradients[0].new_empty((), dtype=states[0].dtype)
        # As tensors the rates are inputs of the graph, so changing them recompiles nothing.
        scalars = [rate.to(like).reshape(()) if isinstance(rate, Tensor) else like.new_full((), rate) for rate in rates]
        inputs = [state.weight for state in states], [dict(s.moments) for s in states], list(gradients), scalars
        # A trace is made for one layout in memory, and a caller may move or cast a tensor between steps.
        layout = tuple((tensor.device, tensor.dtype, tensor.stride()) for tensor in (*inputs[0], *gradients))
        self._graphs = self._graphs or {}
        with fp32_products(like.device.type, allow_tf32=False):
            if layout not in self._graphs:
                traced = make_fx(lambda *flat: self._run(*flat), tracing_mode="fake")(*inputs)
                self._graphs[layout] = torch.compile(traced, fullgraph=True, dynamic=False)
            self._graphs[layout](*inputs)

    def _run(self, weights: list[Tensor], moments: list[Any], gradients: list[Tensor], scalars: list[Tensor]) -> None:
        super().step(list(map(State, weights, moments)), gradients, Rates(*scalars))
