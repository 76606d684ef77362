"""Computes each distinct prompt of a batch once, as in a GRPO group.

Attention takes two calls: the prompts attend to themselves, and then each row's own tokens to its prompt and itself.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mla_moe.modeling import kernels
from mla_moe.modeling.batch.packing import Unpadding, select_tokens
from mla_moe.modeling.cache.interface import Cached, CacheView
from mla_moe.modeling.kernels.indexer import Selection
from mla_moe.modeling.kernels.metadata import AttentionMetadata


class _Call(NamedTuple):
    queries: Tensor  # [rows, queries], indices in the packed row
    keys: Tensor  # [rows, keys], likewise
    metadata: AttentionMetadata
    wanted: Tensor  # [rows, queries], False at padding


class PrefixSharing(Unpadding):
    """Rows that agree on their first `prompt_length` columns share all of those but the last `unshared`."""

    def __init__(self, input_ids: Tensor, attention_mask: Tensor | None, prompt_length: int, unshared: int) -> None:
        real = torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask.bool()
        rows, shared = torch.arange(len(real), device=real.device), max(0, prompt_length - unshared)
        groups = input_ids.masked_fill(~real, -1)[:, :prompt_length].unique(dim=0, return_inverse=True)[1]
        owners = torch.full_like(rows, len(rows)).scatter_reduce(0, groups, rows, "amin")[groups]
        is_owner, kept = owners == rows, real.clone()
        kept[:, :shared] &= is_owner[:, None]
        super().__init__(kept, real.cumsum(1) - 1)
        self.indices[:, :shared] = self.indices[owners, :shared]

        def call(chosen: Tensor, start: int, end: int) -> _Call:
            keys, visible = self.indices[chosen, :end], real[chosen, :end]
            metadata = AttentionMetadata(end - start, start, None if visible.all() else visible)
            return _Call(keys[:, start:], keys, metadata, kept[chosen, start:end])

        prompts = [call(rows[is_owner], 0, shared)] if shared else []
        self._view = _SharedView([*prompts, call(rows, shared, real.shape[1])])

    def cache_view(self) -> CacheView:
        return self._view


class _SharedView(CacheView):
    absorb = False

    def __init__(self, calls: list[_Call]) -> None:
        self.calls = calls
        wanted = torch.cat([call.wanted.flatten() for call in calls]).nonzero()[:, 0]
        self.order = wanted[torch.cat([call.queries.flatten() for call in calls])[wanted].argsort()]
        super().__init__(AttentionMetadata(len(self.order)))

    def most_keys(self, cached: Cached) -> int:
        return self.calls[-1].keys.shape[1]

    def select(self, query: Tensor, key: Tensor, weights: Tensor, count: int) -> Selection:
        parts = []
        for queries, keys, metadata, _wanted in self.calls:
            operands = select_tokens(query, queries), select_tokens(key, keys), select_tokens(weights, queries)
            slots, last = kernels.top_keys(*operands, metadata.on(query.device), count)
            parts.append((keys.to(slots.device).take(slots), last))
        return Selection(*map(self._packed, zip(*parts, strict=True)))

    def _packed(self, parts: Sequence[Tensor]) -> Tensor:
        """From a [rows, queries, ...] tensor for each call, to [1, tokens, ...]."""
        return torch.cat([part.flatten(0, 1) for part in parts]).index_select(0, self.order.to(parts[0].device))[None]

    def attend(
        self, query: Tensor, cached: Cached, expand: Callable[[Tensor], Tensor], scale: float, dropout: float, _: bool
    ) -> tuple[Tensor, None]:
        expanded, outs = expand(cached["latent"]), []
        for queries, keys, metadata, _wanted in self.calls:
            operands = select_tokens(expanded, keys), select_tokens(cached["rope_key"], keys), metadata.on(query.device)
            outs.append(kernels.attention(select_tokens(query, queries), *operands, scale, dropout))
        return self._packed(outs), None
