"""The one optimizer object that Megatron sees, for matrices and scalars, dense and expert."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from megatron.core.optimizer.optimizer import MegatronOptimizer
from torch import Tensor

from mindspeed_muon.mcore.buckets import WeightSync
from mindspeed_muon.mcore.checkpoint import local, sharded
from mindspeed_muon.mcore.holdings import RankState
from mindspeed_muon.mcore.monitor import Monitor
from mindspeed_muon.mcore.qk_clip import LogitProbe, QKClip
from mindspeed_muon.mcore.statistics import global_norm, global_zero_count
from mindspeed_muon.mcore.update import OwnedUpdate


class MuonOptimizer(MegatronOptimizer):
    is_stub_optimizer = False  # a rank that owns nothing still takes part in every collective

    def __init__(
        self,
        update: OwnedUpdate,
        config: Any,
        owned: RankState,
        syncs: Sequence[WeightSync],
        probe: LogitProbe,
        chunks: Sequence[Any],
    ) -> None:
        super().__init__(update, config)
        self.owned, self.model_chunks, self._syncs = owned, list(chunks), syncs
        self._device = torch.empty(0, device=torch.cuda.current_device()).device
        self._loss_scale = config.loss_scale or 1.0
        self._loss_scale_tensor = torch.full((1,), self._loss_scale, dtype=torch.float32, device=self._device)
        self._masters = [holding.master for holding in owned.holdings if holding.has_own_master]
        self._weights = [holding.weight for holding in owned.holdings if holding.has_own_master]
        self._probe = probe
        self._qk_clip = QKClip(probe.layers, owned.config, owned.holdings) if owned.config.qk_clip else None
        self._monitor: Monitor | None = None
        self.metrics: dict[str, float] = {}  # of the last step, if --muon-log-interval made it a logged one
        self._restart_probe()

    @torch.no_grad()
    def step(self) -> tuple[bool, float | None, int | None]:
        """Returns whether the step was taken, the gradient's norm before clipping, and its number of zeros."""
        self.metrics = {}
        self._monitor = Monitor(self.owned.holdings, self._device) if self._logs_next_step() else None
        self.prepare_grads()
        with self._timed("optimizer-clip-main-grad"):
            norm = self.clip_grad_norm(self.config.clip_grad)
        if not math.isfinite(norm):
            self._restart_probe()
            return False, None, None
        with self._timed("optimizer-count-zeros"):
            zeros = self.count_zeros() if self.config.log_num_zeros_in_grad else None
        return self.step_with_ready_grads(), norm, zeros

    @torch.no_grad()
    def prepare_grads(self) -> bool:
        with self._timed("optimizer-copy-to-main-grad"):
            for holding in self.owned.holdings:
                holding.master.grad = holding.gradient()
            if self._loss_scale != 1:
                self._scale_gradients(1 / self._loss_scale)
        return False

    def clip_grad_norm(self, clip_grad: float) -> float:
        norm = self.get_grad_norm()
        if math.isfinite(norm) and 0 < clip_grad < norm + 1e-6:
            self._scale_gradients(clip_grad / (norm + 1e-6))
        return norm

    @torch.no_grad()
    def step_with_ready_grads(self) -> bool:
        self.finish_weight_sync()  # a broadcast in flight still reads the old weights
        clips, monitor = self._clips_next_step(), self._monitor
        maxima = self._probe.maxima(self._device) if clips or monitor else []
        self.optimizer.watch = monitor.watching if monitor else None
        with self._timed("optimizer-inner-step"):
            self.optimizer.step()
            if self._qk_clip and clips:
                self._qk_clip.apply(maxima)
        self._publish_masters()
        if monitor:
            self.metrics, self._monitor, self.optimizer.watch = monitor.metrics(maxima), None, None
        self.owned.steps += 1
        self._restart_probe()
        return True

    def _clips_next_step(self) -> bool:
        return self.owned.config.qk_clip and (self.owned.steps + 1) % self.owned.config.qk_clip_interval == 0

    def _logs_next_step(self) -> bool:
        interval = self.owned.config.log_interval
        return interval > 0 and (self.owned.steps + 1) % interval == 0

    def _restart_probe(self) -> None:
        self._probe.restart(on=self._clips_next_step() or self._logs_next_step())

    def _publish_masters(self) -> None:
        with self._timed("optimizer-copy-main-to-model-params"):
            if self._masters:
                torch._foreach_copy_(self._weights, self._masters)
        with self._timed("params-all-gather"):
            for sync in self._syncs:
                sync.publish()

    def finish_weight_sync(self) -> None:
        """Wait until every rank has the last step's weights. Call it on all ranks."""
        for sync in self._syncs:
            sync.finish()

    def get_grad_norm(self) -> float:
        return global_norm(self._gradients(counted=True), self._device, copies=self._gradients(counted=False))

    def get_main_grads_for_grad_norm(self) -> list[Tensor]:
        return self._gradients(counted=True)

    def get_grad_stats_parallel_group(self) -> Any:
        return torch.distributed.group.WORLD

    def count_zeros(self) -> int:
        return global_zero_count(self._gradients(counted=True), self._device)

    @torch.no_grad()
    def parameter_norm(self) -> float:
        """From the masters, which are current even while weights are still on their way."""
        masters = [holding.master for holding in self.owned.holdings if holding.counted]
        topology = self.owned.topology
        frozen = [r for r in self.owned.frozen if r.primary and topology.dp_group(r.record).rank() == 0]
        norms = [torch.linalg.vector_norm(routed.parameter, dtype=torch.float32) for routed in frozen]
        return global_norm(masters + norms, self._device)

    def _gradients(self, counted: bool) -> list[Tensor]:
        return [h.master.grad for h in self.owned.holdings if h.counted == counted and h.master.grad is not None]

    def _scale_gradients(self, factor: float) -> None:
        if gradients := self._gradients(counted=True) + self._gradients(counted=False):
            torch._foreach_mul_(gradients, factor)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """The gradients themselves live in DDP's buffers, which `zero_grad_buffer` clears."""
        for holding in self.owned.holdings:
            holding.master.grad = None
        self._restart_probe()

    def get_loss_scale(self) -> Tensor:
        return self._loss_scale_tensor

    @torch.no_grad()
    def reload_model_params(self) -> None:
        if self._masters:
            torch._foreach_copy_(self._masters, self._weights)

    def state_dict(self) -> dict[str, Any]:
        """What this rank owns. Every rank must save its own."""
        return local.state_dict(self.owned)

    def sharded_state_dict(self, model_sharded_state_dict: Any, is_loading: bool = False, **_: Any) -> dict[str, Any]:
        self.finish_weight_sync()
        if is_loading:
            return sharded.to_load(self.owned, model_sharded_state_dict)
        return sharded.to_save(self.owned, model_sharded_state_dict)

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes a `state_dict`, or a `sharded_state_dict` that has been loaded. Call it on all ranks."""
        self.finish_weight_sync()
        local.restore(self.owned, sharded.to_local(state_dict) if sharded.is_sharded(state_dict) else state_dict)
        self.optimizer.bind_rules()
        self._restart_probe()
        # An fp32 run may just have taken finer weights from a bf16 run's masters, on their owners only.
        self._publish_masters()
        self.finish_weight_sync()

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        timers = self.config.timers
        if timers is not None:
            timers(name, log_level=1).start(barrier=self.config.barrier_with_L1_time)
        with self._monitor.phase(name.removeprefix("optimizer-")) if self._monitor else nullcontext():
            yield
        if timers is not None:
            timers(name).stop()
