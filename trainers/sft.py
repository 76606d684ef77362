"""Supervised fine-tuning on the whole objective: next token, MTP and balance."""

import logging
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import datasets
import numpy as np
import pyarrow.compute
import torch
import trl
from accelerate.utils import is_peft_model
from torch import Tensor, nn

from mla_moe.configuration.options import setting
from mla_moe.modeling.batch.sequences import IGNORED, Sequences
from mla_moe.modeling.losses import frozen_parameters
from mla_moe.trainers.arguments import context_length, resolve_arguments, with_settings
from mla_moe.trainers.balancing import backbone_of
from mla_moe.trainers.chats import choose_template, tokenized
from mla_moe.trainers.compat.trl_internals import SFTSteps, SingleBosTokenizer, count_train_tokens
from mla_moe.trainers.objective import ObjectiveArguments, ObjectiveTrainer, unlogged
from mla_moe.trainers.sft_labels import record_encoder

logger = logging.getLogger(__name__)

# The model's names for its terms, and the log's.
_LOGGED = {
    "cross_entropy": "cross_entropy",
    "accuracy": "mean_token_accuracy",
    "mtp_loss": "mtp_loss",
    "mtp_accuracy": "mtp_accuracy",
    "balance_loss": "balance_loss",
    "indexer_loss": "indexer_loss",
}

_SHORTEST_PACKED_ROW = 1024  # TRL's default length


@dataclass
class SFTConfig(ObjectiveArguments, trl.SFTConfig):
    """TRL's `SFTConfig`, with the settings of `ObjectiveArguments` and of a parallel layout.

    Args:
        max_length: Tokens after which a record is truncated. By default, the model's context length.
        mtp_only: Train only the MTP modules, on the model's own predictions. Adds one if there is none.
        deepseek_chat: Replace the chat template with ours, which shows tools and marks assistant turns.
    """

    max_length: int | None = setting(None, "Tokens after which a record is cut. Unset, the model's context.")
    mtp_only: bool = setting(
        False, "Train only the MTP modules, on the model's own predictions. Adds one if there is none."
    )
    deepseek_chat: bool = setting(
        False, "Replace the chat template with ours, which shows tools and marks assistant turns."
    )


def _has_target(example: dict[str, Any]) -> bool:
    starts = set(accumulate(example.get("seq_lengths", []), initial=0))  # nothing predicts a document's first token
    labels = example.get("labels", example["input_ids"])
    return any(label != IGNORED and place not in starts for place, label in enumerate(labels))


def _report_cuts(lengths: np.ndarray, dropped: int, max_length: int) -> None:
    if cut := int((lengths > max_length).sum()):
        message = "%d of %d records are cut to max_length=%d. The longest has %d tokens."
        logger.warning(message, cut, len(lengths), max_length, lengths.max())
    if dropped:
        logger.warning("%d of %d records have no target within max_length, and are dropped.", dropped, len(lengths))


