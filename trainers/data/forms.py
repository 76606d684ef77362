"""From the shapes in which people keep their data to TRL's forms. Each function takes what it uses out of its row."""

import json
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from typing import Any, NamedTuple

from mla_moe.trainers.data.formats import Row, is_blank

Turns = list[Row]

_PROMPT = ("prompt", "instruction", "question", "problem", "input")
_COMPLETION = ("completion", "output", "response")
_REFERENCE = ("solution", "answer")
_MESSAGES = ("messages", "conversations", "conversation")
_TEMPLATE = ("tools", "chat_template_kwargs")
TOKEN_COLUMNS = ("input_ids", "labels", "completion_mask", "assistant_masks", "seq_lengths")
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant", "observation": "tool"}


def named(row: Row, columns: Mapping[str, str] = {}) -> Row:
    """The row with its names in lower case, and with `columns` renamed. They map our names to the row's."""
    folded = {name.strip().lower(): value for name, value in row.items()}
    if len(folded) < len(row):
        raise ValueError(f"two of the names {list(row)} differ only in letter case or spaces.")
    if not columns:
        return folded
    theirs = {ours.lower(): name.strip().lower() for ours, name in columns.items()}
    kept = {name: value for name, value in folded.items() if name not in (*theirs, *theirs.values())}
    return kept | {ours: folded[name] for ours, name in theirs.items() if name in folded}


def _take(row: Row, *names: str) -> tuple[str, Any]:
    for name in names:
        if row.get(name) is not None:
            return name, row.pop(name)
    raise ValueError(f"this record has no {next((name for name in names if name in row), names[0])}.")


def text(name: str, value: Any) -> str:
    if not isinstance(value, str | int | float):
        raise ValueError(f"its {name} must be text, not {value!r:.60}.")
    written = json.dumps(value) if isinstance(value, bool) else str(value)
    written.encode()  # half of an escaped emoji would fail in the tokenizer, with no line to show
    return written


def _turn(role: str, content: Any) -> Row:
    return {"role": role, "content": text("content", content)}


def _given_turn(given: Any) -> Row:
    if not isinstance(given, dict):
        raise ValueError(f"a turn must have a role and a content, but one is {given!r:.60}.")
    # Parquet gives every turn the keys of all the others.
    turn = {name: value for name, value in named(given).items() if value is not None}
    role = str(_take(turn, "role", "from")[1]).strip().lower()
    if role not in _ROLES:
        nearest = "".join(f" Did you mean {each}?" for each in get_close_matches(role, _ROLES, 1))
        raise ValueError(f"the role {role!r} is none of {', '.join(_ROLES)}.{nearest}")
    content = turn.pop("content", "") if "tool_calls" in turn else _take(turn, "content", "value")[1]
    content = content if isinstance(content, list) else text("content", content)
    return {"role": _ROLES[role], "content": content} | dict(sorted(turn.items()))


def _turns(name: str, value: Any) -> Turns:
    if isinstance(value, str):  # a table's cell
        try:
            value = json.loads(value)
        except json.JSONDecodeError as error:
            raise ValueError(f"its {name} must be a list of turns, and is not valid JSON: {error}.") from None
    if not value:
        raise ValueError(f"its {name} has no turn.")
    return list(map(_given_turn, value if isinstance(value, list) else [value]))


def _after_system(row: Row, turns: Turns) -> Turns:
    if turns[0]["role"] == "system" or is_blank(system := row.pop("system", None)):
        return turns
    return [_turn("system", system), *turns]


def _prompt(row: Row) -> str | Turns:
    """Only a column named `prompt` stays plain text. An instruction or a question is a user's turn."""
    name, value = _take(row, *_PROMPT, *_MESSAGES)
    if name in _MESSAGES or isinstance(value, list | dict):
        return _after_system(row, _turns(name, value))
    if name == "prompt":
        return text(name, value)
    parts = {name: value} | {more: row.pop(more, None) for more in ("input", "context") if more != name}
    asked = "\n\n".join(text(*part) for part in parts.items() if not is_blank(part[1]))
    history = row.pop("history", None) or ()
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise ValueError(f"its history must be a list of pairs, not {history!r:.60}.")
    earlier = [_turn(*turn) for pair in history for turn in zip(("user", "assistant"), pair, strict=True)]
    return _after_system(row, [*earlier, _turn("user", asked)])


