"""The whole update as one compiled graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from mindspeed_muon.core.device import fp32_products
from mindspeed_muon.core.muon import MuonUpdate, Rates, States
from mindspeed_muon.core.tensor_parallel import Iteration


class CompiledUpdate(MuonUpdate):
    """Tracing first leaves the compiler only tensor operations, so the planning code needs no guards."""

    _graph: Callable[..., Any] | None = None

    def step(
        self,
        weights: Sequence[Tensor],
        gradients: Sequence[Tensor],
        states: States,
        rates: Rates,
        iteration: Iteration | None = None,
    ) -> None:
        like = gradients[0]
        # As tensors the rates are inputs of the graph, so changing them recompiles nothing.
        scalars = [rate.to(like).reshape(()) if isinstance(rate, Tensor) else like.new_full((), rate) for rate in rates]
        inputs = [weight.detach() for weight in weights], list(gradients), list(map(dict, states)), scalars
        with fp32_products(like.device.type, self.rule.allow_tf32):
            if self._graph is None:
                traced = make_fx(lambda *flat: self._run(*flat), tracing_mode="fake")(*inputs)
                self._graph = torch.compile(traced, fullgraph=True, dynamic=False)
            self._graph(*inputs)

    def _run(self, weights: list[Tensor], gradients: list[Tensor], states: States, scalars: list[Tensor]) -> None:
        super().step(weights, gradients, states, Rates(*scalars))
