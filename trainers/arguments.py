"""Fills in the defaults of a trainer's arguments before they go to TRL."""

import copy
import inspect
from dataclasses import fields, is_dataclass
from typing import Any

import trl
from transformers import TrainingArguments

from mla_moe.loading import ModelSource


def resolve_arguments(
    trainer: type, config_class: type, positional: tuple[Any, ...], named: dict[str, Any]
) -> dict[str, Any]:
    """Bind a call of `trainer` by name. Supply a missing config or tokenizer, and load an adapter."""
    arguments = dict(inspect.signature(trainer).bind(*positional, **named).arguments)
    args = arguments["args"] = _as_config(arguments.get("args") or config_class(), config_class)
    given = arguments["model"]
    source = model_source(given, args) if isinstance(given, str) else None
    if source and source.is_adapter:
        if arguments.get("peft_config") is not None:
            raise ValueError(f"{given} is an adapter, and training goes on with it. Leave out the LoRA settings.")
        arguments["model"] = source.classifier() if trainer is trl.RewardTrainer else source.model(trainable=True)
    if arguments.get("processing_class") is None:
        if not (source or given.config.name_or_path):
            raise ValueError("The model was not loaded from a folder or the Hub, so pass a processing_class.")
        tokenizer = (source or model_source(given.config.name_or_path, args)).tokenizer()
        arguments["processing_class"] = tokenizer
        if hasattr(args, "num_generations"):  # as TRL sets them for rollouts
            tokenizer.padding_side = tokenizer.truncation_side = "left"
    return arguments


def _as_config(args: Any, config_class: Any) -> Any:
    """Our config and TRL's of the same name stay as they are. Plain `TrainingArguments` become ours."""
    if isinstance(args, getattr(trl, config_class.__name__)):
        return args
    settings = {each.name: getattr(args, each.name) for each in fields(args) if each.init} if is_dataclass(args) else {}
    if not isinstance(args, TrainingArguments) or settings.keys() - {each.name for each in fields(config_class)}:
        raise TypeError(f"args must be {config_class.__name__} or TrainingArguments, not {type(args).__name__}.")
    settings["remove_unused_columns"] &= config_class.remove_unused_columns  # GRPO's rewards read the other columns
    return config_class(**settings)


def model_source(name: str, args: Any) -> ModelSource:
    """The model or adapter of this name, to be loaded as a trainer's `args` say."""
    return ModelSource(name, **{"trust_remote_code": args.trust_remote_code} | (args.model_init_kwargs or {}))


def context_length(model: Any, args: Any) -> int:
    """The maximum sequence length of `model`, which is a loaded model, or the name of a model or an adapter."""
    return (model_source(model, args) if isinstance(model, str) else model).config.max_position_embeddings


def with_settings(args: Any, **settings: Any) -> Any:
    """A copy of `args` with these settings. `dataclasses.replace` would set up the devices again."""
    vars(changed := copy.copy(args)).update(settings)
    return changed
