"""Replays the decoding step as a CUDA graph. Launched one by one from Python, its kernels would leave the GPU idle.

A graph lasts for one `generate()` call, so it cannot outlive a change to the model.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel
from transformers.cache_utils import Cache

from mla_moe.modeling.cache import FixedSlots, has_fixed_slots
from mla_moe.modeling.kernels.dispatch import gpu_kernels
from mla_moe.modeling.kernels.experts import runs_without_waiting
from mla_moe.modeling.layers import has_hooks
from mla_moe.modeling.moe import Experts
from mla_moe.modeling.replay import capture, replayable_weights

_SPARE_TOKENS = 1024  # the steps that one capture serves, at least


def can_capture(model: PreTrainedModel, cache: Cache | None) -> bool:
    """Whether a step is only our own kernels. A replay would skip the Python of a hook or of a foreign module."""
    device = model.device
    if device.type != "cuda" or device.index != torch.cuda.current_device() or not has_fixed_slots(cache):
        return False
    if gpu_kernels(next(model.parameters()), "paged decoding") is not None:
        return False  # our own loop captures its steps
    if model.base_model.rotary_emb.depends_on_length:
        return False
    return not has_hooks(model) and replayable_weights(model.children()) is not None


class GraphedStep:
    """Stands in for the model's call in transformers' loop. The first step runs as usual, and compiles the kernels."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.capturable: bool | None = None
        self.slots: FixedSlots | None = None

    def __call__(self, **inputs: Any) -> Any:
        ids, cache = inputs["input_ids"], inputs["cache"]
        if ids is None or ids.shape[1] != 1:
            return self.model(**inputs)
        if not self.capturable:
            if self.capturable is None:
                stacks = (module.down_proj for module in self.model.modules() if isinstance(module, Experts))
                self.capturable = all(runs_without_waiting(len(ids), down) for down in stacks)
            return self.model(**inputs)
        if self.slots is None or self.slots.is_full:
            self.slots = FixedSlots(cache, _SPARE_TOKENS)
            self._capture(inputs, self.slots)
        self.inputs["input_ids"].copy_(ids)
        self.inputs["position_ids"].copy_(inputs["position_ids"])
        self.graph.replay()
        self.slots.note_step()
        return type(self.output)(logits=self.output.logits, cache=cache)

    def _capture(self, inputs: dict[str, Any], slots: FixedSlots) -> None:
        self.inputs: dict[str, Any] = inputs | {name: inputs[name].clone() for name in ("input_ids", "position_ids")}
        self.inputs["cache"] = slots
        mask: Tensor | None = inputs.get("attention_mask")
        if mask is not None:  # every token to come is real
            self.inputs["attention_mask"] = F.pad(mask.bool(), (0, slots.capacity - mask.shape[1]), value=True)

        def step() -> Any:
            output = self.model(**self.inputs)
            slots.length.add_(1)
            return output

        self.graph, self.output = capture(step, self.model.device)