class SFTTrainer(ObjectiveTrainer, SFTSteps):
    """TRL's `SFTTrainer`, which also trains the MTP modules and balances the experts.

    Args:
        model: A model, or the folder or hub id of a model or an adapter.
        args: An `SFTConfig`, TRL's config of that name, or plain `TrainingArguments`.
        processing_class: The tokenizer. By default, the model's own.
        peft_config: A PEFT config. LoRA with no targets adapts every projection and expert, but not the routers.
        **named: The other arguments of `trl.SFTTrainer`, whose order also holds for positional ones.
    """

    def __init__(self, *positional: Any, **named: Any) -> None:
        arguments = resolve_arguments(trl.SFTTrainer, SFTConfig, positional, named)
        self.mtp_only = getattr(arguments["args"], "mtp_only", False)
        self._context_length = context_length(arguments["model"], arguments["args"])
        choose_template(arguments)
        super().__init__(**arguments)
        if self.layout.pipeline_parallel > 1 and (self.mtp_only or self._has_own_loss()):
            raise ValueError("A pipeline trains on the objective itself: it takes no mtp_only and no other loss.")
        if self.mtp_only:
            backbone = backbone_of(self.model)
            if is_peft_model(self.model) or self._has_own_loss() or not backbone.config.mtp_loss_weight:
                raise ValueError(
                    "mtp_only trains the MTP modules whole: it takes no adapter, other loss or zero weight."
                )
            if not backbone.config.num_nextn_predict_layers:
                if self.part is not None:
                    raise ValueError("Under a parallel layout, mtp_only needs a model that has an MTP module.")
                backbone.add_mtp_module()

    def prepare_dataset(
        self, dataset: Any, processing_class: Any, args: Any, packing: bool, formatting_func: Any, dataset_name: str
    ) -> Any:
        """TRL would cut and drop records without a word. So they are first only tokenized, and then counted."""
        prepare = super().prepare_dataset
        is_transformed = isinstance(dataset, datasets.Dataset) and dataset.format["type"] == "custom"  # TRL refuses it
        if not (formatting_func or is_transformed) and (
            encode := record_encoder(self, processing_class, args, dataset)
        ):
            dataset = tokenized(dataset, encode, args, dataset_name)
        processing_class = SingleBosTokenizer(processing_class)
        limit = self._context_length if args.max_length is None else args.max_length
        if not isinstance(dataset, datasets.Dataset):
            args = with_settings(args, max_length=limit)
            return prepare(dataset, processing_class, args, packing, formatting_func, dataset_name)
        uncut = with_settings(args, max_length=None, shuffle_dataset=False)
        whole = prepare(dataset, processing_class, uncut, False, formatting_func, dataset_name)
        lengths = pyarrow.compute.list_value_length(whole.with_format("arrow")[:]["input_ids"]).to_numpy()
        if packing and args.max_length is None:  # rows of the whole context may not fit in memory
            limit = min(limit, int(lengths.max(initial=_SHORTEST_PACKED_ROW)))
        prepared = prepare(whole, processing_class, with_settings(args, max_length=limit), packing, None, dataset_name)
        if not any(map(_has_target, prepared)):
            raise ValueError(f"The data set has no targets left after masking, and truncation to max_length={limit}.")
        if not packing or args.packing_strategy == "bfd":
            _report_cuts(lengths, 0 if packing else len(whole) - len(prepared), limit)
        return prepared

    def train(self, *args: Any, **kwargs: Any) -> Any:
        mtp = set(backbone_of(self.model).mtp_parameters())
        trunk = [parameter for parameter in self.model.parameters() if parameter.requires_grad and parameter not in mtp]
        with frozen_parameters(trunk if self.mtp_only else []):
            return super().train(*args, **kwargs)

    def _has_own_loss(self) -> bool:
        """Whether the user chose another main loss than cross-entropy, which TRL then computes."""
        return bool(
            self.args.loss_type != "nll" or self.compute_loss_func or self.label_smoother or self.aux_loss_enabled
        )

    def get_num_items_in_batch(self, batch_samples: list[dict[str, Any]], device: torch.device) -> Any:
        """Count as the objective does: a label after padding, or at a document's start, is no target."""

        def with_targets(batch: dict[str, Any]) -> dict[str, Any]:
            if "labels" not in batch:
                return batch
            sequences = Sequences(batch["labels"], batch.get("attention_mask"), batch.get("position_ids"))
            return {"shift_labels": sequences.targets(batch["labels"], 1), **batch}

        return super().get_num_items_in_batch([with_targets(batch) for batch in batch_samples], device)

    def _padding_mask(self, inputs: dict[str, Any]) -> Tensor:
        """TRL pads packed rows with no mask, as one more document that has only padding and no label."""
        numbers = Sequences(inputs["input_ids"], None, inputs.get("position_ids")).numbers
        content = (inputs["labels"] != IGNORED) | (inputs["input_ids"] != self.processing_class.pad_token_id)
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
        if self._has_own_loss():
            with self.added_terms(inputs["labels"], num_items_in_batch) as added:
                return super().compute_loss(model, inputs, False, num_items_in_batch) + sum(added) * ranks

        options = {"use_cache": False, "logits_to_keep": slice(0), "mtp_only": self.mtp_only}
        outputs = model(**inputs, **options, num_items_in_batch=num_items_in_batch)
        terms = {logged: outputs[name] for name, logged in _LOGGED.items() if name in outputs}
        self.record_terms(terms, summed=num_items_in_batch is not None)
        count_train_tokens(self, self.accelerator.reduce(inputs["attention_mask"].sum(), "sum").item())
        return (outputs.loss if self.mtp_only else outputs.cross_entropy.detach() + unlogged(outputs.loss)) * ranks
