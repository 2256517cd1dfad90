"""Megatron-LM, 0.12 to 0.21. Each place where a release differs from the one before names that release."""

import copy
import importlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import megatron.core.optimizer
import torch
import torch.distributed as dist
from megatron.core import fp8_utils, parallel_state
from torch import Tensor

from mindspeed_muon.config import MuonConfig
from mindspeed_muon.core.agreement import failing_together
from mindspeed_muon.core.device import setting
from mindspeed_muon.hosts.compiled_code import functions_of
from mindspeed_muon.hosts.megatron import releases, settings, sharded_loads, tracker
from mindspeed_muon.hosts.megatron.adam import HostAdamW
from mindspeed_muon.hosts.megatron.buckets import MegatronBuckets
from mindspeed_muon.hosts.megatron.callers_groups import asked_of_parameters
from mindspeed_muon.hosts.megatron.kernel_maxima import TransformerEngineMaxima
from mindspeed_muon.hosts.megatron.other_muons import MegatronsMuon, MindSpeedsMuon
from mindspeed_muon.hosts.megatron.refusals import refuse_unsupported
from mindspeed_muon.mcore.build import build
from mindspeed_muon.mcore.host import Buckets, KernelMaxima
from mindspeed_muon.mcore.optimizer import MuonOptimizer
from mindspeed_muon.mcore.quantized import is_nvfp4
from mindspeed_muon.mcore.routing.layouts import Layouts
from mindspeed_muon.mcore.routing.placed import PlacedParameter, unwrapped
from mindspeed_muon.mcore.topology import Topology
from mindspeed_muon.notices import notify
from mindspeed_muon.torch_compatibility import mend_distributed_save

Condition = Callable[[str, Tensor], bool]


