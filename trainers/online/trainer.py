"""Rollouts and their scoring: prefix sharing within a group, routing replay, and the added losses on completions."""

import functools
from collections import defaultdict
from collections.abc import Sized
from typing import Any

import torch
import transformers
from accelerate.utils import is_peft_model
from torch import Tensor, nn

from mla_moe.modeling.batch.sequences import IGNORED
from mla_moe.trainers.chat_prompts import PromptTokenizer, load_reward_adapters, reward_functions
from mla_moe.trainers.chats import choose_template
from mla_moe.trainers.compat import overriding
from mla_moe.trainers.compat.trl_internals import chats_by_prompt, rollouts_in_order
from mla_moe.trainers.online.reward_errors import with_error_context
from mla_moe.trainers.online.routing_replay import RoutingReplay
from mla_moe.trainers.reference import ReferenceTrainer
from mla_moe.trainers.scoring import score_completions
from mla_moe.trainers.think_tags import with_think_tags

logger = transformers.logging.get_logger(__name__)


class OnlineTrainer(ReferenceTrainer):
    """A mixin that goes before TRL's `GRPOTrainer` or `RLOOTrainer` in a class's bases."""

    chat_template = tools = rollout_func = None  # RLOO has none of these
    place_of_completions: int  # in the tuple of TRL's rollouts, which starts with the prompts' and completions' ids

    def __init__(self, **arguments: Any) -> None:
        model, args, data = arguments["model"], arguments["args"], arguments.get("train_dataset")
        if isinstance(data, Sized) and len(data) < (least := args.generation_batch_size // args.num_generations):
            raise ValueError(f"A step takes {least} prompts, and the data set has {len(data)}. Lower the batch size.")
        choose_template(arguments)
        has_adapter = arguments.get("peft_config") is not None or (not isinstance(model, str) and is_peft_model(model))
        if has_adapter and args.sync_ref_model:
            raise NotImplementedError("sync_ref_model needs a separate reference model, which an adapter lacks.")
        load_reward_adapters(arguments)
        with chats_by_prompt(self):
            super().__init__(**arguments, needs_reference=bool(args.beta))
        self.reward_funcs: list[Any] = list(map(with_error_context, reward_functions(self), self.reward_func_names))
        self._prompt_tokenizer = PromptTokenizer(self)
        self._experts: dict[bool, RoutingReplay] = defaultdict(RoutingReplay)  # for training, and for evaluation

    def prepare_inputs(self, generation_batch: Any) -> Any:
        """TRL would shuffle a group over the micro-batches, and each of those would then compute its prompt."""
        self._prompt_tokenizer.records = iter(generation_batch)
        with rollouts_in_order(self), self.own_reference_adapter():
            return super().prepare_inputs(generation_batch)

    def generate_completions(self, prompts: list[Any]) -> Any:
        self._experts.pop(self.model.training, None)
        with self._prompt_tokenizer.installed():
            rollouts = list(super().generate_completions(prompts))
        place = self.place_of_completions
        rollouts[place] = with_think_tags(self.processing_class, rollouts[0], rollouts[1], rollouts[place])
        return rollouts

    def generate_single_turn(self, prompt_ids: list[list[int]], *args: Any, **kwargs: Any) -> Any:
        policy = self.model.get_base_model() if is_peft_model(self.model) else self.model
        config, log = policy.config, list[Tensor]()
        if not getattr(self.args, "routing_replay", True) or config.first_k_dense_replace >= config.num_hidden_layers:
            return super().generate_single_turn(prompt_ids, *args, **kwargs)
        with overriding(policy, generate=functools.partial(policy.generate, expert_log=log)):
            turn = super().generate_single_turn(prompt_ids, *args, **kwargs)
        if log:
            self._experts[self.model.training].add(prompt_ids, turn[0] if isinstance(turn, tuple) else turn, log)
        else:
            logger.warning_once("These rollouts do not report their experts, so the routing is not replayed.")
        return turn

    def get_per_token_logps_and_entropies(
        self,
        model: nn.Module,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        compute_aux_loss: bool = False,
        sampling_mask: Tensor | None = None,
        **image_inputs: Any,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        size = batch_size or len(input_ids)
        if not torch.is_grad_enabled():  # such a pass holds little memory, so it takes whole groups
            size = -(-size // self.num_generations) * self.num_generations
        outputs = []
        for start in range(0, len(input_ids), size):
            ids, mask = input_ids[start : start + size], attention_mask[start : start + size]
            support = None if sampling_mask is None else sampling_mask[start : start + size]
            inputs: dict[str, Any] = {"output_router_logits": True} if compute_aux_loss else {}
            if model is not self.ref_model and not self.is_reference:
                inputs["forced_experts"] = self._experts[self.model.training].for_batch(ids, mask)
            with self.accelerator.autocast():
                scored = mask[:, -logits_to_keep:].bool()
                outputs.append(score_completions(model, model, ids, mask, scored, support, **inputs))
        return (
            torch.cat([each.log_probs for each in outputs]),
            torch.cat([each.entropy for each in outputs]) if compute_entropy else None,
            torch.stack([each.aux_loss for each in outputs]).mean() if compute_aux_loss else None,
        )

    def micro_batches_in_loss(self) -> int:
        """What TRL's loss is already divided by. Where that is 1, the `Trainer` divides it."""
        return 1

    def policy_loss(self, model: nn.Module, inputs: dict[str, Any]) -> Tensor:
        if not model.training:
            return super().policy_loss(model, inputs)
        completions = inputs["completion_ids"].masked_fill(written_by_policy(inputs) == 0, IGNORED)
        labels = torch.cat([torch.full_like(inputs["prompt_ids"], IGNORED), completions], 1)
        with self.added_terms(labels, None) as added:
            return super().policy_loss(model, inputs) + sum(added) / self.micro_batches_in_loss()


def written_by_policy(inputs: dict[str, Any]) -> Tensor:
    """The completions' mask, without the results of tools."""
    return inputs["completion_mask"] * inputs.get("tool_mask", 1)
