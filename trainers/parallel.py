"""The `Trainer` on a model that is spread over ranks. With data parallelism alone, it is left to DDP."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import is_peft_model, recursively_apply
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from mla_moe.modeling.heads import MlaMoeForCausalLM
from mla_moe.modeling.parallel import Layout, Part, distribute, loading_hollow, part_of
from mla_moe.modeling.parallel.adapter_files import load_adapter
from mla_moe.modeling.parallel.layout import TrainingLayout
from mla_moe.modeling.parallel.mesh import Mesh, all_gather
from mla_moe.modeling.parallel.parallelize import check_source
from mla_moe.trainers import sharded_optimizer
from mla_moe.trainers.compat.transformers_internals import TrainerSteps, creating_accelerator_with
from mla_moe.trainers.compat.trl_internals import adapting_on_meta

logger = logging.getLogger(__name__)

# These treat every number alike, so it does not matter how a weight is cut.
_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "sgd", "adagrad", "rmsprop")
_UNSUPPORTED = ("fsdp", "deepspeed", "parallelism_config", "fp16", "auto_find_batch_size", "torch_compile", "use_vllm")
# Up to this many weights, a parallelized model and its adapter start from the very ones that one process would draw.
LARGEST_BUILT_WHOLE = 2**30


def _is_drawn_in_shards(model: Any, peft_config: Any) -> bool:
    """Whether each rank initializes only its own shards of a new adapter."""
    return getattr(peft_config, "init_lora_weights", None) is True and model.num_parameters() > LARGEST_BUILT_WHOLE


def layout_of(args: Any) -> Layout:
    """TRL's own configs have none of the fields."""
    given: dict[str, Any] = {each.name: getattr(args, each.name, each.default) for each in fields(TrainingLayout)}
    return Layout(**given, timeout=args.ddp_timeout)


class _ParallelAccelerator(Accelerator):
    """Counts as one process all the ranks that share a batch, and spreads our models where it would wrap them."""

    def __init__(self, mesh: Mesh, **kwargs: Any) -> None:
        self.mesh = mesh
        super().__init__(**kwargs)

    @property
    def num_processes(self) -> int:
        return self.mesh.data.size()

    @property
    def process_index(self) -> int:
        return self.mesh.data.get_local_rank()

    def gather(self, tensor: Any) -> Any:
        return recursively_apply(lambda own: all_gather(torch.atleast_1d(own), self.mesh.data).flatten(0, 1), tensor)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        def reduced(own: Tensor) -> Tensor:
            total = all_gather(own, self.mesh.data).sum(0)
            return total / self.num_processes if reduction == "mean" else total

        return recursively_apply(reduced, tensor)

    @contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        """FSDP still reduce-scatters, so that no rank holds whole gradients. Only HSDP's all-reduce waits."""
        units = [module for module in model.modules() if isinstance(module, FSDPModule)]
        for unit in units:
            unit.set_requires_all_reduce(False, recurse=False)
        try:
            yield
        finally:
            for unit in units:
                unit.set_requires_all_reduce(True, recurse=False)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        if not any(isinstance(module, MlaMoeForCausalLM) for module in model.modules()):
            return super().prepare_model(model, device_placement, evaluation_mode)
        if part_of(model) is None:  # a reference model
            distribute(model, self.mesh.layout, self.device)
        return super().prepare_model(model, device_placement=False, evaluation_mode=True)


