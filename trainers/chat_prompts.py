"""Tokenizes GRPO's prompts, and the inputs of its reward models, in the same way as SFT's chats."""

from collections.abc import Iterator, Sized
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from mla_moe.loading import ModelSource
from mla_moe.tokenization import ChatEncoder
from mla_moe.tokenization.chat import Chat
from mla_moe.trainers.chats import is_turns, record_fault, remedy, template_inputs
from mla_moe.trainers.compat.trl_internals import SingleBosTokenizer
from mla_moe.trainers.data.arrow import without_filler
from mla_moe.trainers.data.rows import Row


class RewardModel:
    """A reward model as a reward function, with its input tokenized as `RewardTrainer` does it."""

    def __init__(self, model: nn.Module, tokenizer: Any, variables: Row) -> None:
        self.model, self.encoder, self.variables = model, ChatEncoder(tokenizer), variables

    def _text(self, prompt: Any, completion: Any, tools: Any) -> str:
        if isinstance(prompt, str):
            return prompt + completion
        return self.encoder(prompt + completion, tools, self.variables).text

    def __call__(self, prompts: list[Any], completions: list[Any], tools: Any = None, **_: Any) -> list[float]:
        texts = map(self._text, prompts, completions, tools or [None] * len(prompts))
        ids = {"input_ids": list(map(self.encoder.control.encode, texts))}
        batch = self.encoder.tokenizer.pad(ids, padding_side="right", return_tensors="pt")
        with torch.inference_mode():
            return self.model(**batch.to(next(self.model.parameters()).device)).logits[:, 0].tolist()


def load_reward_adapters(arguments: dict[str, Any]) -> None:
    """In a trainer's arguments, replace the name of each reward model that is an adapter. TRL loads the others."""
    given, tokenizers = arguments.get("reward_funcs"), arguments.get("reward_processing_classes")
    rewards: list[Any] = [*given] if isinstance(given, list) else [given]
    tokenizers = [*tokenizers] if isinstance(tokenizers, list) else [tokenizers] * len(rewards)
    options = {name: each for name, each in (arguments["args"].model_init_kwargs or {}).items() if name != "revision"}
    for index, name in enumerate(rewards):
        if isinstance(name, str) and (source := ModelSource(name, **options)).is_adapter:
            if source.adapter_settings.get("task_type") != "SEQ_CLS":
                raise ValueError(f"{name} is not a reward model's adapter. Train one from it with mla-moe reward.")
            rewards[index] = source.classifier().requires_grad_(False).eval()
            rewards[index].config.name_or_path = name  # which names it in the log
            tokenizers[index] = tokenizers[index] or source.tokenizer()
            arguments |= {"reward_funcs": rewards, "reward_processing_classes": tokenizers}


def reward_functions(trainer: Any) -> list[Any]:
    """The trainer's reward functions, with each model among them wrapped in a `RewardModel`."""
    return [
        RewardModel(reward, tokenizer, trainer.chat_template_kwargs) if isinstance(reward, nn.Module) else reward
        for reward, tokenizer in zip(trainer.reward_funcs, trainer.reward_processing_classes, strict=True)
    ]


class PromptTokenizer(SingleBosTokenizer):
    """Replaces the trainer's tokenizer during rollouts.

    TRL would ignore a record's `tools` and `chat_template_kwargs`, and would parse control tokens in its text.
    """

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer.processing_class)
        self._trainer, self._encoder = trainer, ChatEncoder(self.wrapped, trainer.chat_template)
        self._features = getattr(trainer.train_dataset, "features", None)
        self.records: Iterator[Row] = iter(())  # those whose prompts come next
        if isinstance(trainer.train_dataset, Sized) and trainer.rollout_func is None:
            self._check(trainer.train_dataset)

    def _check(self, records: Any) -> None:
        """Encode every prompt now, so that a bad record does not fail hours into the run."""
        for number, record in enumerate(records, 1):
            if not is_turns(prompt := record.get("prompt")):
                return
            self._chat(prompt, record, self._trainer.tools, f"Record {number} of the train data")

    def _chat(self, turns: Any, record: Row, callable_tools: Any, name: str) -> Chat:
        record = without_filler(record | {"prompt": turns}, self._features)
        try:
            tools, variables = template_inputs(record)
            variables = self._trainer.chat_template_kwargs | variables
            # The tools that the trainer can run go before those that a record only describes.
            return self._encoder(record["prompt"], callable_tools or tools, variables)
        except ValueError as error:
            raise record_fault(error, name, remedy(self._trainer.args)) from None

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Be the trainer's tokenizer within the block, unless a `rollout_func` encodes the prompts itself."""
        if self._trainer.rollout_func is None:
            self._trainer.processing_class = self
        try:
            yield
        finally:
            self._trainer.processing_class = self.wrapped

    def apply_chat_template(self, conversation: Any, add_generation_prompt: bool, tools: Any = None, **_: Any) -> Any:
        """TRL asks for a batch of prompts, or for one conversation that holds the results of tools."""

        def ids(turns: Any, record: Row) -> list[int]:
            chat = self._chat(turns, record, tools, "A prompt")
            return self._encoder.control.encode(chat.prompt if add_generation_prompt else chat.text)

        if is_turns(conversation):
            return ids(conversation, {})
        return {"input_ids": [ids(turns, next(self.records, {})) for turns in conversation]}
