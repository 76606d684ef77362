"""The task classes: the language model and the two classifiers."""

import copy
import functools
from contextlib import nullcontext
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.cache_utils import Cache
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_layers import GenericForSequenceClassification, GenericForTokenClassification
from transformers.modeling_outputs import MoeCausalLMOutputWithPast
from transformers.modeling_utils import slice_logits_to_keep
from transformers.utils import can_return_tuple
from transformers.utils.deprecation import deprecate_kwarg

from mla_moe.configuration import MlaMoeConfig
from mla_moe.modeling.batch.sequences import IGNORED, Sequences
from mla_moe.modeling.compat.transformers_internals import list_class_name
from mla_moe.modeling.generation.mixin import MlaMoeGenerationMixin
from mla_moe.modeling.layers import project, scaled
from mla_moe.modeling.model import MlaMoeModel, MlaMoeModelOutput
from mla_moe.modeling.objective import Objective
from mla_moe.modeling.pretrained import MlaMoePreTrainedModel
from mla_moe.modeling.quantization.sliced_head import reading_quantized_head

_LOSS_INPUTS = ("shift_labels", "num_items_in_batch", "ignore_index")
_STOCK_FIELDS = {field.name for field in fields(MoeCausalLMOutputWithPast)}


@dataclass
class MlaMoeCausalLMOutput(MoeCausalLMOutputWithPast):
    """In training mode with labels, this also has the loss's unweighted terms and each head's accuracy."""

    cross_entropy: Tensor | None = None
    mtp_loss: Tensor | None = None
    balance_loss: Tensor | None = None
    indexer_loss: Tensor | None = None
    accuracy: Tensor | None = None
    mtp_accuracy: Tensor | None = None
    trunk: MlaMoeModelOutput | None = None  # with `output_trunk=True`

    def to_tuple(self) -> tuple[Any, ...]:
        """Stock's fields alone, since callers unpack them by position."""
        return tuple(value for name, value in self.items() if name in _STOCK_FIELDS)


class MlaMoeForCausalLM(MlaMoeGenerationMixin, MlaMoePreTrainedModel):
    """The language model, with its MTP modules and the whole training objective.

    Args:
        config: An `MlaMoeConfig`, or the stock config of a model of the family.
    """

    _tied_weights_keys: ClassVar = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        self.model = MlaMoeModel(self.config)
        self.vocab_size = self.config.vocab_size
        self.lm_head = nn.Linear(self.config.hidden_size, self.config.vocab_size, bias=False)
        self.post_init()

    def __setattr__(self, name: str, value: Any) -> None:
        """TRL's trainers replace `forward`, and offer no hook after that."""
        super().__setattr__(name, reading_quantized_head(self, value) if name == "forward" else value)

    def compute_logits(self, hidden: Tensor) -> Tensor:
        return project(self.lm_head, scaled(hidden, self.model.logit_scale))

    @can_return_tuple
    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | slice | Tensor = 0,
        mtp_only: bool = False,
        output_trunk: bool = False,
        **kwargs: Any,
    ) -> MlaMoeCausalLMOutput:
        """It takes what the stock model and `MlaMoeModel.forward` take.

        Args:
            labels: In training mode, the loss is the whole objective, and otherwise the cross-entropy alone. It is
                divided by `num_items_in_batch` where that is passed, and otherwise by this batch's count of targets.
            logits_to_keep: The loss covers every label whatever this is, so pass 1 to train without building logits.
            mtp_only: Make the training loss that of the MTP modules alone, on the trunk's own predictions.
            output_trunk: Also return the `MlaMoeModelOutput`.
        """
        loss_inputs: dict[str, Any] = {name: kwargs.pop(name) for name in _LOSS_INPUTS if name in kwargs}
        loss_inputs["labels"] = labels
        labels, distance = (labels, 1) if loss_inputs.get("shift_labels") is None else (loss_inputs["shift_labels"], 0)
        if self.part is not None and self.part.pipeline is not None:
            count = loss_inputs.get("num_items_in_batch")
            return self.part.pipeline(input_ids, attention_mask, position_ids, labels, distance, count)
        kwargs["return_dict"] = True
        if labels is not None and self.training and not mtp_only:
            kwargs["output_routing"] = True
        with torch.no_grad() if mtp_only else nullcontext():
            trunk = self.model(input_ids, attention_mask, position_ids, cache, inputs_embeds, use_cache, **kwargs)
        hidden = trunk.last_hidden_state
        logits = self.compute_logits(slice_logits_to_keep(hidden, logits_to_keep))

        terms: dict[str, Tensor] = {}
        if labels is not None:
            sequences = Sequences(hidden, attention_mask, position_ids)
            if (ignored := loss_inputs.get("ignore_index", IGNORED)) != IGNORED:
                labels = labels.masked_fill(labels == ignored, IGNORED)
            targets = sequences.targets(labels, distance)
            objective = Objective(self.model, self.lm_head, sequences, targets, loss_inputs.get("num_items_in_batch"))
            if self.loss_function is not ForCausalLMLoss:
                loss_inputs |= kwargs | {"vocab_size": self.config.vocab_size}
                objective.callers_loss = functools.partial(self.loss_function, **loss_inputs)
            whole_logits = logits if isinstance(logits_to_keep, int) and logits_to_keep == 0 else None
            if self.training:
                tokens: Any = input_ids if inputs_embeds is None else inputs_embeds
                if mtp_only:
                    terms = objective.drafting_terms(trunk, tokens)
                else:
                    terms = objective.training_terms(trunk, whole_logits, tokens)
            else:
                terms = {"loss": objective.next_token(hidden, whole_logits)[0]}
        return MlaMoeCausalLMOutput(
            logits=logits,
            cache=trunk.cache,
            hidden_states=trunk.hidden_states,
            attentions=trunk.attentions,
            router_logits=trunk.router_logits,
            trunk=trunk if output_trunk else None,
            **terms,
        )


def _without_mtp(config: PreTrainedConfig) -> MlaMoeConfig:
    """A classifier's config. It must be one of ours, since the generic heads pick their backbone by its class."""
    if (config := MlaMoeConfig.of(config)).num_nextn_predict_layers:
        config = copy.deepcopy(config)
        config.num_nextn_predict_layers = 0
    return config


class MlaMoeForSequenceClassification(GenericForSequenceClassification, MlaMoePreTrainedModel):
    """The trunk with a classifier on each sequence's last token.

    Args:
        config: As for `MlaMoeModel`, with `num_labels`. Its MTP modules are left out.
    """

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(_without_mtp(config))


class MlaMoeForTokenClassification(GenericForTokenClassification, MlaMoePreTrainedModel):
    """The trunk with a classifier on every token.

    Args:
        config: As for `MlaMoeModel`, with `num_labels`. Its MTP modules are left out.
    """

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(_without_mtp(config))


# Each class, and transformers' table of the stock classes for its task.
AUTO_TABLES = {
    MlaMoeModel: "MODEL_MAPPING",
    MlaMoeForCausalLM: "MODEL_FOR_CAUSAL_LM_MAPPING",
    MlaMoeForSequenceClassification: "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    MlaMoeForTokenClassification: "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
}
for _model_class, _table in AUTO_TABLES.items():
    list_class_name(_table, _model_class)