class Megatron:
    layouts = Layouts()
    buckets: Buckets = MegatronBuckets()
    kernel_maxima: KernelMaxima = TransformerEngineMaxima()
    # Where the functions of the training loop that Muon wraps are defined.
    training, checkpointing = "megatron.training.training", "megatron.training.checkpointing"

    def __init__(self, release: int) -> None:
        self.release = release
        self.scheduler_applies_lr_mult = release < 16
        self._is_proven = release <= releases.NEWEST

    @property
    def factory_arguments(self) -> list[str]:
        """The names of what `get_megatron_optimizer` takes after `config`, in order."""
        if self.release >= 16:
            rest = ["pg_collection", "dump_param_to_param_group_map", "param_group_process_group"]
            return ["model_chunks", "config_overrides", "use_gloo_process_groups", *rest]
        groups = ["pg_collection"] if self.release == 15 else ["grad_comm_pgs", "model_comm_pgs"]
        rest = ["lr_mult", "use_gloo_process_groups", "default_skip_embedding_weight_decay", *groups]
        return ["model_chunks", "no_weight_decay_cond", "scale_lr_cond", *rest]

    def build_optimizer(
        self,
        config: Any,
        model_chunks: Sequence[Any],
        muon: MuonConfig | None,
        *,
        no_weight_decay_cond: Condition | None = None,
        scale_lr_cond: Condition | None = None,
        lr_mult: float = 1.0,
        default_skip_embedding_weight_decay: bool = False,
        config_overrides: Any = None,
        use_gloo_process_groups: bool = True,  # Muon never uses them
        pg_collection: Any = None,
        grad_comm_pgs: Any = None,
        model_comm_pgs: Any = None,
        param_group_process_group: dist.ProcessGroup | None = None,
        **others: Any,
    ) -> MuonOptimizer:
        """Build the optimizer. It accepts, by keyword, the arguments of any release's `get_megatron_optimizer`."""
        self._prove_newer_release()
        sharded_loads.watch()
        with failing_together(ValueError):
            for name, value in others.items():
                if value:
                    raise ValueError(f"get_megatron_optimizer was given {name}, which Muon would not read; remove it")
            if param_group_process_group is not None and param_group_process_group.size() != dist.get_world_size():
                raise ValueError("param_group_process_group: Muon trains one model on all ranks; remove it")
            if muon is not None:
                settings.require_agreement(muon, config)
            muon = muon or settings.config_from(config)
            topology = self._topology(model_chunks[0], pg_collection, grad_comm_pgs, model_comm_pgs)
        if config_overrides is None and no_weight_decay_cond is None and self.release >= 16:
            config_overrides = megatron.core.optimizer.get_standard_config_overrides(config)
        with failing_together(ValueError):
            regrouped = asked_of_parameters(
                config,
                model_chunks,
                no_weight_decay_cond=no_weight_decay_cond,
                scale_lr_cond=scale_lr_cond,
                lr_mult=lr_mult,
                config_overrides=config_overrides,
                default_skip_embedding_weight_decay=default_skip_embedding_weight_decay,
            )

        def overrides(placed: PlacedParameter) -> dict[str, Any]:
            name, tensor, asked = placed.host_name, placed.tensor, {}
            if tensor in regrouped:
                return dict(regrouped[tensor])
            if no_weight_decay_cond is not None:
                asked["wd_mult"] = float(not no_weight_decay_cond(name, tensor))
            elif config_overrides is None:
                skipped = default_skip_embedding_weight_decay and "embedding" in name
                asked["wd_mult"] = float(tensor.ndim != 1 and not name.endswith(".bias") and not skipped)
            if scale_lr_cond is not None and scale_lr_cond(name, tensor):
                asked["lr_mult"] = lr_mult
            if config_overrides:
                matching = [override for key, override in config_overrides.items() if _matches(key, tensor, name)]
                asked |= megatron.core.optimizer.combine_param_group_overrides(matching)
            return asked

        return build(self, config, model_chunks, muon, topology, overrides)

    def _topology(self, chunk: Any, *given: Any) -> Topology:
        """Take each process group from the factory's arguments, else from the model, else from the global state."""
        model = unwrapped(chunk)
        ddp_groups = {name.removesuffix("_group"): v for name, v in vars(chunk).items() if name.endswith("_group")}
        of_ddp = SimpleNamespace(**ddp_groups)
        sources = (*given, of_ddp, getattr(model, "pg_collection", None), getattr(model, "model_comm_pgs", None))

        def group(name: str, default: Callable[[], Any]) -> Any:
            found = next(filter(None, (vars(source).get(name) for source in sources if source)), None) or default()
            return found[0] if isinstance(found, list) else found  # an encoder gives a rank several pipeline groups

        topology = Topology(
            dp=group("dp_cp", lambda: parallel_state.get_data_parallel_group(with_context_parallel=True)),
            expert_dp=group("expt_dp", parallel_state.get_expert_data_parallel_group),
            tp=group("tp", parallel_state.get_tensor_model_parallel_group),
            expert_tp=group("expt_tp", parallel_state.get_expert_tensor_parallel_group),
            pp=group("pp", parallel_state.get_pipeline_model_parallel_group),
            ep=group("ep", parallel_state.get_expert_model_parallel_group),
            cp_size=group("cp", parallel_state.get_context_parallel_group).size(),
        )
        if any(given) and topology.dp.size() * topology.tp.size() * topology.pp.size() != dist.get_world_size():
            raise ValueError("the process groups cover only some ranks, and Muon trains one model on all of them")
        return topology

    def trust_release(self) -> None:
        """Skip the tests of a newer release. This is for `plan`, whose ranks cannot train."""
        self._is_proven = True

    def _prove_newer_release(self) -> None:
        if not self._is_proven:
            self._is_proven = True  # the behaviours build optimizers too
            notify(
                f"this Megatron is newer than 0.{releases.NEWEST}, the last that was tested; "
                "the run starts only if it behaves as that one does"
            )
            importlib.import_module("mindspeed_muon.hosts.megatron.behaviours").require_all(self)

    def check(self, muon: MuonConfig, *configs: object) -> None:
        refuse_unsupported(muon, *configs)

    def adam(self, config: Any) -> HostAdamW:
        """The host's Adam, looked up after any patching. CPU mode's stand-in is not fused, so we take torch's."""
        adam = megatron.core.optimizer.Adam
        return HostAdamW(torch.optim.AdamW if adam.__module__.startswith("mindspeed_muon") else adam, lambda n, _: n)

    def quantize(
        self, weights: list[Tensor], masters: list[Tensor | None], starts: list[int | None], group: Any
    ) -> None:
        if is_nvfp4(weights[0]):  # from 0.17
            importlib.import_module("megatron.core.fp4_utils").quantize_nvfp4_param_shard(
                weights, masters, starts, group
            )
        else:
            fp8_utils.quantize_param_shard(weights, masters, starts, group)

    def virtual_stage(self, index: int | None) -> dict[str, Any]:
        """Select a chunk of a virtual pipeline. Returns the keywords that name it; before 0.13 it is global state."""
        if self.release >= 13:
            return {"vp_stage": index}
        if index is not None:
            parallel_state.set_virtual_pipeline_model_parallel_rank(index)
        return {}

    def global_groups(self) -> dict[str, Any]:
        """The keywords that give a module the global process groups. From 0.21 it warns if it has to find them."""
        if self.release < 21:
            return {}
        collection = importlib.import_module("megatron.core.process_groups_config").ProcessGroupCollection
        return {"pg_collection": collection.use_mpu_process_groups()}

    def sharded_model_states(self, models: Sequence[Any]) -> dict[str, Any]:
        # Releases that do not read this key ignore it.
        metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
        states = {}
        before = parallel_state.get_virtual_pipeline_model_parallel_rank() if self.release < 13 else None
        for index, model in enumerate(models):
            self.virtual_stage(index if len(models) > 1 else None)
            states[f"model{index}"] = model.sharded_state_dict(metadata=dict(metadata))
        self.virtual_stage(before)
        return states

    def prepare_sharded_save(self) -> None:
        mend_distributed_save()

    def other_muon(self, checkpoint: dict[str, Any]) -> MegatronsMuon | None:
        args = checkpoint.get("args")
        if not settings.is_selected(args):
            return None
        is_from_0_16 = hasattr(args, "dump_param_to_param_group_map")
        return MegatronsMuon(checkpoint) if is_from_0_16 else MindSpeedsMuon(checkpoint)

    # What follows is for the training loop, `megatron.training`.

    @property
    def globals(self) -> Any:
        return importlib.import_module("megatron.training.global_vars")

    @property
    def _reads_run_config(self) -> bool:
        """Whether the host's save and load take their options from config objects, and not from the arguments."""
        functions = functions_of(importlib.import_module(self.checkpointing))
        return any(code.co_name == "save_checkpoint" and "save_optim" in code.co_names for code in functions)

    def checkpoint_options(self) -> Any:
        """What the host's save and load read `save`, `load`, `async_save`, `ckpt_format` and `ckpt_step` from."""
        return self.globals.get_run_config().checkpoint if self._reads_run_config else self.globals.get_args()

    def saves_optimizer(self) -> bool:
        options = self.checkpoint_options()
        return bool(options.save_optim if self._reads_run_config else not options.no_save_optim)

    def loads_optimizer(self) -> bool:
        options = self.checkpoint_options()
        loads = options.load_optim if self._reads_run_config else not options.no_load_optim
        return bool(loads) and not options.finetune

    def protect_tracker(self) -> None:
        tracker.protect(importlib.import_module(self.checkpointing))

    @contextmanager
    def as_if_distributed(self, args: Any) -> Iterator[None]:
        """Pretend that the host's distributed optimizer is on, for host code that checks that flag."""
        with ExitStack() as stack:
            stack.enter_context(setting(args, "use_distributed_optimizer", True))
            if self._reads_run_config:
                options = self.globals.get_run_config().optimizer
                stack.enter_context(setting(options, "use_distributed_optimizer", True))
            yield

    def hook_graphed_layers(self, chunks: Sequence[Any]) -> None:
        """After each `train_step`. Before 0.14 the loop does this itself, but only for its distributed Adam."""
        args = self.globals.get_args()
        is_needed = self.release < 14 and args.external_cuda_graph and args.overlap_param_gather
        if is_needed and args.curr_iteration == args.iteration:
            importlib.import_module("megatron.training.training").cuda_graph_set_manual_hooks(chunks)

    def arguments_for_adam(self, config: Any, arguments: dict[str, Any]) -> dict[str, Any]:
        """What the factory's caller would have passed for Adam. muP's overrides for Muon leave the matrices out."""
        overrides = arguments.get("config_overrides") or {}
        if not any(map(_is_mups, overrides)):
            return arguments
        width = arguments["model_chunks"][0].config.mup_width_mult
        others = {key: override for key, override in overrides.items() if not _is_mups(key)}
        of_mup = megatron.core.optimizer.get_mup_config_overrides(config, width, "adam")
        return arguments | {"config_overrides": others | of_mup}

    def further_patches(self) -> dict[str, Callable[..., Any]]:
        validates = hasattr(megatron.core.optimizer.OptimizerConfig, "validate_run")
        return {"megatron.core.optimizer.OptimizerConfig.validate_run": validate_run_wrapper} if validates else {}