def _exchange(prompt: str | Turns, replies: dict[str, tuple[str, Any]]) -> Row:
    """All as text, or all as turns if any is."""
    if isinstance(prompt, str) and not any(isinstance(value, list | dict) for _, value in replies.values()):
        return {"prompt": prompt} | {name: text(*reply) for name, reply in replies.items()}
    record = {"prompt": [_turn("user", prompt)] if isinstance(prompt, str) else prompt}
    for name, (column, value) in replies.items():
        record[name] = _turns(column, value) if isinstance(value, list | dict) else [_turn("assistant", value)]
    return record


def _chat(row: Row) -> Row:
    return {"messages": _after_system(row, _turns(*_take(row, *_MESSAGES)))}


def _example(row: Row) -> Row:
    return _exchange(_prompt(row), {"completion": _take(row, *_COMPLETION, *_REFERENCE)})


def _pair(row: Row) -> Row:
    replies = {name: _take(row, name) for name in ("chosen", "rejected")}
    chosen = replies["chosen"][1]
    is_whole = isinstance(chosen, list) and _turns("chosen", chosen)[0]["role"] != "assistant"
    if not is_whole and row.keys() & {*_PROMPT, *_MESSAGES}:
        return _exchange(_prompt(row), replies)
    return {name: reply for name, reply in _exchange("", replies).items() if name != "prompt"}


def _problem(row: Row) -> Row:
    """A conversation's last reply is no part of its prompt. Distillation trains on the reply that a problem has."""
    is_chat, prompt = all(row.get(name) is None for name in _PROMPT), _prompt(row)
    if is_chat and isinstance(prompt, list) and len(prompt) > 1 and prompt[-1]["role"] == "assistant":
        return {"prompt": prompt[:-1], "completion": prompt[-1:]}
    if any(row.get(name) is not None for name in _COMPLETION):
        return _exchange(prompt, {"completion": _take(row, *_COMPLETION)})
    return {"prompt": prompt}


def _document(row: Row) -> Row:
    return {"text": text(*_take(row, "text"))}


def _tokens(row: Row) -> Row:
    record = {name: _take(row, name)[1] for name in TOKEN_COLUMNS if name in row or name == "input_ids"}
    for name, ids in record.items():
        if not isinstance(ids, list) or not {*map(type, ids)} <= {int}:
            raise ValueError(f"its {name} must be a list of whole numbers, not {ids!r:.60}.")
    return record


class Form(NamedTuple):
    title: str
    needs: tuple[tuple[str, ...], ...]  # a column from each
    read: Callable[[Row], Row]
    optional: tuple[str, ...] = ()

    def fits(self, names: Any) -> bool:
        return all(any(name in names for name in choice) for choice in self.needs)


_CHAT = Form("messages", (_MESSAGES,), _chat, _TEMPLATE)
_EXAMPLE = Form("prompt and completion", (_PROMPT, _COMPLETION + _REFERENCE), _example, _TEMPLATE)
_PAIR = Form("chosen and rejected", (("chosen",), ("rejected",)), _pair, (*_TEMPLATE, "margin"))
_PROBLEM = Form("prompt", (_PROMPT + _MESSAGES,), _problem)
_TOKENS = Form("input_ids", (("input_ids",),), _tokens)
DOCUMENT = Form("text", (("text",),), _document)

# For each trainer, the forms that it takes. The first that fits is used.
FORMS = {
    "sft": (_TOKENS, _CHAT, _EXAMPLE, DOCUMENT),
    "reward": (_PAIR,),
    "grpo": (_PROBLEM,),
    None: (_PAIR, _TOKENS, _CHAT, _EXAMPLE, DOCUMENT, _PROBLEM),
}
REWARDS_READ = (*_REFERENCE, "tests")
