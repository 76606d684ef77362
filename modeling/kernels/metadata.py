"""Attention metadata: which keys each new token may attend to, described without a mask of queries by keys."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class VarlenLayout(NamedTuple):
    """A flattened batch as causal sequences of varying length, as flash attention takes it."""

    cu_seqlens_q: Tensor  # [sequences + 1], int32
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int


@dataclass
class AttentionMetadata:
    """A token sees itself, and the real tokens before it in its own document. So no row of scores is ever empty."""

    queries: int
    # The count of cached tokens. As a tensor it is [batch or 1], and unused slots may follow the keys.
    past: int | Tensor = 0
    real: Tensor | None = None  # [batch, keys], False at padding
    documents: Tensor | None = None  # [batch, queries], for packed rows with no past
    custom: Tensor | None = None  # the caller's own [batch, 1 or heads, queries, keys] mask, which replaces the rule
    slots: Tensor | None = None  # [batch, keys or more]: where each key lies in a paged cache's pool
    _mask: Tensor | None = field(default=None, repr=False)
    _keys: int | None = field(default=None, repr=False)
    _varlen: dict[torch.device, VarlenLayout | None] = field(default_factory=dict, repr=False)
    _copies: dict[torch.device, "AttentionMetadata"] = field(default_factory=dict, repr=False)

    def on(self, device: torch.device) -> "AttentionMetadata":
        """The same with its tensors on a GPU that later layers are on. They are copied once for all of those."""
        if device.type != "cuda" or torch.compiler.is_compiling():
            return self
        if device not in self._copies:
            held = {name: getattr(self, name) for name in ("past", "real", "documents", "custom", "slots")}
            moved: dict[str, Any] = {
                name: each.to(device)
                for name, each in held.items()
                if isinstance(each, Tensor) and each.device != device
            }
            if not moved:
                return self
            self._copies[device] = replace(self, **moved, _mask=None, _varlen={}, _copies={})
        return self._copies[device]

    @property
    def follows_padding_alone(self) -> bool:
        return self.documents is None and self.custom is None and self.slots is None

    @property
    def is_causal(self) -> bool:
        """Whether the mask is a plain lower triangle."""
        return self.follows_padding_alone and self.real is None and isinstance(self.past, int) and self.past == 0

    def positions(self, device: torch.device) -> Tensor:  # [batch or 1, queries]
        past = self.past.view(-1, 1).to(device) if isinstance(self.past, Tensor) else self.past
        return torch.arange(self.queries, device=device)[None] + past

    def gather(self, cached: Tensor) -> Tensor:
        """What a cache gave, as [batch, keys, width]."""
        if self.slots is None:
            return cached
        assert isinstance(self.past, Tensor)
        self._keys = self._keys or int(self.past.max()) + self.queries
        return F.embedding(self.slots[:, : self._keys].to(cached.device), cached)

    def varlen_layout(self, batch: int, keys: int, device: torch.device) -> VarlenLayout | None:
        """The rule for the real tokens as causal sequences, if it is that. They are found once for all layers."""
        if device not in self._varlen:
            self._varlen[device] = self._find_varlen_layout(batch, keys, device)
        return self._varlen[device]

    def _find_varlen_layout(self, batch: int, keys: int, device: torch.device) -> VarlenLayout | None:
        is_one_paged_row = self.slots is not None and batch == 1
        keys_end_with_queries = self.past + self.queries == keys if isinstance(self.past, int) else is_one_paged_row
        if self.custom is not None or not keys_end_with_queries:
            return None
        if self.real is None and self.documents is None:
            rows = torch.arange(batch + 1, dtype=torch.int32, device=device)
            return VarlenLayout(rows * self.queries, rows * keys, self.queries, keys)
        if keys != self.queries:
            return None
        owners = torch.arange(batch, device=device)[:, None].expand(batch, keys) * keys
        owners = owners if self.documents is None else owners + self.documents.to(device)
        # A stretch of padding is a sequence of its own, which no real token sees.
        owners = owners if self.real is None else torch.where(self.real.to(device), owners, -1 - owners)
        owners, lengths = owners.flatten().unique_consecutive(return_counts=True)
        if (owners[owners >= 0].diff() == 0).any():  # padding inside a sequence
            return None
        bounds, longest = F.pad(lengths.cumsum(0), (1, 0)).int(), int(lengths.max())
        return VarlenLayout(bounds, bounds, longest, longest)

    def mask(self, keys: int, device: torch.device) -> Tensor:
        """The rule as a [batch or 1, 1, queries, keys] mask, built once for all layers.

        It is boolean, unless the caller's own mask is one of floats to add to the scores.
        """
        if self._mask is None:
            self._mask = self.mask_tile(slice(None), slice(0, keys), device)
        return self._mask.to(device)

    def mask_tile(self, queries: slice, keys: slice, device: torch.device) -> Tensor:
        """A part of `mask`, built anew."""
        if self.custom is not None:
            custom = self.custom[..., queries if self.custom.shape[-2] > 1 else slice(None), keys]
            return custom if custom.is_floating_point() else custom.bool()
        key_slots = torch.arange(keys.start, keys.stop, device=device)
        query_slots = self.positions(device)[:, queries, None]
        earlier = key_slots < query_slots  # [batch or 1, queries, keys]
        if self.real is not None:
            earlier = earlier & self.real[:, None, keys].to(device)
        if self.documents is not None:
            earlier = earlier & (self.documents[:, queries, None] == self.documents[:, None, keys]).to(device)
        return (earlier | (key_slots == query_slots))[:, None]
