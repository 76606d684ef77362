"""What attention asks of a cache: to store a pass's named tensors, and to attend over all that it then holds."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from mla_moe.modeling import kernels
from mla_moe.modeling.kernels.backends import is_tracing
from mla_moe.modeling.kernels.indexer import Selection
from mla_moe.modeling.kernels.metadata import AttentionMetadata
from mla_moe.modeling.kernels.weights import Weight

Cached = Mapping[str, Tensor]  # one layer's tensors, laid out as only the view that returned them knows


class CacheView:
    """A cache as one forward pass sees it. This base class is a pass with no cache.

    Attributes:
        metadata: Which keys each of the pass's tokens may attend to.
        absorb: Whether attention must run in latent space, or must not. `None` leaves it to choose the cheaper form.
        is_kept: Whether the stored tensors outlive the pass, so that running a layer twice would store them twice.
        selections: In sparse attention, the keys that a layer has chosen for later layers too, by its index.
    """

    absorb: bool | None = None
    is_kept = False

    def __init__(self, metadata: AttentionMetadata) -> None:
        self.metadata = metadata
        self.selections: dict[int, Selection] = {}

    def positions(self, device: torch.device) -> Tensor:  # [batch or 1, tokens]
        """Those of the pass's tokens, where the caller gives none."""
        return self.metadata.positions(device)

    def store(self, layer_idx: int, **new: Tensor) -> Cached:
        """Append [batch, tokens, width] tensors to a layer's cache, and return all that it holds."""
        return new

    def count_keys(self, cached: Cached) -> int:
        """The length of the longest sequence, with its new tokens."""
        return cached["latent"].shape[1]

    def most_keys(self, cached: Cached) -> int:
        """No query sees more, in this pass or in a replay of it."""
        batch, keys, _ = (latent := cached["latent"]).shape
        is_packed = self.metadata.documents is not None and not is_tracing()
        layout = self.metadata.varlen_layout(batch, keys, latent.device) if is_packed else None
        return keys if layout is None else layout.max_seqlen_k

    def select(self, query: Tensor, key: Tensor, weights: Tensor, count: int) -> Selection:
        """An indexer's top keys for each token. `key` is the cached one."""
        return kernels.top_keys(query, key, weights, self.metadata.on(query.device), count)

    def of_rows(self, rows: slice, cached: Cached) -> tuple["CacheView", Cached]:
        """What absorbed attention takes for some rows of the batch."""
        metadata = self.metadata.on(cached["latent"].device)
        past = metadata.past[rows] if isinstance(metadata.past, Tensor) else metadata.past
        real, slots = (None if each is None else each[rows] for each in (metadata.real, metadata.slots))
        own = cached if slots is not None else {name: each[rows] for name, each in cached.items()}
        return CacheView(AttentionMetadata(metadata.queries, past, real, slots=slots)), own

    def attend_by_rows(self, query: Tensor, cached: Cached, runs: list[tuple[slice, Weight]], scale: float) -> Tensor:
        """`attend_absorbed` with several adapters: each run of rows has an up-projection of its own."""
        outs = []
        for rows, up_projection in runs:
            view, own = self.of_rows(rows, cached)
            outs.append(view.attend_absorbed(query[rows], own, up_projection, scale))
        return kernels.concatenate(*outs)

    def attend_absorbed(self, query: Tensor, cached: Cached, up_projection: Weight, scale: float) -> Tensor:
        """Attention over the latents themselves."""
        latent, rope_key = cached["latent"], cached["rope_key"]
        return kernels.latent_attention(query, latent, rope_key, up_projection, self.metadata.on(query.device), scale)

    def attend(
        self,
        query: Tensor,
        cached: Cached,
        expand: Callable[[Tensor], Tensor],
        scale: float,
        dropout: float,
        output_attentions: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """Attention over each head's keys and values, which `expand` makes from the latents; and its weights."""
        metadata = self.metadata.on(query.device)
        latent, rope_key = metadata.gather(cached["latent"]), metadata.gather(cached["rope_key"])
        operands = query, expand(latent), rope_key, metadata, scale, dropout
        return kernels.attention_with_weights(*operands) if output_attentions else (kernels.attention(*operands), None)
