"""Varied text that a model writes itself. A fit on one kind of data alone would lose the model's other skills.

The model completes the opening words of a request, and then replies to that request.
"""

from collections.abc import Sequence
from itertools import cycle, islice
from typing import Any

import torch
from transformers.utils.logging import tqdm

_OPENINGS = (
    "Write a Python function that",
    "Solve this word problem step by step. A farmer",
    "Explain why",
    "Write a short story about",
    "What is the difference between",
    "Sarah has 24",
    "How do I",
    "Fix the bug in this code:\n```",
    "Translate into French: The",
    "A store sells",
    "Write an email to",
    "Give me a list of",
    "Write a JavaScript",
    "Find the value of x if",
    "I have been feeling",
    "Who was",
    "Return a JSON object with",
    "Tom earns $",
    "Erkläre mir, wie",
    "Write a poem about",
    "What would happen if",
    "Write a SQL query to",
    "A train travels",
    "Can you recommend",
    "¿Cuál es",
    "Summarize this text: In",
    "Implement a class in C++ that",
    "There are 36",
    "Compare the pros and cons of",
    "请解释",
    "My order number is 7",
    "Describe the",
)
_BATCH, _REQUEST_TOKENS = 96, 48
_MARK = "<<the request>>"


def own_requests(model: Any, tokenizer: Any, count: int) -> list[str]:
    """What users might ask of a chat model."""
    openings = list(islice(cycle(_OPENINGS), count))
    before = _chat(tokenizer, _MARK).partition(_MARK)[0]
    rows = _continued(model, tokenizer, [before + opening for opening in openings], _REQUEST_TOKENS)
    endings = tokenizer.batch_decode([new for _, new in rows], skip_special_tokens=True)
    return [opening + _whole_sentences(ending) for opening, ending in zip(openings, endings, strict=True)]


def own_text(model: Any, tokenizer: Any, count: int, new_tokens: int) -> list[list[int]]:
    """The ids of `count` chats, or of plain texts from a model with no chat template."""
    if tokenizer.chat_template:
        prompts = [_chat(tokenizer, request) for request in own_requests(model, tokenizer, count)]
    else:
        prompts = list(islice(cycle(_OPENINGS), count))
    return [prompt + new for prompt, new in _continued(model, tokenizer, prompts, new_tokens)]


def _chat(tokenizer: Any, request: str) -> str:
    chat = [{"role": "user", "content": request}]
    return tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)


def _whole_sentences(text: str) -> str:
    end = max(map(text.rfind, ".?!。？"))  # noqa: RUF001
    return text[: end + 1] or text


def _continued(
    model: Any, tokenizer: Any, prompts: Sequence[str], new_tokens: int
) -> list[tuple[list[int], list[int]]]:
    """Each prompt's ids, and those of a sampled continuation, up to and with the token that ends it."""
    ends = model.generation_config.eos_token_id or tokenizer.eos_token_id or 0
    ends = ends if isinstance(ends, list) else [ends]
    sampling = {"do_sample": True, "temperature": 0.8, "top_k": 50, "eos_token_id": ends, "pad_token_id": ends[0]}
    rows = []
    for start in tqdm(range(0, len(prompts), _BATCH), desc="The model's own text", unit="batch"):
        batch = tokenizer(prompts[start : start + _BATCH], add_special_tokens=not tokenizer.chat_template).input_ids
        width = max(map(len, batch))
        ids = torch.tensor([[ends[0]] * (width - len(row)) + row for row in batch], device=model.device)
        mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in batch], device=model.device)
        written = model.generate(ids, attention_mask=mask, max_new_tokens=new_tokens, **sampling)[:, width:].tolist()
        for prompt, new in zip(batch, written, strict=True):
            length = next((index + 1 for index, token in enumerate(new) if token in ends), len(new))
            rows.append((prompt, new[:length]))
    return rows
