"""What DPO and KTO share: their chats, their reference's scores, and the added losses on the preferred replies."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from mla_moe.configuration.options import setting
from mla_moe.modeling.batch.sequences import IGNORED
from mla_moe.tokenization import ChatEncoder
from mla_moe.trainers.chats import (
    TURN_COLUMNS,
    choose_template,
    holds_chats,
    is_turns,
    prompt_turns,
    record_fault,
    remedy,
)
from mla_moe.trainers.compat import overriding
from mla_moe.trainers.compat.trl_internals import SingleBosTokenizer, after_adding_fused_head
from mla_moe.trainers.data.arrow import without_filler
from mla_moe.trainers.objective import ObjectiveArguments
from mla_moe.trainers.reference import ReferenceTrainer
from mla_moe.trainers.scoring import share_prompts, with_aligned_completions


@dataclass
class PreferenceArguments(ObjectiveArguments):
    """The settings of `ObjectiveArguments`, with these defaults.

    Args:
        detach_mtp: Keep the MTP loss's gradient out of the policy.
        max_length: Tokens after which a reply is truncated. By default, none is.
    """

    detach_mtp: bool | None = setting(True, "Keep MTP's gradient out of the policy.")
    max_length: int | None = setting(None, "Tokens after which a reply is cut. Unset, none is.")


class _ChatTokenizer(SingleBosTokenizer):
    """Encodes chats as SFT does. TRL would parse control tokens in their text, and let a template drop parts."""

    def __init__(self, tokenizer: Any, features: Any, name: str, advice: str) -> None:
        super().__init__(tokenizer)
        self._encoder, self._features, self._name, self._advice = ChatEncoder(tokenizer), features, name, advice

    def apply_chat_template(
        self, turns: Any, add_generation_prompt: bool = False, tools: Any = None, **variables: Any
    ) -> dict[str, list[int]]:
        for column in TURN_COLUMNS:  # TRL has joined the turns of two of them
            turns = without_filler({column: turns}, self._features)[column]
        tools = without_filler({"tools": tools}, self._features)["tools"]
        formats = ("tokenize", "return_dict", "return_tensors")
        variables = {name: value for name, value in variables.items() if value is not None and name not in formats}
        try:
            chat = self._encoder(turns, tools, variables)
            return {"input_ids": self._encoder.control.encode(chat.prompt if add_generation_prompt else chat.text)}
        except ValueError as error:
            raise record_fault(error, f"A record of the {self._name} data", self._advice) from None


def _with_prompt_as_turns(dataset: Any) -> Any:
    """TRL takes no plain text in `prompt` beside chats."""
    first = next(iter(dataset))
    column = "chosen" if "chosen" in first else "completion"
    if not (isinstance(first.get("prompt"), str) and is_turns(first.get(column))):
        return dataset
    if not prompt_turns(first, column):
        return dataset.remove_columns("prompt")
    return dataset.map(lambda record: {"prompt": prompt_turns(record, column)})


class PreferenceTrainer(ReferenceTrainer):
    """A mixin that goes before TRL's `DPOTrainer` or `KTOTrainer` in a class's bases."""

    reference_columns: tuple[str, str]  # where TRL's loss looks for what `compute_ref_log_probs` returns

    def __init__(self, **arguments: Any) -> None:
        choose_template(arguments)
        with after_adding_fused_head(self, share_prompts):  # TRL may score the reference before it returns
            super().__init__(**arguments)

    def preferred_rows(self, batch: dict[str, Tensor]) -> Tensor:
        """Which rows the MTP modules learn from. The policy moves away from the others."""
        raise NotImplementedError

    def prepare_dataset(self, dataset: Any, processing_class: Any, args: Any, dataset_name: str) -> Any:
        if holds_chats(dataset):
            dataset = _with_prompt_as_turns(dataset)
        tokenizer = _ChatTokenizer(processing_class, dataset.features, dataset_name, remedy(args))
        prepared = super().prepare_dataset(dataset, tokenizer, args, dataset_name)
        if next(iter(prepared), None) is None:
            raise ValueError(f"Every prompt of the {dataset_name} data fills max_length={args.max_length}.")
        return prepared

    def compute_ref_log_probs(self, model: nn.Module, inputs: dict[str, Tensor]) -> Any:
        with self.own_reference_adapter():
            return super().compute_ref_log_probs(model, inputs)

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Tensor], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if not return_outputs:  # whose logits must line up with the batch as it came
            inputs = with_aligned_completions(inputs)
        if not self.precompute_ref_logps:
            # Before the policy's pass: the reference's weights cannot be swapped in between that and its backward.
            scores = self.compute_ref_log_probs(self.ref_model or self.model, inputs)
            inputs = inputs | {
                name: each for name, each in zip(self.reference_columns, scores, strict=True) if each is not None
            }
        with overriding(self, precompute_ref_logps=True):
            if not model.training or return_outputs:
                return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
            learned = inputs["completion_mask"].bool() & self.preferred_rows(inputs)[:, None]
            with self.added_terms(inputs["input_ids"].masked_fill(~learned, IGNORED), None) as added:
                return super().compute_loss(model, inputs, False, num_items_in_batch) + sum(added)
