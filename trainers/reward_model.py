"""Training a reward model on preference pairs (§5.2.1): the trunk, with one score in place of the vocabulary."""

import logging
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import trl
from safetensors import safe_open

from mla_moe.configuration.options import setting
from mla_moe.tokenization import ChatEncoder
from mla_moe.trainers.arguments import context_length, resolve_arguments, with_settings
from mla_moe.trainers.balancing import backbone_of
from mla_moe.trainers.chats import choose_template, holds_chats, prompt_turns, template_inputs, tokenized, turns_of
from mla_moe.trainers.compat.trl_internals import RewardSteps, SingleBosTokenizer
from mla_moe.trainers.objective import ObjectiveTrainer

logger = logging.getLogger(__name__)


@dataclass
class RewardConfig(trl.RewardConfig):
    """TRL's `RewardConfig`. It has no MTP or balance loss, since those belong to next-token targets.

    Args:
        bias_update_speed: The step of the routing bias. By default, the model config's.
        max_length: Tokens above which a pair is dropped. By default, the model's context length.
    """

    bias_update_speed: float | None = setting(None, "Step of the routing bias.")
    max_length: int | None = setting(None, "Tokens above which a pair is dropped. Unset, the model's context.")


def _encode_pair(encoder: ChatEncoder, record: dict[str, Any]) -> dict[str, list[int]]:
    ids = {}
    for name in ("chosen", "rejected"):
        if not (turns := turns_of(record.get(name), "assistant")):
            raise ValueError(f"it has no {name}.")
        chat = encoder(prompt_turns(record, name) + turns, *template_inputs(record))
        ids[f"{name}_ids"] = encoder.control.encode(chat.text)
    return ids


def _holds_layer(checkpoint: str, index: int) -> bool:
    files = Path(checkpoint).glob("*.safetensors")
    return any(f".layers.{index}." in name for file in files for name in safe_open(file, "pt").keys())  # noqa: SIM118


def _drop_extra_layers(model: Any, optimizer: Any, saved: dict[str, Any]) -> None:
    """Remove the layers after the model's last from an optimizer's saved state, which knows weights by position."""
    backbone = backbone_of(model)
    earlier = {*backbone.embed_tokens.parameters(), *backbone.layers.parameters()}
    saved["param_groups"] = [dict(group) for group in saved["param_groups"]]
    for group, stored in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        start, extra = len(earlier.intersection(group["params"])), len(stored["params"]) - len(group["params"])
        stored["params"] = stored["params"][:start] + stored["params"][start + max(extra, 0) :]
    kept = {index for group in saved["param_groups"] for index in group["params"]}
    saved["state"] = {index: state for index, state in saved["state"].items() if index in kept}


class RewardTrainer(ObjectiveTrainer, RewardSteps):
    """TRL's `RewardTrainer`, with load balancing, fp32 master weights, and the skipping of non-finite steps.

    Args:
        model: A model, or the folder or hub id of a model or an adapter.
        args: A `RewardConfig`, TRL's config of that name, or plain `TrainingArguments`.
        processing_class: The tokenizer. By default, the model's own.
        peft_config: A PEFT config. LoRA with no targets adapts every projection and expert, but not the routers.
        **named: The other arguments of `trl.RewardTrainer`, whose order also holds for positional ones.
    """

    def __init__(self, *positional: Any, **named: Any) -> None:
        arguments = resolve_arguments(trl.RewardTrainer, RewardConfig, positional, named)
        self._context_length = context_length(arguments["model"], arguments["args"])
        choose_template(arguments)
        super().__init__(**arguments)

    def prepare_dataset(self, dataset: Any, processing_class: Any, args: Any, dataset_name: str) -> Any:
        if holds_chats(dataset):
            dataset = tokenized(dataset, partial(_encode_pair, ChatEncoder(processing_class)), args, dataset_name)
        if args.max_length is None:
            args = with_settings(args, max_length=self._context_length)
        prepared = super().prepare_dataset(dataset, SingleBosTokenizer(processing_class), args, dataset_name)
        if isinstance(prepared, datasets.Dataset):
            if not len(prepared):
                raise ValueError(f"The data set has no pair that fits in max_length={args.max_length}.")
            if dropped := len(dataset) - len(prepared):
                message = "%d of %d pairs are longer than max_length=%d, and are dropped."
                logger.warning(message, dropped, len(dataset), args.max_length)
        return prepared

    def load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """An earlier release's classifier had MTP modules, which played no part in its scores."""
        if not (checkpoint and _holds_layer(checkpoint, len(backbone_of(self.model).layers))):
            return super().load_optimizer_and_scheduler(checkpoint)
        optimizer: Any = getattr(self.optimizer, "optimizer", self.optimizer)  # inside accelerate's wrapper
        # First, since the hook of the master weights swaps the parameters.
        with optimizer.register_load_state_dict_pre_hook(partial(_drop_extra_layers, self.model), prepend=True):
            super().load_optimizer_and_scheduler(checkpoint)
