"""Our overrides of transformers' generation. Its arguments, logits processors and stopping criteria stay its own."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import CompileConfig, GenerationConfig, LogitsProcessorList, StoppingCriteriaList
from transformers.generation.utils import GenerateDecoderOnlyOutput
from transformers.modeling_outputs import CausalLMOutputWithPast

from mla_moe.modeling.cache.paged import PagedCache
from mla_moe.modeling.compat.transformers_internals import GenerationSteps
from mla_moe.modeling.generation.graph import GraphedStep, can_capture
from mla_moe.modeling.generation.loop import Speculation, decode
from mla_moe.modeling.generation.request import Request, has_foreign_hook, obstacle
from mla_moe.modeling.generation.runner import ModelRunner
from mla_moe.modeling.generation.sampler import faster
from mla_moe.modeling.generation.state import GenerationState

MAX_DRAFTS = 16
_UNSET_DRAFTS = 20  # what transformers fills in, for an assistant model


@dataclass
class MlaMoeGenerateOutput(GenerateDecoderOnlyOutput):
    mtp_acceptance: float | None = None  # the share of first drafts that were accepted, if any were made


class MlaMoeGenerationMixin(GenerationSteps):
    @functools.wraps(GenerationSteps.generate)
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        if self.part is None:
            return super().generate(*args, **kwargs)
        with self.part.generating():
            return super().generate(*args, **kwargs | {"synced_gpus": False})

    @staticmethod
    def create_masks_for_generate(attention_mask: Tensor | None, **_: Any) -> Tensor | None:
        """Keep the padding mask as it is: for a static cache, `generate()` would expand it to queries by keys."""
        return attention_mask

    def validate_model_kwargs(self, model_kwargs: dict[str, Any]) -> None:
        super().validate_model_kwargs({name: model_kwargs[name] for name in model_kwargs.keys() - {"expert_log"}})

    def validate_generation_mode(self, mode: Any, config: GenerationConfig, arguments: dict[str, Any]) -> None:
        if not config.use_mtp:
            super().validate_generation_mode(mode, config, arguments)
        elif not self.config.num_nextn_predict_layers:
            raise ValueError("use_mtp=True needs MTP modules, and this model has none.")
        elif mode != "assisted_generation":
            raise ValueError(f"use_mtp=True works with greedy search and sampling, not with {mode.value}.")
        elif "assistant_model" in arguments or config.prompt_lookup_num_tokens or config.assistant_early_exit:
            raise ValueError("use_mtp=True cannot be combined with another source of drafts.")
        elif config.num_assistant_tokens not in (_UNSET_DRAFTS, None, *range(1, MAX_DRAFTS + 1)):
            raise ValueError(f"num_assistant_tokens must be from 1 to {MAX_DRAFTS}: {config.num_assistant_tokens!r}.")

    def assisted_decoding(self, input_ids: Tensor, inputs_tensor: Tensor | None = None, **arguments: Any) -> Any:
        """transformers' own MTP drafter takes a single row, and reads the modules from disk again."""
        if arguments["generation_config"].use_mtp:
            return self.sample(input_ids, **arguments)
        return super().assisted_decoding(input_ids, inputs_tensor=inputs_tensor, **arguments)

    def prepare_model_inputs(self, *args: Any, **kwargs: Any) -> Any:
        inputs, name, others = super().prepare_model_inputs(*args, **kwargs)
        if not inputs.numel():
            raise ValueError("The prompt is empty: the model needs at least one token.")
        if name == "input_ids":
            self.base_model.check_ids(inputs)  # on a GPU, the embedding would fail with no message
            if (mask := others.get("attention_mask")) is not None and not mask.any(-1).all():
                raise ValueError("A prompt is empty: its row of attention_mask is all zeros.")
        return inputs, name, others

    def get_logits_processor(self, *args: Any, **kwargs: Any) -> LogitsProcessorList:
        return LogitsProcessorList(map(faster, super().get_logits_processor(*args, **kwargs)))

    def sample(
        self,
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        synced_gpus: bool = False,
        streamer: Any = None,
        expert_log: list[Tensor] | None = None,
        **inputs: Any,
    ) -> Any:
        """Where our loop runs, `expert_log` gets each row's [tokens, MoE layers, top_k] experts."""
        config, forced, logging = generation_config, bool(generation_config.use_mtp), expert_log is not None
        reason = obstacle(self, config, synced_gpus, inputs)
        if reason and forced:
            raise ValueError(f"use_mtp=True cannot be combined with {reason}.")
        if reason or (not (forced or logging) and (self.should_compile(inputs, config) or has_foreign_hook(self))):
            arguments = input_ids, logits_processor, stopping_criteria, config, synced_gpus, streamer
            return super().sample(*arguments, **inputs)

        may_draft = config.use_mtp is not False and self.config.num_nextn_predict_layers > 0
        fixed = config.num_assistant_tokens if forced and config.num_assistant_tokens != _UNSET_DRAFTS else None
        runner = ModelRunner(self, may_draft, config.prefill_chunk_size, keep_experts=logging)
        state = GenerationState(input_ids, logits_processor, stopping_criteria, config, streamer)
        speculation = Speculation(runner, (self.device, self.dtype, config.do_sample, state.lockstep), forced, fixed)
        request = Request(runner, input_ids, config, inputs)
        decode(runner, request.sequences, request.first, state, speculation)
        if streamer is not None:
            streamer.end()
        if expert_log is not None:
            expert_log += [torch.cat(sequence.experts) for sequence in request.sequences if sequence.experts]
        token_ids, cache = state.sequences(), None
        if request.cache_is_wanted:
            # Rows that left early still lack their end and its padding.
            rests = [own[end - 1 : -1].tolist() for own, end in zip(token_ids, state.lengths, strict=True)]
            runner.extend(request.sequences, rests)
            cache = request.filled_cache(token_ids.shape[1] - 1 - request.start)
        if not config.return_dict_in_generate:
            return token_ids
        scores, logits = (None if each is None else tuple(each) for each in (state.scores, state.logits))
        return MlaMoeGenerateOutput(token_ids, scores, logits, cache=cache, mtp_acceptance=speculation.acceptance)

    def beam_search(
        self,
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        synced_gpus: bool = False,
        **inputs: Any,
    ) -> Any:
        """transformers' search, over a paged cache: beams share their prompt, and reordering them copies nothing."""
        arguments = input_ids, logits_processor, stopping_criteria, generation_config, synced_gpus
        inputs.pop("expert_log", None)
        if obstacle(self, generation_config, synced_gpus, inputs) or has_foreign_hook(self):
            return super().beam_search(*arguments, **inputs)
        runner = ModelRunner(self, False, generation_config.prefill_chunk_size)
        request = Request(runner, input_ids, generation_config, inputs)
        rows = [sequence.row for sequence in request.sequences]
        prompt_length, cache = rows[0].length, PagedCache(runner.pool, rows)
        generation_config.mla_moe_prefill = CausalLMOutputWithPast(logits=request.first.logits, cache=cache)
        output = super().beam_search(*arguments, cache=cache, use_cache=True)
        if request.cache_is_wanted:
            filled = request.filled_cache(rows[0].length - prompt_length)
            if not torch.is_tensor(output):
                output.cache = filled
        return output

    def prefill(self, input_ids: Tensor, generation_config: GenerationConfig, *args: Any, **kwargs: Any) -> Any:
        prefilled = generation_config.__dict__.pop("mla_moe_prefill", None)
        return prefilled or super().prefill(input_ids, generation_config, *args, **kwargs)

    def should_compile(self, model_kwargs: dict[str, Any], generation_config: GenerationConfig) -> bool:
        """Where transformers would compile the step, we capture it, unless the user asks for compilation."""
        if generation_config.compile_config is not None:
            return super().should_compile(model_kwargs, generation_config)
        unwanted = ("disable_compile", "is_assistant", "output_attentions", "output_hidden_states")
        if any(getattr(generation_config, name) for name in unwanted):
            return False
        return can_capture(self, model_kwargs.get("cache"))

    def get_compiled_call(self, compile_config: CompileConfig | None) -> Callable[..., Any]:
        return GraphedStep(self) if compile_config is None else super().get_compiled_call(compile_config)
