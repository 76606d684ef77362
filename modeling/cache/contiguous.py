"""transformers' own caches, which hold two padded [batch, 1, tokens, width] tensors for each layer.

As with the stock model, `keys` are the normed latents and `values` the rotary keys, so any such cache can be passed in.
Any further cached tensor lies beside the rotary keys.
"""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer, StaticLayer

from mla_moe.configuration import MlaMoeConfig
from mla_moe.modeling.cache.interface import Cached, CacheView
from mla_moe.modeling.kernels.metadata import AttentionMetadata


def to_keys_and_values(tensors: Cached) -> tuple[Tensor, Tensor]:
    first, *rest = tensors.values()
    return first.unsqueeze(1), (rest[0] if len(rest) == 1 else torch.cat(rest, -1)).unsqueeze(1)


def from_keys_and_values(keys: Tensor, values: Tensor, widths: Mapping[str, int]) -> dict[str, Tensor]:
    """A layer may lack the last of the tensors that `widths` names."""
    ends = list(accumulate(list(widths.values())[1:-1]))
    parts = keys.squeeze(1), *values.squeeze(1).tensor_split(ends, -1)
    return {name: part for name, part in zip(widths, parts, strict=True) if part.shape[-1]}


class ContiguousView(CacheView):
    """`options` are the forward pass's keyword arguments, by which continuous batching tells its cache what to read."""

    is_kept = True

    def __init__(self, metadata: AttentionMetadata, cache: Any, options: Mapping[str, Any]) -> None:
        super().__init__(metadata)
        self.cache, self.options = cache, options

    def store(self, layer_idx: int, **new: Tensor) -> Cached:
        keys, values = self.cache.update(*to_keys_and_values(new), layer_idx, kwargs=dict(self.options))
        past, queries = self.metadata.past, self.metadata.queries
        if isinstance(self.cache, Cache) and isinstance(past, int) and keys.shape[2] > past + queries:
            keys, values = keys[:, :, : past + queries], values[:, :, : past + queries]  # a static cache's unused slots
        return from_keys_and_values(keys, values, {name: each.shape[-1] for name, each in new.items()})


def is_plain(cache: Any) -> bool:
    """Whether it holds its tokens as they came: not quantized, offloaded or in a window."""
    if not isinstance(cache, Cache) or cache.offloading:
        return False
    kinds = {type(layer) for layer in cache.layers} or {cache.layer_class_to_replicate}
    return kinds in ({DynamicLayer}, {StaticLayer})


def check_fit(cache: Cache, config: MlaMoeConfig) -> None:
    """Refuse a cache that another model has filled, as far as its shape tells."""
    filled = [layer for layer in cache.layers if layer.is_initialized and layer.keys.ndim == 4]
    if not filled:
        return
    first, *rest = config.cached_widths().values()
    held = len(filled), filled[0].keys.shape[1], filled[0].keys.shape[3], filled[0].values.shape[3]
    if held != (own := (config.num_hidden_layers, 1, first, sum(rest))):
        raise ValueError(f"The cache is from another model: its layers, heads and two widths are {held}, not {own}.")


def measure(cache: Any, tokens: int, config: MlaMoeConfig) -> tuple[int | Tensor, int]:
    """How many tokens the cache has seen, and how many slots there will be once `tokens` more are in it."""
    past, keys = cache.get_query_offset(0), sum(cache.get_mask_sizes(tokens, 0))
    if isinstance(past, Tensor) and (torch.compiler.is_compiling() or not isinstance(cache, Cache)):
        return past.clone(), keys  # it stays on the device, where the cache will advance it in place
    past = int(past) if isinstance(past, Tensor) else past
    if past and not torch.compiler.is_compiling():
        check_fit(cache, config)
    if keys < past + tokens:
        raise ValueError(f"The cache has room for {keys} tokens, not {past + tokens}.")
    return past, past + tokens
