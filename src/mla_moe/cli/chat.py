"""`mla-moe chat`: replies stream, and each turn reuses the cache of the turns before."""

import sys
from collections.abc import Iterator
from itertools import takewhile

import torch
from transformers import DynamicCache, TextStreamer

from mla_moe.loading import ModelSource
from mla_moe.tokenization import ChatEncoder, Conversation


def _user_messages() -> Iterator[str]:
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if line.strip():
            yield line


def run(model: str, system: str | None, max_new_tokens: int, dtype: str) -> None:
    source = ModelSource(model, dtype=dtype, device_map="auto" if torch.cuda.is_available() else None)
    tokenizer = source.tokenizer()
    if not tokenizer.chat_template:
        raise ValueError(f"{model} has no chat template, so it is not a chat model.")
    network = source.model()
    keeps_cache = not (source.is_adapter and network.active_peft_config.is_prompt_learning)  # PEFT makes its own
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)

    conversation: Conversation = [] if system is None else [{"role": "system", "content": system}]
    encoder = ChatEncoder(tokenizer, live=True)
    cache = DynamicCache()
    cached_ids: list[int] = []
    for message in _user_messages():
        conversation.append({"role": "user", "content": message})
        prompt = encoder.prompts([conversation]).to(network.device)
        prompt_ids = prompt["input_ids"][0].tolist()
        # A template may rewrite earlier turns, so only the common start is kept.
        pairs = zip(cached_ids, prompt_ids[:-1], strict=False)
        common = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        cache.crop(common - len(cached_ids))
        inputs = {**prompt, "cache": cache} if keeps_cache else prompt
        ids = network.generate(**inputs, streamer=streamer, max_new_tokens=max_new_tokens)[0].tolist()
        cached_ids = ids[: cache.get_seq_length()]
        reply = tokenizer.decode(ids[len(prompt_ids) :], skip_special_tokens=True)
        conversation.append({"role": "assistant", "content": reply})
