"""TRL's log-probabilities from a quantized head, as a GGUF file has one.

TRL does not call the head. It multiplies by slices of `weight`, so it is given one that dequantizes each slice.
"""

import functools
import inspect
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from mla_moe.modeling.kernels.weights import rows_of

_FUSED = "fused_lm_head"  # the argument of the `forward` that each of TRL's trainers gives its models


class _SlicedWeight(Tensor):
    """It has the head's shape and no memory. Anything but a slice of it is NaN."""

    head: Any

    def __getitem__(self, rows: Any) -> Tensor:
        weight: Any = rows_of(self.head.operand(), rows)
        return weight.dequantize(self.head.compute_dtype)


def _stand_in(head: Any) -> nn.Module:
    weight = (
        torch.full((), torch.nan, device=head.weight.device).expand(head.operand().shape).as_subclass(_SlicedWeight)
    )
    weight.head, module = head, nn.Module()
    vars(module).update(weight=weight, bias=head.bias)
    return module


def reading_quantized_head(model: Any, forward: Any) -> Any:
    """What to set as a model's `forward` in place of this one. It differs only for TRL's, on a quantized head."""
    if not (getattr(model.lm_head, "format", None) and isinstance(forward, MethodType)):
        return forward
    if _FUSED not in inspect.signature(fused := forward.__func__, follow_wrapped=False).parameters:
        return forward

    @functools.wraps(fused)
    def with_stand_in(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not (kwargs.get(_FUSED) and getattr(self.lm_head, "format", None)):
            return fused(self, *args, **kwargs)
        self.get_output_embeddings = functools.partial(_stand_in, self.lm_head)
        try:
            return fused(self, *args, **kwargs)
        finally:
            del self.get_output_embeddings

    return MethodType(with_stand_in, model)
