"""The cache holds each token's normed latent (as `keys`) and rotary key (as `values`), and nothing per head.

That is the layout of transformers' own caches for this model, so any of them can be passed in.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer, StaticLayer

from mla_moe.configuration import MlaMoeConfig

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
        keys, values = self.reserve(past + new, key_states, value_states)
        if key_states.shape[0] != keys.shape[0]:
            raise ValueError(f"The cache holds {keys.shape[0]} rows, but the input has {key_states.shape[0]}.")
        keys.narrow(2, past, new).copy_(key_states)
        values.narrow(2, past, new).copy_(value_states)
        self.keys, self.values = keys.narrow(2, 0, past + new), values.narrow(2, 0, past + new)
        return self.keys, self.values

    def reserve(self, length: int, keys_like: Tensor, values_like: Tensor) -> tuple[Tensor, Tensor]:
        """Buffers that start with what is held, and have room for at least `length` tokens."""
        if self._buffers is None or not self._has_room(self._buffers[0], length):
            capacity = length + max(_MIN_SPARE_TOKENS, length // 4)
            self._buffers = _grown(self.keys, keys_like, capacity), _grown(self.values, values_like, capacity)
        return self._buffers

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


def layer_kinds(cache: Cache) -> set[type | None]:
    """The classes of the layers that it has, or else will make."""
    return {type(layer) for layer in cache.layers} or {cache.layer_class_to_replicate}


def has_fixed_slots(cache: Cache | None) -> bool:
    """Whether `FixedSlots` can stand in for this cache, once it has been through the model."""
    if cache is None or cache.offloading:
        return False
    grow_in_place(cache)
    return layer_kinds(cache) in ({GrowingLayer}, {StaticLayer})


class FixedSlots:
    """A filled cache as a captured step needs it: at fixed addresses, and with its length on the device."""

    def __init__(self, cache: Cache, spare: int) -> None:
        self.layers = cache.layers
        self.filled = int(cache.get_seq_length())
        self.static = isinstance(self.layers[0], StaticLayer)
        self.buffers = [
            (layer.keys, layer.values) if self.static else layer.reserve(self.filled + spare, layer.keys, layer.values)
            for layer in self.layers
        ]
        self.capacity = min(keys.shape[2] for keys, _ in self.buffers)
        if self.is_full:
            raise ValueError(f"The static cache has room for {self.capacity} tokens, not {self.filled + 1}.")
        self.buffers = [(keys[:, :, : self.capacity], values[:, :, : self.capacity]) for keys, values in self.buffers]
        # The reference attention gives unused slots a weight of zero, which would not cancel a stray NaN.
        torch._foreach_zero_([buffer[:, :, self.filled :] for pair in self.buffers for buffer in pair])
        self.length = torch.full((1,), self.filled, device=self.buffers[0][0].device)

    @property
    def is_full(self) -> bool:
        return self.filled >= self.capacity

    def update(self, latent: Tensor, rope_key: Tensor, layer_idx: int) -> tuple[Tensor, Tensor]:
        keys, values = self.buffers[layer_idx]
        return keys.index_copy_(2, self.length, latent), values.index_copy_(2, self.length, rope_key)

    def note_step(self) -> None:
        """Tell the cache itself of the token that a replay has written."""
        self.filled += 1
        if self.static:
            torch._foreach_add_([layer.cumulative_length for layer in self.layers], 1)
            return
        for layer, (keys, values) in zip(self.layers, self.buffers, strict=True):
            layer.keys, layer.values = keys.narrow(2, 0, self.filled), values.narrow(2, 0, self.filled)


def check_fit(cache: Cache, config: MlaMoeConfig) -> None:
    """Refuse a cache that another model has filled, as far as its shape tells."""
    filled = [layer for layer in cache.layers if layer.is_initialized and layer.keys.ndim == 4]
    if not filled:
        return
    held = len(filled), filled[0].keys.shape[1], filled[0].keys.shape[3], filled[0].values.shape[3]
    if held != (own := (config.num_hidden_layers, 1, config.kv_lora_rank, config.qk_rope_head_dim)):
        raise ValueError(f"The cache is from another model: its layers, heads and two widths are {held}, not {own}.")


def open_for(cache: Cache | FixedSlots | None, tokens: int, config: MlaMoeConfig) -> tuple[int | Tensor, int]:
    """Make the cache ready for new tokens. Returns how many it holds, and how many slots attention will get."""
    if cache is None:
        return 0, tokens
    if isinstance(cache, FixedSlots):
        return cache.length, cache.capacity
    grow_in_place(cache)
    past, capacity = cache.get_seq_length(), cache.get_max_length(0)
    if isinstance(past, Tensor) and torch.compiler.is_compiling():
        return past.clone(), capacity  # a static cache advances its own count in place
    if past := int(past):
        check_fit(cache, config)
    if 0 <= capacity < past + tokens:
        raise ValueError(f"The static cache has room for {capacity} tokens, not {past + tokens}.")
    return past, past + tokens
