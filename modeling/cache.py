"""The cache holds each token's normed latent (as `keys`) and rotary key (as `values`), and nothing per head.

That is the layout of transformers' own caches for this model, so any of them can be passed in.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

_MIN_SPARE_TOKENS = 64


class GrowingLayer(DynamicLayer):
    """A dynamic layer that appends in place: `keys` and `values` are the filled start of larger buffers.

    Cropping shortens those views. Reordering or selecting rows replaces them, and the next update starts new buffers.
    """

    keys: Tensor
    values: Tensor
    _buffers: tuple[Tensor, Tensor] | None = None

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if torch.is_grad_enabled():  # a later write in place would spoil what autograd has saved
            self._buffers = None
            return super().update(key_states, value_states, *args, **kwargs)
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        past, new = self.get_seq_length(), key_states.shape[2]
        if self._buffers is None or not self._has_room(self._buffers[0], past + new):
            capacity = past + new + max(_MIN_SPARE_TOKENS, (past + new) // 4)
            self._buffers = _grown(self.keys, key_states, capacity), _grown(self.values, value_states, capacity)
        keys, values = self._buffers
        if key_states.shape[0] != keys.shape[0]:
            raise ValueError(f"The cache holds {keys.shape[0]} rows, but the input has {key_states.shape[0]}.")
        keys.narrow(2, past, new).copy_(key_states)
        values.narrow(2, past, new).copy_(value_states)
        self.keys, self.values = keys.narrow(2, 0, past + new), values.narrow(2, 0, past + new)
        return self.keys, self.values

    def _has_room(self, buffer: Tensor, length: int) -> bool:
        return (
            self.keys.data_ptr() == buffer.data_ptr()
            and self.keys.shape[0] == buffer.shape[0]
            and length <= buffer.shape[2]
            and (torch.is_inference_mode_enabled() or not buffer.is_inference())
        )


def _grown(held: Tensor, new: Tensor, capacity: int) -> Tensor:
    if not held.numel():
        return new.new_empty(*new.shape[:2], capacity, new.shape[3])
    if (held.shape[1], held.shape[3]) != (new.shape[1], new.shape[3]):
        raise ValueError(f"The cache is from another model: it holds {tuple(held.shape)}, not {tuple(new.shape)}.")
    buffer = new.new_empty(*held.shape[:2], capacity, held.shape[3])
    buffer[:, :, : held.shape[2]] = held
    return buffer


def grow_in_place(cache: Cache) -> None:
    """Upgrade a plain dynamic cache, which copies all that it holds for each new token."""
    if cache.offloading:
        return
    if cache.layer_class_to_replicate is DynamicLayer:
        cache.layer_class_to_replicate = GrowingLayer
    for layer in cache.layers:
        if type(layer) is DynamicLayer:
            layer.__class__ = GrowingLayer
