"""The private steps and logs of TRL's trainers, and the functions that they call with no hook."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import ModuleType
from typing import Any

import trl
from accelerate.utils import is_peft_model
from torch import nn
from trl.trainer import utils as trl_utils

from mla_moe.modeling.compat import expose, require
from mla_moe.trainers.compat import overriding


def _train_metrics(trainer: Any) -> dict[str, list[float]]:
    """Each metric's values since the last log, which shows their mean."""
    require(trainer, "_metrics")
    return trainer._metrics["train"]


def _expose(trainer: type, **private_names: str) -> Any:
    exposed = expose(trainer, **private_names)
    exposed.trl_trainer = trainer
    exposed.train_metrics = property(_train_metrics)
    return exposed


SFTSteps = _expose(trl.SFTTrainer, prepare_dataset="_prepare_dataset")
RewardSteps = _expose(trl.RewardTrainer, prepare_dataset="_prepare_dataset")
DPOSteps = _expose(trl.DPOTrainer, prepare_dataset="_prepare_dataset")
KTOSteps = _expose(trl.KTOTrainer, prepare_dataset="_prepare_dataset")
_ONLINE_STEPS = {
    "generate_completions": "_generate",
    "generate_single_turn": "_generate_single_turn",
    "get_per_token_logps_and_entropies": "_get_per_token_logps_and_entropies",
    "policy_loss": "_compute_loss",
}
GRPOSteps = _expose(trl.GRPOTrainer, **_ONLINE_STEPS)
RLOOSteps = _expose(trl.RLOOTrainer, **_ONLINE_STEPS)


def count_train_tokens(trainer: Any, count: int) -> None:
    """Add to the running total that is logged as `num_tokens`."""
    require(trainer, "_total_train_tokens")
    trainer._total_train_tokens += count
    trainer.train_metrics["num_tokens"] = [trainer._total_train_tokens]


def _module_of(trainer: Any) -> ModuleType:
    return sys.modules[trainer.trl_trainer.__module__]


def own_reference(trainer: Any, create: Callable[[], Any] | None) -> AbstractContextManager[None]:
    """Within the block, TRL gets its reference model from `create`, if that is given."""
    return overriding(_module_of(trainer), **{"create_model_from_path": lambda *_, **__: create()} if create else {})


@contextmanager
def no_second_adapter(trainer: Any, model: Any) -> Iterator[None]:
    """Within the block, TRL adds no copy of the adapter under the name "ref", to `model` or to one that it adapts."""
    module = _module_of(trainer)
    with ExitStack() as stack:

        def guarded(adapted: Any) -> Any:
            def itself(name: str) -> Any:  # TRL goes on to copy each weight, and then does so onto itself
                return nn.Module.get_parameter(adapted, re.sub(r"\.ref\b", ".default", name))

            stack.enter_context(overriding(adapted, add_adapter=lambda *_, **__: None, get_parameter=itself))
            return adapted

        if not isinstance(model, str) and is_peft_model(model):
            guarded(model)
        elif adapt := getattr(module, "get_peft_model", None):  # if PEFT is installed
            stack.enter_context(
                overriding(module, get_peft_model=lambda *args, **named: guarded(adapt(*args, **named)))
            )
        yield


def adapting_on_meta(trainer: Any, is_wanted: Callable[[Any, Any], bool]) -> AbstractContextManager[None]:
    """Within the block, TRL leaves a new adapter on the meta device if `is_wanted(model, peft_config)`."""
    require(module := _module_of(trainer), "get_peft_model")
    adapt = module.get_peft_model

    def adapt_on_meta(model: Any, config: Any, **options: Any) -> Any:
        return adapt(model, config, **options | {"low_cpu_mem_usage": is_wanted(model, config)})

    return overriding(module, get_peft_model=adapt_on_meta)


def reference_adapter(trainer: Any, context: Callable[[], AbstractContextManager[Any]]) -> AbstractContextManager[None]:
    """Within the block, an adapted model is its own reference inside `context()`."""
    return overriding(_module_of(trainer), use_adapter=lambda *_, **__: context())


def after_adding_fused_head(trainer: Any, then: Callable[[Any], None]) -> AbstractContextManager[None]:
    """Within the block, `then` gets each model whose `forward` TRL has given its fused head."""
    require(module := _module_of(trainer), "add_fused_lm_head")
    add = module.add_fused_lm_head

    def add_and_go_on(model: Any, **options: Any) -> None:
        add(model, **options)
        then(model)

    return overriding(module, add_fused_lm_head=add_and_go_on)


def head_tiles_of(width: int) -> AbstractContextManager[None]:
    """Within the block, TRL's fused head takes this many entries of the vocabulary at a time, also in its backward."""
    return overriding(trl_utils, _CHUNKED_LOGPROB_CHUNK_SIZE=width)


def chats_by_prompt(trainer: Any) -> AbstractContextManager[None]:
    """Within the block, TRL tells chats by their prompt, and not by any one of prompt, completion and messages."""
    return overriding(
        _module_of(trainer), is_conversational=lambda record: trl.is_conversational({"prompt": record.get("prompt")})
    )


def rollouts_in_order(trainer: Any) -> AbstractContextManager[None]:
    return overriding(
        _module_of(trainer), shuffle_sequence_dict=lambda batch: batch, permute_sequence_dict=lambda batch, _: batch
    )


class SingleBosTokenizer:
    """Wraps a tokenizer for TRL, so that text which starts with BOS gets no second one. TRL 1.20 would add it."""

    def __init__(self, tokenizer: Any) -> None:
        self.wrapped = tokenizer

    def __call__(self, text: str | list[str], **options: Any) -> Any:
        if self.bos_token and (text if isinstance(text, str) else text[0]).startswith(self.bos_token):
            options["add_special_tokens"] = False
        return self.wrapped(text, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "wrapped"), name)
