"""Our overrides of transformers' generation. Its loops, logits processors and stopping criteria stay its own."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import CompileConfig, GenerationConfig, GenerationMixin

from mla_moe.modeling.generation.graph import GraphedStep, can_capture


class MlaMoeGenerationMixin(GenerationMixin):
    @staticmethod
    def create_masks_for_generate(attention_mask: Tensor | None, **_: Any) -> Tensor | None:
        """Keep the padding mask as it is: for a static cache, `generate()` would expand it to queries by keys."""
        return attention_mask

    def _get_candidate_generator(self, generation_config: GenerationConfig, *args: Any, **kwargs: Any) -> Any:
        if generation_config.use_mtp:
            # transformers' own drafter would read the modules from disk again, and finds them only at layer 61.
            raise NotImplementedError("mla-moe cannot draft with its MTP modules: leave use_mtp unset.")
        return super()._get_candidate_generator(generation_config, *args, **kwargs)

    def _valid_auto_compile_criteria(self, model_kwargs: dict[str, Any], generation_config: GenerationConfig) -> bool:
        """Where transformers would compile the step, we capture it, unless the user asks for compilation."""
        if generation_config.compile_config is not None:
            return super()._valid_auto_compile_criteria(model_kwargs, generation_config)
        unwanted = ("disable_compile", "is_assistant", "output_attentions", "output_hidden_states")
        if any(getattr(generation_config, name) for name in unwanted):
            return False
        return can_capture(self, model_kwargs.get("cache"))

    def get_compiled_call(self, compile_config: CompileConfig | None) -> Callable[..., Any]:
        return GraphedStep(self) if compile_config is None else super().get_compiled_call(compile_config)
