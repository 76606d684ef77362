"""GRPO as published (eq. 26-28; per token, as in DeepSeekMath), where TRL defaults to DAPO."""

import copy
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
import trl
from torch import Tensor, nn
from transformers import PreTrainedModel
from trl.trainer import grpo_trainer

from mla_moe.modeling.sequences import IGNORED
from mla_moe.trainers.objective import ObjectiveArguments, ObjectiveTrainer, by_name


@dataclass
class GRPOConfig(ObjectiveArguments, trl.GRPOConfig):
    """TRL's `GRPOConfig`, with the published objective as the default, and the four settings of `SFTConfig`."""

    beta: float = field(default=0.04, metadata={"help": "Weight of the KL term against the reference."})
    loss_type: str = field(default="grpo", metadata={"help": "One of TRL's variants of the objective."})
    use_bias_correction_kl: bool = field(default=False, metadata={"help": "Multiply the KL term by the ratio."})
    detach_mtp: bool | None = field(default=True, metadata={"help": "Keep MTP's gradient out of the policy."})


class GRPOTrainer(ObjectiveTrainer, trl.GRPOTrainer):
    """TRL's `GRPOTrainer`, which also keeps the MTP modules learning on the rollouts and balances the experts."""

    def __init__(self, *positional: Any, **named: Any) -> None:
        arguments = by_name(trl.GRPOTrainer, positional, named)
        model, arguments["args"] = arguments["model"], arguments.get("args") or GRPOConfig()
        # TRL reloads the reference from the policy's path, which knows nothing of what happened in memory since.
        reference = mock.patch.object(grpo_trainer, "create_model_from_path", lambda *_, **__: _frozen_copy(model))
        with nullcontext() if isinstance(model, str) else reference:
            super().__init__(**arguments)

    def _compute_loss(self, model: nn.Module, inputs: dict[str, Any]) -> Tensor:
        if not model.training:
            return super()._compute_loss(model, inputs)
        written = inputs["completion_mask"] * inputs.get("tool_mask", 1)
        completions = inputs["completion_ids"].masked_fill(written == 0, IGNORED)
        labels = torch.cat([torch.full_like(inputs["prompt_ids"], IGNORED), completions], 1)
        with self._added_terms(labels, None) as added:
            return super()._compute_loss(model, inputs) + sum(added) / self.current_gradient_accumulation_steps


def _frozen_copy(model: PreTrainedModel) -> PreTrainedModel:
    # Built anew, since a trainer may have replaced the model's `forward` with one that is bound to it.
    with torch.device("meta"):
        frozen = type(model)(copy.deepcopy(model.config))
    frozen.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    return frozen.requires_grad_(False).eval()
