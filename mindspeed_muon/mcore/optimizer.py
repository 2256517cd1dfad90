"""The one optimizer object that Megatron sees, for matrices and scalars, dense and expert."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from megatron.core.optimizer.optimizer import MegatronOptimizer
from torch import Tensor

from mindspeed_muon.config import MuonConfig
from mindspeed_muon.config.resolving import adjusted
from mindspeed_muon.core.agreement import failing_together, gather
from mindspeed_muon.core.self_check import Schedule, StepCheck
from mindspeed_muon.core.state import MASTER
from mindspeed_muon.mcore import relative_steps, self_check
from mindspeed_muon.mcore.as_adam import OnlyLink
from mindspeed_muon.mcore.buckets.gathers import HostWeightSync
from mindspeed_muon.mcore.buckets.owners import WeightSync
from mindspeed_muon.mcore.checkpoint import inheritance, saved_shards, sharded
from mindspeed_muon.mcore.checkpoint.model_entries import ModelEntries
from mindspeed_muon.mcore.inner_optimizer import InnerOptimizer
from mindspeed_muon.mcore.parameter_groups import Grouping
from mindspeed_muon.mcore.qk_clip.clip import LogitProbe
from mindspeed_muon.mcore.quantized import QuantizedWeights
from mindspeed_muon.mcore.reporting.monitor import Monitor
from mindspeed_muon.mcore.reporting.report import print_report
from mindspeed_muon.mcore.shards import OwnedShard, RankState
from mindspeed_muon.mcore.statistics import global_norms, global_zero_count
from mindspeed_muon.notices import notify


class Parts(NamedTuple):
    """All that depends on the settings."""

    inner: InnerOptimizer
    owned: RankState
    grouping: Grouping
    syncs: Sequence[WeightSync | HostWeightSync]
    quantized: QuantizedWeights
    probe: LogitProbe


# From settings and kept rules. It calls its last argument when nothing can be refused any more, before it allocates.
MakeParts = Callable[[MuonConfig, Mapping[str, bool], Callable[[], None]], Parts]


class MuonOptimizer(MegatronOptimizer):
    """What `build_optimizer` returns. docs/api.md lists the members that callers may use."""

    optimizer: InnerOptimizer
    is_stub_optimizer = False  # a rank that owns nothing still takes part in every collective
    overlaps_gather = False  # whether the caller's loop finishes the gathers that a step leaves to the forward pass
    _has_new_weights = True  # that no step has looked at
    # The plugin's factory sets these.
    from_adam = False  # until a load, which may then be of Adam's state
    prints_metrics = False  # unless a loop writes them
    new_hosts_adam: Callable[[bool], Any]  # distributed or not, on the same model
    command_line: object = None  # the host's arguments
    untyped_host_settings: Sequence[str] = ()

    def __init__(self, config: Any, chunks: Sequence[Any], muon: MuonConfig, make_parts: MakeParts) -> None:
        inner, owned, self._grouping, self._syncs, self._quantized, self._probe = make_parts(muon, {}, lambda: None)
        super().__init__(inner, config)
        self.owned, self.model_chunks, self._make_parts = owned, list(chunks), make_parts
        self._device = torch.empty(0, device=torch.cuda.current_device()).device
        self._loss_scale = config.loss_scale or 1.0
        self._loss_scale_tensor = torch.full((1,), self._loss_scale, dtype=torch.float32, device=self._device)
        # A model may mark parameters, such as MTP's, whose gradients are clipped by a norm of their own.
        marks = set().union(*gather({_norm_group(shard) for shard in owned.shards}))
        self._norm_groups = sorted(marks | {""})
        self._fault: ValueError | None = None
        self._monitor: Monitor | None = None
        self._clipped_norm: float | None = None  # of this step's gradient, unless a caller has had it since
        self._has_reported = self._has_told_of_gathers = False
        self._checks = Schedule(owned.config.check_interval)
        self.grad_norms_by_group: dict[str, float] = {}
        self.metrics: dict[str, float] = {}  # of the last step, if --muon-log-interval made it a logged one
        self._restart_probe()

    def report(self) -> None:
        """On all ranks: the start-up table, once. A resume puts it off until the settings are known."""
        if not self._has_reported:
            adjusted(self.owned.config, **self.owned.config.awaiting_load)  # raises if no load has given them an effect
            relative_steps.require_rate(self.owned)
            self._has_reported = True
            print_report(self.owned, self._grouping)

    def rebuild(self, muon: MuonConfig, kept_rules: Mapping[str, bool]) -> None:
        """On all ranks, before a load: start again under other settings. If those are refused, nothing changes."""
        if self.command_line is not None:
            self.owned.host.check(muon, self.command_line)
        earlier, probe = self.optimizer, self._probe
        self.optimizer, self.owned, self._grouping, self._syncs, self._quantized, self._probe = self._make_parts(
            muon, kept_rules, earlier.release
        )
        self.optimizer.follow_schedule(earlier)
        probe.restart(on=False)

    @property
    def chained_optimizers(self) -> list[OnlyLink]:
        """Callers walk the chain that Megatron's factory returns for Adam."""
        return [OnlyLink(self)]

    @property
    def shard_fp32_from_float16_groups(self) -> list[list[Tensor]]:
        """The masters on the device, or their remainders, under the name by which frameworks offload them."""
        self.optimizer.follow_groups()
        return [[s.master for s in self.owned.shards if s.has_own_master and not s.format.home(MASTER)]]

    @torch.no_grad()
    def step(self) -> tuple[bool, float | None, int | None]:
        """Returns whether the step was taken, the gradient's norm before clipping, and its number of zeros."""
        self.metrics = {}
        self.prepare_grads()
        self._monitor = Monitor(self.owned, self._device) if self._logs_next_step() and not self._fault else None
        with self._timed("optimizer-clip-main-grad"):
            norm = self.clip_grad_norm(self.config.clip_grad)
        if not math.isfinite(norm) or norm > getattr(self.config, "grad_norm_skip_threshold", math.inf):
            self._restart_probe()
            return False, norm if math.isfinite(norm) else None, None
        with self._timed("optimizer-count-zeros"):
            zeros = self.count_zeros() if self.config.log_num_zeros_in_grad else None
        return self.step_with_ready_grads(), norm, zeros

    @torch.no_grad()
    def prepare_grads(self) -> bool:
        if self.owned.doubt:
            raise ValueError(self.owned.doubt)
        if self.from_adam:
            raise ValueError("--muon-from-adam: no optimizer state has been loaded; resume from some, or remove it")
        self.report()
        self._checks.require_no_failure()
        if self._has_new_weights:
            relative_steps.require_no_zero_matrix(self.owned)
            self._has_new_weights = False
        with self._timed("optimizer-copy-to-main-grad"):
            self._fault = self._clipped_norm = None
            try:
                for sync in self._syncs:
                    sync.end_iteration()
                self._follow_callers()
            except ValueError as error:
                self._fault = error  # it travels with the norm, so that all ranks stop and a sound step pays nothing
                return False
            for shard in self.owned.shards:
                shard.take_gradient(widen=self._loss_scale != 1 or not self.owned.config.saves_memory)
            if self._loss_scale != 1:
                _scale(self.owned.shards, 1 / self._loss_scale)
        return False

    def _follow_callers(self) -> None:
        in_model = {tensor for chunk in self.model_chunks for tensor in chunk.parameters()}
        for parameter in self.owned.trainable:
            if parameter.tensor not in in_model:
                raise ValueError(f"{parameter.spec.name} was replaced by another Parameter; wrap the model again")
        self.optimizer.follow_groups()
        for shard in self.owned.shards:
            shard.follow_weight()
        self._probe.check()

    def get_grad_norm(self) -> float:
        for shard in self.owned.shards:  # if a caller has clipped already
            shard.widen_gradient(only_if_scaled=True)
        counted = [_gradients([s for s in self.owned.counted() if _norm_group(s) == g]) for g in self._norm_groups]
        copies = _gradients([shard for shard in self.owned.shards if not shard.is_counted])
        if self._fault:
            copies = [self._loss_scale_tensor * math.nan]
        norm, *others = global_norms(counted, self._device, copies)
        self.grad_norms_by_group = dict(zip(self._norm_groups[1:], others, strict=True))
        if math.isfinite(norm + sum(others)):
            return norm
        with failing_together(ValueError):
            if self._fault:
                raise self._fault
        return norm + sum(others)

    def clip_grad_norm(self, clip_grad: float) -> float:
        main, clipped = self.get_grad_norm(), []
        for group, norm in {"": main, **self.grad_norms_by_group}.items():
            factor = clip_grad / (norm + 1e-6) if math.isfinite(main) and 0 < clip_grad < norm + 1e-6 else 1
            if factor != 1:
                _scale([shard for shard in self.owned.shards if _norm_group(shard) == group], factor)
            clipped.append(factor * norm)
        self._clipped_norm = math.hypot(*clipped)
        return main

    @torch.no_grad()
    def step_with_ready_grads(self) -> bool:
        if self._fault:
            raise self._fault
        if self._clipped_norm is None:
            self.clip_grad_norm(0)  # only measures
        self.owned.gradient_norm = self._clipped_norm or self.owned.gradient_norm
        clips, monitor = self._clips_next_step(), self._monitor
        maxima = self._probe.maxima(self._device) if clips or monitor else []
        watch = monitor.watch if monitor else None
        clip = partial(self._probe.clip, maxima, self.owned.shards) if clips else None
        check = StepCheck(self.owned.steps + 1) if self._checks.is_due(self.owned.steps + 1) else None
        with self._timed("optimizer-inner-step"):
            if check:
                self.optimizer.show_to(check)
                self.optimizer.step(watch)
                check.compare()
                if clip:
                    clip()
            else:
                self.optimizer.step(watch, then=clip)
        self._publish_weights()
        self._finish_unless_the_loop_will()
        self.owned.steps += 1
        if monitor:
            self.metrics, self._monitor = monitor.metrics(maxima, self._probe.saw_every_layer), None
            if self.prints_metrics:
                notify(f"step {self.owned.steps}: " + ", ".join(f"{n} {v:.4g}" for n, v in self.metrics.items()))
        self._restart_probe()
        if check:
            self.finish_weight_sync()
            self_check.conclude(check, self._checks, self.owned, self._device.type)
        return True

    def _clips_next_step(self) -> bool:
        return self.owned.config.qk_clip and (self.owned.steps + 1) % self.owned.config.qk_clip_interval == 0

    def _logs_next_step(self) -> bool:
        interval = self.owned.config.log_interval
        return interval > 0 and (self.owned.steps + 1) % interval == 0

    def _restart_probe(self) -> None:
        self._probe.restart(on=self._clips_next_step() or self._logs_next_step())

    def _publish_weights(self) -> None:
        with self._timed("params-all-gather"):
            self._quantized.cast()
            for sync in self._syncs:
                sync.publish()

    def _finish_unless_the_loop_will(self) -> None:
        """A loop that takes DDP's hooks off for a step, as Megatron's does, also does so before it reads weights."""
        hooked = [chunk for chunk in self.model_chunks if chunk.use_forward_hook]
        self.overlaps_gather |= not all(chunk.remove_forward_pre_hook_handles for chunk in hooked)
        if hooked and not self.overlaps_gather:
            if not self._has_told_of_gathers:
                notify("--overlap-param-gather: this loop is not known to finish a gather, so each step does that")
                self._has_told_of_gathers = True
            with self._timed("params-all-gather"):
                self.finish_weight_sync()

    def finish_weight_sync(self) -> None:
        """Wait until every rank has the last step's weights. Call it on all ranks."""
        for sync in self._syncs:
            sync.finish()

    def quantize_and_sync_model_params_from_main_params(self) -> None:
        """On all ranks: make every weight from its master. From 0.21 Megatron calls it after a load."""
        self._publish_weights()
        self.finish_weight_sync()

    def settle(self) -> None:
        """Before a save or a load, on all ranks: weights are complete, and the state is where callers left it."""
        self._checks.require_no_failure()
        self.finish_weight_sync()
        with failing_together(ValueError), torch.no_grad():
            self._follow_callers()
        self.optimizer.share_matrix_moments()

    def get_parameters(self) -> list[Tensor]:
        """For Megatron's own clipping, when this optimizer is chained with others. That takes fp32 gradients only."""
        self._clipped_norm = None
        self.optimizer.follow_groups()
        for shard in self.owned.shards:
            shard.widen_gradient()
        return [shard.gradient_holder for shard in self.owned.shards]

    def get_main_grads_for_grad_norm(self) -> list[Tensor]:
        return _gradients(list(self.owned.counted()))

    def get_grad_stats_parallel_group(self) -> Any:
        return torch.distributed.group.WORLD

    def count_zeros(self) -> int:
        return global_zero_count(self.get_main_grads_for_grad_norm(), self._device)

    @torch.no_grad()
    def parameter_norm(self) -> float:
        """From the masters, which are current even while weights are still on their way."""
        self.optimizer.follow_groups()
        masters = [norm for shard in self.owned.counted() for norm in shard.state().master_norms()]
        topology = self.owned.topology
        frozen = [p for p in self.owned.frozen if not p.is_copy and topology.dp_group(p.spec).rank() == 0]
        norms = [torch.linalg.vector_norm(parameter.tensor, dtype=torch.float32) for parameter in frozen]
        return global_norms([masters + norms], self._device)[0]

    def zero_grad(self, set_to_none: bool = True) -> None:
        """The gradients themselves live in DDP's buffers, which `zero_grad_buffer` clears."""
        for shard in self.owned.shards:
            shard.drop_gradient()
        self._restart_probe()

    def restore_from_cpu(self) -> None:
        """Megatron's own would bring offloaded state to the device too."""
        self.optimizer.follow_groups()
        for shard in self.owned.shards:
            shard.state()

    def get_loss_scale(self) -> Tensor:
        return self._loss_scale_tensor

    @torch.no_grad()
    def reload_model_params(self, state_dict: dict[str, Any] | None = None) -> None:
        """The masters take the weights' values, or the finer ones that a checkpoint's `state_dict` has for them."""
        self._checks.restart()
        self._has_new_weights = True
        self.optimizer.follow_groups()
        for shard in self.owned.shards:
            shard.reset_master()
        if state_dict is not None:
            saved_shards.masters_from_weights(self.owned, state_dict)

    def state_dict(self) -> dict[str, Any]:
        """What this rank owns. Every rank must save its own."""
        self._checks.require_no_failure()
        self.optimizer.follow_groups()
        self.optimizer.share_matrix_moments()
        return saved_shards.state_dict(self.owned)

    def sharded_state_dict(
        self, model_sharded_state_dict: Any, is_loading: bool = False, **options: Any
    ) -> dict[str, Any]:
        self.settle()
        if is_loading:
            request = sharded.to_load(self, sharded.entries_of(self.owned, model_sharded_state_dict))
            request[sharded.LOADED].unwrap().asked_with = model_sharded_state_dict, options
            return request
        return sharded.to_save(self.owned, model_sharded_state_dict)

    def request_saved(self, entries: ModelEntries, header: dict[str, Any], stored: sharded.Stored) -> dict[str, Any]:
        """As `sharded_state_dict` for a load, where the checkpoint's header has been read."""
        inheritance.inherit(self, header)
        return sharded.to_load(self, entries, header, stored)

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes a `state_dict`, or a `sharded_state_dict` that has been loaded. Call it on all ranks."""
        if isinstance(state_dict, dict) and sharded.FROM_ADAM in state_dict:
            state_dict.pop(sharded.FROM_ADAM).load(state_dict)  # which calls this again, with the state in our form
            return
        self._checks, self.from_adam = Schedule(self.owned.config.check_interval), False
        self._has_new_weights = True
        self.settle()
        state = sharded.by_name(state_dict) if sharded.is_sharded(state_dict) else state_dict
        header = saved_shards.checked_header(state)
        inheritance.inherit(self, header)
        inheritance.keep_saved_rules(self, header, state["parameters"])
        saved_shards.restore(self.owned, state)
        inheritance.tell_changes(self.owned, header)
        self.optimizer.show_steps()
        self.optimizer.share_matrix_moments(after_load=True)
        self._restart_probe()
        # The saved weights may be coarser than this run's, or quantised with other scales.
        self.quantize_and_sync_model_params_from_main_params()

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        timers = self.config.timers
        if timers is not None:
            timers(name, log_level=1).start(barrier=self.config.barrier_with_L1_time)
        with self._monitor.phase(name.removeprefix("optimizer-")) if self._monitor else nullcontext():
            yield
        if timers is not None:
            timers(name).stop()


def _norm_group(shard: OwnedShard) -> str:
    return getattr(shard.parameter.tensor, "grad_norm_group", None) or ""


def _gradients(shards: Sequence[OwnedShard]) -> list[Tensor]:
    return [gradient for shard in shards if (gradient := shard.gradient_holder.grad) is not None]


def _scale(shards: Sequence[OwnedShard], factor: float) -> None:
    if gradients := [gradient for gradient in _gradients(shards) if gradient.dtype == torch.float32]:
        torch._foreach_mul_(gradients, factor)
    for shard in shards:
        if shard.gradient_holder.dtype != torch.float32:
            shard.scale_short_gradient(factor)