def _is_mups(key: Any) -> bool:
    return getattr(getattr(key, "with_name_predicate", None), "name", "").startswith("mup_hidden")


def _matches(key: Any, tensor: Tensor, name: str) -> bool:
    """Whether a key of `config_overrides` applies to a parameter.

    muP scales the rate of the hidden weights that Muon does not take, but assumes that Muon takes every 2-D weight.
    So for an excluded weight, we show muP a tensor of three axes.
    """
    if not _is_mups(key):
        return bool(key.matches(tensor, name))
    if getattr(tensor, "use_muon", True):
        return False
    not_a_matrix = torch.empty((1, *tensor.shape) if tensor.ndim == 2 else tensor.shape, device="meta")
    vars(not_a_matrix).update(vars(tensor))
    return bool(key.matches(not_a_matrix, name))


def validate_run_wrapper(host_validate: Callable[..., Any]) -> Callable[..., Any]:
    """From 0.21 the config objects validate too, and so must see the distributed Adam as well."""

    def validate_run(config: Any, *args: Any, **kwargs: Any) -> Any:
        if settings.is_selected(config):
            config = copy.copy(config)
            config.use_distributed_optimizer = config.overlap_param_gather or settings.is_layer_wise(config)
            config.optimizer, config.use_layer_wise_distributed_optimizer = "adam", False
        return host_validate(config, *args, **kwargs)

    return validate_run
