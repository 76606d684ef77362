"""A cache as sparse attention sees it: each query has only the keys that an indexer chose."""

from collections.abc import Callable

import torch
from torch import Tensor

from mla_moe.modeling import kernels
from mla_moe.modeling.cache.interface import Cached, CacheView
from mla_moe.modeling.kernels.indexer import Selection
from mla_moe.modeling.kernels.metadata import AttentionMetadata
from mla_moe.modeling.kernels.sparse import mask_of, sparse_attention
from mla_moe.modeling.kernels.weights import Weight


def by_slot(cached: Cached) -> tuple[Tensor, Tensor]:
    """The latents and rotary keys, as a `Selection` numbers them."""
    return cached["latent"].flatten(0, -2), cached["rope_key"].flatten(0, -2)


class SparseView(CacheView):
    """For one layer, which has stored its tensors through the view of this `metadata`."""

    def __init__(self, metadata: AttentionMetadata, selection: Selection, absorb: bool) -> None:
        super().__init__(metadata)
        self.selection, self.absorb = selection, absorb

    def of_rows(self, rows: slice, cached: Cached) -> tuple[CacheView, Cached]:
        """A selection's slots are those of the whole cache."""
        return SparseView(self.metadata, Selection(*(each[rows] for each in self.selection)), absorb=True), cached

    def attend_absorbed(self, query: Tensor, cached: Cached, up_projection: Weight, scale: float) -> Tensor:
        return kernels.sparse_latent_attention(query, *by_slot(cached), up_projection, self.selection, scale)

    def attend(
        self,
        query: Tensor,
        cached: Cached,
        expand: Callable[[Tensor], Tensor],
        scale: float,
        dropout: float,
        output_attentions: bool,
    ) -> tuple[Tensor, Tensor | None]:
        if not output_attentions:
            return sparse_attention(query, *by_slot(cached), expand, self.selection, scale, dropout), None
        metadata, shape = self.metadata.on(query.device), cached["latent"].shape[:-1]
        slots = metadata.gather(torch.arange(shape.numel(), device=query.device).view(*shape, 1)).mT
        mask = mask_of(self.selection.slots, shape.numel()).take_along_dim(slots, -1)
        dense = CacheView(AttentionMetadata(metadata.queries, custom=mask[:, None]))
        gathered = {name: metadata.gather(each) for name, each in cached.items()}
        return dense.attend(query, gathered, expand, scale, dropout, output_attentions)
