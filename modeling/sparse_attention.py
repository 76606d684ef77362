"""DeepSeek Sparse Attention (the V3.2 report, eq. 1-4): MLA, in which a query attends only to its top keys.

A small indexer picks those, with a cached key of its own. No gradient passes through its choice, so it learns by a loss
of its own, to imitate attention. Its inputs are detached, so that loss trains nothing else.
"""

import torch
from torch import Tensor, nn

from mla_moe.configuration.config import Indexing, MlaMoeConfig
from mla_moe.modeling import kernels
from mla_moe.modeling.attention import Attention
from mla_moe.modeling.cache.interface import CacheView
from mla_moe.modeling.cache.sparse import SparseView, by_slot
from mla_moe.modeling.kernels.backends import as_with_gradients
from mla_moe.modeling.kernels.indexer import Selection
from mla_moe.modeling.kernels.sparse import attention_shares, indexer_divergence
from mla_moe.modeling.layers import project


class LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return kernels.layer_norm(x, self.weight, self.bias, self.eps)


class Indexer(nn.Module):
    def __init__(self, config: MlaMoeConfig, indexing: Indexing) -> None:
        super().__init__()
        self.width, self.interleaved = indexing.width, indexing.interleaved
        self.wq_b = nn.Linear(config.q_lora_rank, indexing.heads * self.width, bias=False)
        self.wk = nn.Linear(config.hidden_size, self.width, bias=False)
        self.k_norm = LayerNorm(self.width, eps=1e-6)
        self.weights_proj = nn.Linear(config.hidden_size, indexing.heads, bias=False)

    def key(self, x: Tensor, rotation: Tensor) -> Tensor:  # [batch, tokens, width]: all heads share it
        key = self.k_norm(project(self.wk, x.detach()))
        return kernels.rotate_leading(key[:, :, None], rotation, self.interleaved)[:, :, 0]

    def query(self, x: Tensor, query_latent: Tensor, rotation: Tensor) -> tuple[Tensor, Tensor]:
        """[batch, tokens, heads, width], and each head's weight."""
        query = project(self.wq_b, query_latent.detach()).unflatten(-1, (-1, self.width))
        if x.dtype is torch.float16 and self.weights_proj.weight.dtype is torch.float32:  # as loading keeps it
            x = x.float()
        return kernels.rotate_leading(query, rotation, self.interleaved), project(self.weights_proj, x.detach())


class SparseAttention(Attention):
    """A layer without an indexer takes the choice of the last layer that has one."""

    def __init__(self, config: MlaMoeConfig, layer_idx: int, indexing: Indexing) -> None:
        super().__init__(config, layer_idx)
        self.top_k, self.shares_choice = indexing.top_k, layer_idx + 1 in indexing.shared_layers
        self.source = max(index for index in range(layer_idx + 1) if index not in indexing.shared_layers)
        self.indexer = Indexer(config, indexing) if self.source == layer_idx else None

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        rotation: Tensor,
        cache_view: CacheView,
        output_attentions: bool = False,
        output_indexer_loss: bool = False,
    ) -> tuple[Tensor | None, ...]:
        """With `output_indexer_loss`, an indexer that is being trained adds its [batch, tokens] loss to the outputs."""
        indexer, query_latent = self.indexer, self._query_latent(x)
        learns = output_indexer_loss and indexer is not None and any(p.requires_grad for p in indexer.parameters())
        query, new = self._query_and_latents(x, query_latent, rotation)
        if indexer is not None:
            key = indexer.key(x, rotation).to(new["latent"].dtype)
            new["index_key"] = key if learns else key.detach()
        cached = cache_view.store(self.layer_idx, **new)

        # With no more keys than it may choose, attention is dense. But where the server fixes the expanded form, so
        # that rounding does not depend on the other rows, a short row must go the way of a long one.
        keys = cache_view.most_keys(cached)
        is_sparse = keys > self.top_k or (cache_view.is_kept and cache_view.absorb is False)
        if not (is_sparse or learns):
            return self._attend(query, cached, cache_view, output_attentions)

        if indexer is None:
            selection = Selection(*(each.to(x.device) for each in cache_view.selections[self.source]))
        else:
            index_query, weights = indexer.query(x, query_latent, rotation)
            selection = cache_view.select(index_query, cached["index_key"], weights, min(keys, self.top_k))
            self._share(selection, cache_view)
        if is_sparse:
            absorb = cache_view.is_kept or self._choosing_latents_is_cheaper(keys)
            cache_view = SparseView(cache_view.metadata, selection, absorb)
        outputs = self._attend(query, cached, cache_view, output_attentions)
        if not learns:
            return outputs
        with torch.no_grad(), as_with_gradients():  # recomputation must meet the same ops
            shares = attention_shares(query, *by_slot(cached), self._expand, selection, self.scale)
        return *outputs, indexer_divergence(index_query, cached["index_key"].flatten(0, -2), weights, selection, shares)

    def _share(self, selection: Selection, cache_view: CacheView) -> None:
        if not self.training:  # backward may run an earlier layer again
            cache_view.selections.clear()
        if self.shares_choice:
            cache_view.selections[self.layer_idx] = selection

    def _choosing_latents_is_cheaper(self, keys: int) -> bool:
        """Compare multiplications per query and head. Expanded, a tile of queries reads up to all the earlier keys."""
        return self.top_k * (2 * self.rank + self.rope) < keys / 2 * (self.nope + self.rope + self.value_width)
