"""Replies from any transformers model that generates text."""

import copy
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Self

import torch
from transformers import BatchEncoding, PreTrainedModel, PreTrainedTokenizerBase

from mla_moe.loading import ModelSource
from mla_moe.tokenization import ChatEncoder, Conversation
from mla_moe.tokenization.chat import padded_on_the_left
from mla_moe.tokenization.dialects import LostInTemplate
from mla_moe.tokenization.documents import leading_ids
from mla_moe.tokenization.turns import uses_tools
from mla_moe.trainers.reasoning import OPEN, with_reasoning
from mla_moe.trainers.responders.replies import Reply, Sampling
from mla_moe.trainers.think_tags import reply_opening


class LocalModel:
    """Generates replies in this process.

    Args:
        model: Any transformers model that generates text. If it is being trained, replies use its current weights.
        tokenizer: Its tokenizer, with a chat template.
        sampling: The generation settings.
    """

    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, sampling: Sampling | None = None
    ) -> None:
        self.model, self.tokenizer, self.sampling = model, tokenizer, sampling or Sampling()
        if tokenizer.pad_token is None:
            self.tokenizer = copy.deepcopy(tokenizer)
            self.tokenizer.pad_token = tokenizer.eos_token
        self.encoder = ChatEncoder(self.tokenizer, live=True)
        ends = model.generation_config.eos_token_id
        self.ends = {*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id} - {None}

    @classmethod
    def from_pretrained(cls, source: str, sampling: Sampling | None = None, device: torch.device | str = "cpu") -> Self:
        stored = ModelSource(source)
        return cls(stored.model().to(device), stored.tokenizer(), sampling)

    def __call__(self, conversations: Sequence[Conversation]) -> Iterator[tuple[int, Reply]]:
        size = self.sampling.batch_size
        for start in range(0, len(conversations), size):
            yield from enumerate(self._generate(conversations[start : start + size]), start)

    def _encode(self, conversations: Sequence[Conversation]) -> BatchEncoding:
        if self.tokenizer.chat_template:
            return self.encoder.prompts(conversations)
        return padded_on_the_left(self.tokenizer, list(map(self._without_template, conversations)))

    def _without_template(self, conversation: Conversation) -> list[int]:
        if uses_tools(conversation, None):
            raise LostInTemplate(f"{self.tokenizer.name_or_path} has no chat template to write tool calls with.")
        control, text = self.encoder.control, "".join(f"{turn['content']}\n\n" for turn in conversation)
        added = self.tokenizer.encode("")  # BOS, or an encoder's EOS
        before = leading_ids(self.tokenizer)
        return before + control.encode(control.as_text(text)) + added[len(before) :]

    def _generate(self, conversations: Sequence[Conversation]) -> list[Reply]:
        prompts = self._encode(conversations).to(self.model.device)
        temperature, training = self.sampling.temperature, self.model.training
        try:
            ids = self.model.eval().generate(
                input_ids=prompts["input_ids"],
                attention_mask=prompts["attention_mask"],
                max_new_tokens=self.sampling.max_new_tokens,
                eos_token_id=sorted(self.ends),
                pad_token_id=self.tokenizer.pad_token_id,
                use_cache=True,  # trainers turn it off
                **({"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}),
            )
        finally:
            self.model.train(training)
        replies = ids[:, 1 if self.model.config.is_encoder_decoder else prompts["input_ids"].shape[1] :]
        return list(map(self._decode, prompts["input_ids"].tolist(), replies.tolist()))

    def _decode(self, prompt: list[int], ids: list[int]) -> Reply:
        written = list(takewhile(lambda token: token not in self.ends, ids))
        # Not `skip_special_tokens`, which in some tokenizers takes the think tags too.
        text = self.tokenizer.decode([token for token in written if token not in self.encoder.control.spellings])
        text = text if text.lstrip().startswith(OPEN) else reply_opening(self.tokenizer, prompt) + text
        return Reply(with_reasoning(None, text), finished=len(written) < len(ids))