class ParallelTrainer(TrainerSteps):
    """`part` is this rank's part of the model, or None where every rank has all of it."""

    takes_model_parallelism = True  # tensor and pipeline

    def __init__(self, *, model: Any, args: Any, **kwargs: Any) -> None:
        self.layout = layout_of(args)
        self.part: Part | None = None
        is_asked_for = self.layout != Layout(timeout=args.ddp_timeout)
        if is_asked_for and isinstance(model, str):
            check_source(model, self.layout, args.world_size, args.model_init_kwargs or {})
        elif is_asked_for:
            self.layout.check(model.config, args.world_size)
        if self.layout.is_data_parallel:
            super().__init__(model=model, args=args, **kwargs)
            return
        self._check_arguments(args, kwargs)
        adapting = adapting_on_meta(self, _is_drawn_in_shards) if kwargs.get("peft_config") else nullcontext()
        with loading_hollow(), adapting:
            super().__init__(model=model, args=args, **kwargs)
        self._whole_groups = sharded_optimizer.names_by_group(self.model, self.get_decay_parameter_names(self.model))
        self.part = part_of(distribute(self.model, self.layout, args.device, in_fp32=getattr(args, "fp8", False)))

    def _check_arguments(self, args: Any, given: dict[str, Any]) -> None:
        layout, refused = self.layout, [name for name in _UNSUPPORTED if getattr(args, name, None)]
        refused += [name for name in ("model_init", "optimizer_cls_and_kwargs") if given.get(name)]
        refused += ["optimizers"] * any(given.get("optimizers", ()))
        refused += ["sync_ref_model"] * (layout.sharded_parallel > 1 and getattr(args, "sync_ref_model", False))
        if refused:
            raise ValueError(f"{refused[0]} cannot be combined with this parallel layout.")
        if args.optim not in _OPTIMIZERS:
            raise ValueError(f"Under a parallel layout, optim must be one of {', '.join(_OPTIMIZERS)}.")
        if not self.takes_model_parallelism and layout.tensor_parallel * layout.pipeline_parallel > 1:
            method = type(self).__name__.removesuffix("Trainer")
            raise ValueError(
                f"{method} takes data, sharded and expert parallelism, but no tensor or pipeline parallelism."
            )
        if layout.pipeline_parallel > 1 and (given.get("compute_metrics") or not args.average_tokens_across_devices):
            raise ValueError(
                "A pipeline builds no logits for compute_metrics, and needs average_tokens_across_devices."
            )
        if args.per_device_train_batch_size < (least := layout.micro_batches or layout.stages):
            logger.warning("The pipeline pads each batch to %d rows. Raise per_device_train_batch_size.", least)

    def create_accelerator_and_postprocess(self) -> None:
        if self.layout.is_data_parallel:
            return super().create_accelerator_and_postprocess()
        mesh = Mesh(self.layout, self.model.config, self.args.device)
        with creating_accelerator_with(partial(_ParallelAccelerator, mesh)):
            super().create_accelerator_and_postprocess()

    def move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        if self.layout.is_data_parallel:
            super().move_model_to_device(model, device)

    def get_total_train_batch_size(self, args: Any) -> int:
        return super().get_total_train_batch_size(args) // (self.layout.tensor_parallel * self.layout.pipeline_parallel)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        if self.part is None or self.optimizer is not None:
            return super().create_optimizer(*args, **kwargs)
        create = super().create_optimizer
        self._shards = sharded_optimizer.OptimizedShards(self.model, self.part, lambda: create(*args, **kwargs))
        self.pop_callback(sharded_optimizer.OptimizedShards)
        self.add_callback(self._shards)
        return self.optimizer

    def clip_grad_norm(self, model: nn.Module) -> Any:
        if self.part is None:
            return super().clip_grad_norm(model)
        return self._shards.finish_gradients(self.args.max_grad_norm)

    def get_grad_norm(self, model: nn.Module, grad_norm: Tensor | None = None) -> Any:
        if self.part is not None and grad_norm is None:  # so nothing was clipped
            grad_norm = self._shards.finish_gradients(torch.inf)
        return super().get_grad_norm(model, grad_norm)

    def prediction_step(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if self.layout.pipeline_parallel == 1:
            return super().prediction_step(model, inputs, *args, **kwargs)
        with torch.no_grad():
            return model(**self.prepare_inputs(inputs)).loss, None, None

    def write_model(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        if self.part is not None and not self.args.should_save:
            self.model.save_pretrained(output_dir or self.args.output_dir)  # every rank writes its share
        super().write_model(output_dir, state_dict)

    def load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if self.part is None:
            super().load_from_checkpoint(resume_from_checkpoint, model)
        elif is_peft_model(self.model):
            load_adapter(self.model, self.part, Path(resume_from_checkpoint))
        else:
            self.part.load(resume_from_checkpoint)

    def load_best_model(self) -> None:
        if self.part is None:
            super().load_best_model()
        else:
            ParallelTrainer.load_from_checkpoint(self, self.state.best_model_checkpoint)

    def save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self.part is None:
            super().save_optimizer_and_scheduler(output_dir)
            return
        self._shards.save(Path(output_dir))
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """The checkpoint may be of any layout, or of none."""
        folder = Path(checkpoint or "")
        is_whole, is_spread = (folder / OPTIMIZER_NAME).is_file(), (folder / sharded_optimizer.FOLDER).is_dir()
        if checkpoint is None or (self.part is None if is_whole else not is_spread):
            super().load_optimizer_and_scheduler(checkpoint)
            return
        if self.part is None:
            names, states = sharded_optimizer.names_of(self.model), sharded_optimizer.read_states(folder)
        elif is_whole:
            names, states = self._shards.names, self._shards.cut_states(folder / OPTIMIZER_NAME, self._whole_groups)
        else:
            names, states = self._shards.names, sharded_optimizer.read_states(folder, self._shards.shards)
        self.lr_scheduler.load_state_dict(torch.load(folder / SCHEDULER_NAME, weights_only=True))
        sharded_optimizer.restore(self.optimizer, names, states, self.lr_scheduler.get_last_lr())
