"""Conversational data sets, for all trainers: choosing the chat template, and tokenizing."""

import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

import datasets

from mla_moe.tokenization import Conversation, use_deepseek_chat
from mla_moe.tokenization.deepseek import has_deepseek_roles, template_for_tools
from mla_moe.tokenization.dialects import LostInTemplate
from mla_moe.tokenization.turns import from_json, standard_tools, standard_turns, uses_tools
from mla_moe.trainers.data.arrow import without_filler
from mla_moe.trainers.data.rows import Row

logger = logging.getLogger(__name__)

TURN_COLUMNS = ("messages", "conversations", "prompt", "completion", "chosen", "rejected")
_STREAMED_RECORDS_SEEN = 1000


def is_turns(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def holds_chats(dataset: Any) -> bool:
    """Whether the data set is conversational, and not tokenized yet."""
    record: Row = next(iter(dataset), {})
    is_tokenized = record.keys() & {"input_ids", "chosen_ids", "chosen_input_ids"}
    return not is_tokenized and any(is_turns(record.get(name)) for name in TURN_COLUMNS)


def turns_of(value: Any, role: str) -> Conversation:
    """A column's value as a list of messages. Plain text becomes one message of `role`."""
    return standard_turns([{"role": role, "content": value}] if isinstance(value, str) else value or ())


def prompt_turns(record: Row, column: str) -> Conversation:
    """The turns before the reply in `column`. Beside a whole conversation, text in `prompt` only repeats it."""
    is_whole = any(turn["role"] != "assistant" for turn in turns_of(record.get(column), "assistant")[:1])
    return [] if is_whole and isinstance(record.get("prompt"), str) else turns_of(record.get("prompt"), "user")


def template_inputs(record: Row) -> tuple[Any, Row]:
    """The record's tools, and its variables for the template."""
    return record.get("tools"), from_json("chat_template_kwargs", record.get("chat_template_kwargs") or {})


def _data_sets(arguments: dict[str, Any]) -> Iterator[Any]:
    for given in (arguments.get("train_dataset"), arguments.get("eval_dataset")):
        yield from given.values() if isinstance(given, dict) else [] if given is None else [given]


def _has_tool_use(dataset: Any) -> bool:
    is_stream = isinstance(dataset, datasets.IterableDataset)
    for record in islice(dataset, _STREAMED_RECORDS_SEEN if is_stream else None):
        turns = [turn for name in TURN_COLUMNS if is_turns(record.get(name)) for turn in record[name]]
        with suppress(ValueError):  # which comes again, with the record's number, when it is encoded
            if uses_tools(standard_turns(turns), standard_tools(record.get("tools"))):
                return True
    return False


def choose_template(arguments: dict[str, Any]) -> None:
    """Gives a trainer's tokenizer our template, where that is asked for or the records need it. It is saved too."""
    tokenizer, args = arguments["processing_class"], arguments["args"]
    if getattr(args, "deepseek_chat", False):
        use_deepseek_chat(tokenizer)
        return
    if getattr(args, "chat_template_path", None) or arguments.get("formatting_func"):
        return
    if not (chats := list(filter(holds_chats, _data_sets(arguments)))):
        return
    if not tokenizer.chat_template:
        if not has_deepseek_roles(tokenizer):
            raise ValueError(
                f"The records are chats, and the model has no chat template. {remedy(args)}, or give plain text in "
                "a prompt column."
            )
        use_deepseek_chat(tokenizer)
    elif (template := template_for_tools(tokenizer)) and any(map(_has_tool_use, chats)):
        logger.warning("The model's chat template leaves out tools, so ours replaces it. Other chats keep their text.")
        use_deepseek_chat(tokenizer)
        tokenizer.chat_template = template


def remedy(args: Any) -> str:
    if hasattr(args, "chat_template_path"):
        return "Name a suitable one with chat_template_path"
    return "Put a suitable one in the model's chat_template.jinja"


def record_fault(error: ValueError, record: str, advice: str) -> ValueError:
    return ValueError(f"{record}: {error}" + f" {advice}." * isinstance(error, LostInTemplate))


def _encoded(encode: Callable[[Row], Row], features: Any, name: str, advice: str, record: Row, index: int) -> Row:
    try:
        return encode(without_filler(dict(record), features))
    except ValueError as error:
        raise record_fault(error, f"Record {index + 1} of the {name} data", advice) from None


def tokenized(dataset: Any, encode: Callable[[Row], Row], args: Any, name: str) -> Any:
    """The data set with the columns that `encode` gives for each record."""
    # No closure, which `datasets` could not hash for its cache.
    encoded = partial(_encoded, encode, dataset.features, name, remedy(args))
    if not isinstance(dataset, datasets.Dataset):
        return dataset.map(encoded, with_indices=True)
    with args.main_process_first(desc="tokenizing"):  # the other ranks then find it in the cache
        return dataset.map(encoded, with_indices=True, num_proc=args.dataset_num_proc, desc=f"Tokenizing {name} data")
