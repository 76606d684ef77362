"""Runs a padded batch as one row that holds no padding, and perhaps each distinct prompt only once.

Only attention needs to know the rows: prompts attend to themselves, and each row's own part to its prompt and itself.
"""

import torch
from torch import Tensor

from mla_moe.modeling import kernels
from mla_moe.modeling.kernels.visibility import Visibility


class OneRow:
    """Holds the tokens where `kept`, a [batch, columns] mask, is true. `positions` has the same shape."""

    def __init__(self, kept: Tensor, positions: Tensor) -> None:
        self.kept = kept.flatten().nonzero()[:, 0]
        # Each place's token in the packed row. Padding gets any token, and is hidden from attention.
        self.places = (kept.flatten().cumsum(0) - 1).clamp(min=0).view_as(kept)
        self.position_ids = self.pack(positions)

    def pack(self, x: Tensor) -> Tensor:  # [batch, columns, ...] to [1, tokens, ...]
        return x.flatten(0, 1).index_select(0, self.kept.to(x.device))[None]

    def spread(self, x: Tensor, places: Tensor | None = None) -> Tensor:  # [tokens, ...] to [batch, columns, ...]
        places = self.places if places is None else places
        return x.index_select(0, places.flatten().to(x.device)).unflatten(0, places.shape)

    def visibility(self) -> "Visibility | SharedPrompts":
        return Visibility(len(self.kept), documents=self.kept[None] // self.places.shape[1])


class SharedPrompts(OneRow):
    """Rows that agree on their first `prompt_length` columns share all of those but the last `unshared`."""

    def __init__(self, input_ids: Tensor, attention_mask: Tensor | None, prompt_length: int, unshared: int) -> None:
        real = torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask.bool()
        rows, shared = torch.arange(len(real), device=real.device), max(0, prompt_length - unshared)
        groups = input_ids.masked_fill(~real, -1)[:, :prompt_length].unique(dim=0, return_inverse=True)[1]
        owners = torch.full_like(rows, len(rows)).scatter_reduce(0, groups, rows, "amin")[groups]
        is_owner, kept = owners == rows, real.clone()
        kept[:, :shared] &= is_owner[:, None]
        super().__init__(kept, real.cumsum(1) - 1)
        self.places[:, :shared] = self.places[owners, :shared]

        def part(chosen: Tensor, start: int, end: int) -> tuple[Tensor, Tensor, Visibility, Tensor]:
            keys, visible = self.places[chosen, :end], real[chosen, :end]
            visibility = Visibility(end - start, start, None if visible.all() else visible)
            return keys[:, start:], keys, visibility, kept[chosen, start:end]

        prompts = [part(rows[is_owner], 0, shared)] if shared else []
        self._parts = [*prompts, part(rows, shared, real.shape[1])]
        wanted = torch.cat([own.flatten() for *_, own in self._parts]).nonzero()[:, 0]
        self._order = wanted[torch.cat([queries.flatten() for queries, *_ in self._parts])[wanted].argsort()]

    def visibility(self) -> "SharedPrompts":
        return self

    def attention(self, query: Tensor, expanded: Tensor, rope_key: Tensor, scale: float, dropout: float) -> Tensor:
        outs = []
        for queries, keys, visibility, _ in self._parts:
            operands = self.spread(query[0], queries), self.spread(expanded[0], keys), self.spread(rope_key[0], keys)
            outs.append(kernels.attention(*operands, visibility, scale, dropout).flatten(0, 1))
        return torch.cat(outs).index_select(0, self._order.to(query.device))[None]
