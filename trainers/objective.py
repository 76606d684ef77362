"""The base of our trainers: the MTP and balance losses, load balancing, master weights, and logging."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mla_moe.configuration.options import setting
from mla_moe.modeling.batch.sequences import Sequences
from mla_moe.modeling.objective import Objective
from mla_moe.modeling.parallel.layout import TrainingLayout
from mla_moe.trainers.balancing import BiasBalancingCallback, backbone_of, trained_routers
from mla_moe.trainers.fp8 import fp8_matmuls, prepare_for_fp8
from mla_moe.trainers.lora import hide_quantized_from_ddp, keeping_quantized
from mla_moe.trainers.non_finite import NonFiniteGuard
from mla_moe.trainers.parallel import ParallelTrainer
from mla_moe.trainers.precision import MasterWeights, keep_moments_in_bf16
from mla_moe.trainers.run_record import RunRecordTrainer


@dataclass
class ObjectiveArguments(TrainingLayout):
    """The settings that the trainers share. Those left at None come from the model's config.

    Args:
        mtp_loss_weight: The weight of the MTP loss.
        balance_loss_weight: The weight of the sequence-wise balance loss.
        bias_update_speed: The step of the routing bias.
        detach_mtp: Keep the MTP loss's gradient out of the trunk.
        fp8: Train with FP8 matmuls, fp32 weights and bf16 optimizer moments.
    """

    mtp_loss_weight: float | None = setting(None, "Weight of the MTP loss.")
    balance_loss_weight: float | None = setting(None, "Weight of the balance loss.")
    bias_update_speed: float | None = setting(None, "Step of the routing bias.")
    detach_mtp: bool | None = setting(None, "Keep MTP's gradient out of the trunk.")
    fp8: bool = setting(False, "Train with FP8 matmuls, fp32 weights and bf16 moments.")


def unlogged(term: Tensor) -> Tensor:
    """Zero, with the gradient of `term`. Added so, a term stays out of `loss`, which then compares with `eval_loss`."""
    return term - term.detach()


class ObjectiveTrainer(RunRecordTrainer, ParallelTrainer):
    """A mixin that goes before one of TRL's trainers in a class's bases."""

    def __init__(self, *, args: Any, peft_config: Any = None, **kwargs: Any) -> None:
        if args.ddp_find_unused_parameters is None:
            # Every parameter gets a gradient, but the added terms may lie outside the output that DDP would search.
            args.ddp_find_unused_parameters = False
        with keeping_quantized(args, peft_config, **kwargs):
            super().__init__(args=args, peft_config=peft_config, **kwargs)
        hide_quantized_from_ddp(self.model)
        self.fp8 = getattr(args, "fp8", False)
        if self.fp8:
            prepare_for_fp8(self.model, args)
        self.master_weights: MasterWeights | None = None
        self.guard = NonFiniteGuard()
        self.add_callback(self.guard)
        self._set_up_objective()

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        optimizer = super().create_optimizer(*args, **kwargs)
        inner = getattr(optimizer, "optimizer", optimizer)  # accelerate wraps it for a first run
        keeps_own_masters = self.is_deepspeed_enabled or self.is_fsdp_enabled
        if not keeps_own_masters and (self.master_weights is None or self.master_weights.optimizer is not inner):
            self.master_weights = MasterWeights(inner)
            if self.fp8:
                keep_moments_in_bf16(inner)
        return optimizer

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with fp8_matmuls(self.model) if self.fp8 else nullcontext():
            return super().train(*args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        loss = super().training_step(*args, **kwargs)
        self.guard.losses.append(loss)
        return loss

    def _set_up_objective(self) -> None:
        backbone = backbone_of(self.model)
        for name in inspect.get_annotations(ObjectiveArguments):
            if name != "fp8" and (value := getattr(self.args, name, None)) is not None:
                setattr(backbone.config, name, value)
        backbone.config.check()
        if getattr(self.args, "bias_update_speed", None) and not any(trained_routers(backbone)):
            raise ValueError(
                "bias_update_speed is set, but no router is being trained, so the saved result would lack the new "
                'biases. With LoRA, add "gate" to modules_to_save.'
            )
        self.balancing = self.pop_callback(BiasBalancingCallback) or BiasBalancingCallback()
        self.add_callback(self.balancing)

    @contextmanager
    def added_terms(self, labels: Tensor, step_targets: Tensor | int | None) -> Iterator[list[Tensor]]:
        """Yield a list that gets the MTP and balance losses' weighted sum, `unlogged`, from the block's training pass.

        TRL's own losses call the backbone directly, so these terms have to be taken from there.
        """
        backbone, head = backbone_of(self.model), self.model.get_output_embeddings()
        added: list[Tensor] = []

        def ask_for_routing(_: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            return args, kwargs | {"output_routing": torch.is_grad_enabled()}

        def take_terms(_: Any, args: Any, kwargs: dict[str, Any], trunk: Any) -> None:
            if torch.is_grad_enabled():
                input_ids = args[0] if args else kwargs["input_ids"]
                mask, positions = args[1:3] if args else (kwargs.get("attention_mask"), kwargs.get("position_ids"))
                sequences = Sequences(input_ids, mask, positions)
                objective = Objective(backbone, head, sequences, sequences.targets(labels, 1), step_targets)
                loss, terms = objective.added_terms(trunk, input_ids)
                self.record_terms(terms, summed=step_targets is not None)
                added.append(unlogged(loss))

        with (
            backbone.register_forward_pre_hook(ask_for_routing, with_kwargs=True),
            backbone.register_forward_hook(take_terms, with_kwargs=True),
        ):
            yield added

    def record_terms(self, terms: dict[str, Tensor], summed: bool) -> None:
        """Queue terms for TRL's log, which shows means. `summed` losses are shares of their step's, not means."""
        shares = self.current_gradient_accumulation_steps if summed else 1
        if summed and self.args.average_tokens_across_devices:
            shares *= self.accelerator.num_processes
        values = self.accelerator.reduce(torch.stack([term.detach() for term in terms.values()]), "mean").tolist()
        for name, value in zip(terms, values, strict=True):
            self.train_metrics[name].append(value if name.endswith("accuracy") else value * shares)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs and self.balancing.overload is not None:
            logs["expert_overload"] = self.balancing.overload
        if "loss" in logs and self.guard.skipped:
            logs["skipped_steps"] = self.guard.skipped
        super().log(logs, start_time)
