"""Supervised fine-tuning on the whole objective: next token, MTP and balance."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import trl
from torch import Tensor, nn

from mla_moe.modeling.sequences import IGNORED, Sequences
from mla_moe.trainers.objective import ObjectiveArguments, ObjectiveTrainer

# The model's names for its terms, and the log's.
_LOGGED = {
    "cross_entropy": "cross_entropy",
    "accuracy": "mean_token_accuracy",
    "mtp_loss": "mtp_loss",
    "mtp_accuracy": "mtp_accuracy",
    "balance_loss": "balance_loss",
}


@dataclass
class SFTConfig(ObjectiveArguments, trl.SFTConfig):
    """TRL's `SFTConfig`, with `mtp_loss_weight`, `balance_loss_weight`, `bias_update_speed` and `detach_mtp`."""


class SFTTrainer(ObjectiveTrainer, trl.SFTTrainer):
    """TRL's `SFTTrainer`, which also trains the MTP modules and balances the experts."""

    @functools.wraps(trl.SFTTrainer.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._set_up_objective()

    def _get_num_items_in_batch(self, batch_samples: list[dict[str, Any]], device: torch.device) -> Any:
        """Count as the objective does: a label after padding, or at a document's start, is no target."""

        def with_targets(batch: dict[str, Any]) -> dict[str, Any]:
            if "labels" not in batch:
                return batch
            sequences = Sequences(batch["labels"], batch.get("attention_mask"), batch.get("position_ids"))
            return {"shift_labels": sequences.targets(batch["labels"], 1), **batch}

        return super()._get_num_items_in_batch([with_targets(batch) for batch in batch_samples], device)

    def _padding_mask(self, inputs: dict[str, Any]) -> Tensor:
        """TRL pads packed rows with no mask, as one more document that has only padding and no label."""
        numbers = Sequences(inputs["input_ids"], None, inputs.get("position_ids")).numbers
        content = (inputs["labels"] != IGNORED) | (inputs["input_ids"] != self._tokenizer.pad_token_id)
        return torch.isin(numbers, numbers[content]).long()

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | None = None,
    ) -> Any:
        if not model.training or return_outputs:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        if "attention_mask" not in inputs:
            inputs["attention_mask"] = self._padding_mask(inputs)
        # Each rank's loss is its share of the step's, but their gradients get averaged.
        shared = num_items_in_batch is not None and self.args.average_tokens_across_devices
        ranks = self.accelerator.num_processes if shared else 1
        if self.args.loss_type != "nll" or self.compute_loss_func or self.label_smoother or self.aux_loss_enabled:
            with self._added_terms(inputs["labels"], num_items_in_batch) as added:
                return super().compute_loss(model, inputs, False, num_items_in_batch) + sum(added) * ranks

        outputs = model(**inputs, use_cache=False, logits_to_keep=1, num_items_in_batch=num_items_in_batch)
        terms = {logged: outputs[name] for name, logged in _LOGGED.items() if name in outputs}
        self._record(terms, summed=num_items_in_batch is not None)
        self._total_train_tokens += self.accelerator.reduce(inputs["attention_mask"].sum(), "sum").item()
        self._metrics["train"]["num_tokens"] = [self._total_train_tokens]
        return outputs.loss * ranks
