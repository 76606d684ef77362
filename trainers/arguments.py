"""A call to one of TRL's trainers, which ours look at before they pass it on."""

import inspect
from typing import Any

from mla_moe.tokenization import load_tokenizer


def by_name(trainer: type, positional: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
    return dict(inspect.signature(trainer).bind(*positional, **named).arguments)


def tokenizer_of(arguments: dict[str, Any]) -> Any:
    """The given tokenizer, or else the model's own."""
    if (given := arguments.get("processing_class")) is not None:
        return given
    model, options = arguments["model"], arguments["args"].model_init_kwargs or {}
    if not (source := model if isinstance(model, str) else model.config.name_or_path):
        raise ValueError("The model was not loaded from a folder or the Hub, so pass a processing_class.")
    return load_tokenizer(source, **{name: options[name] for name in ("revision", "token") if name in options})
