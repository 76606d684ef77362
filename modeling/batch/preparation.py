"""Turns the arguments of `forward` into what every layer takes. The choice of a faster layout is made only here."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers.generation.continuous_batching.cache import PagedAttentionCache
from transformers.utils.generic import is_flash_attention_requested

from mla_moe.modeling.batch.masks import continuous_batching_metadata, in_window, metadata_for, positions_within
from mla_moe.modeling.batch.packing import Packing, Unpadding
from mla_moe.modeling.batch.prefix_sharing import PrefixSharing
from mla_moe.modeling.batch.sequences import real_tokens
from mla_moe.modeling.cache.contiguous import ContiguousView, measure
from mla_moe.modeling.cache.interface import CacheView
from mla_moe.modeling.cache.paged import PagedCache
from mla_moe.modeling.compat.torch_internals import is_unhooked
from mla_moe.modeling.kernels.backends import is_tracing

_INNER_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")
_MOST_REAL_TO_UNPAD = 0.95  # with less padding, the copies would cost as much as it does


@dataclass
class Batch:
    """What all the layers of one pass share."""

    packing: Packing
    rotation: Tensor
    cache_view: CacheView
    counted: Tensor | None  # [batch, columns or more]: the tokens that count toward the experts' load, if not all
    output_attentions: bool
    output_routing: bool
    is_inspected: bool  # whether the caller wants outputs from inside the layers
    is_recorded: bool = False  # as part of a longer pass
    forced_experts: dict[int, Tensor] = field(default_factory=dict)  # by layer
    indexer_losses: list[Tensor] | None = None  # if they are wanted, the layers' [batch, tokens] losses join this list

    def layer_inputs(self, index: int) -> dict[str, Any]:
        return {
            "rotation": self.rotation,
            "cache_view": self.cache_view,
            "output_attentions": self.output_attentions,
            "output_routing": self.output_routing,
            "forced_experts": self.forced_experts.get(index),
        } | ({} if self.indexer_losses is None else {"output_indexer_loss": True})


def trains_indexers(model: Any, options: Mapping[str, Any]) -> bool:
    """Whether a pass gives the indexers' losses. Whoever computes the objective asks for the routing."""
    is_learning = model.training and torch.is_grad_enabled()
    return bool(is_learning and options.get("output_routing") and getattr(model.config, "indexer_loss_weight", 0))


def _is_inspected(config: Any, options: Mapping[str, Any]) -> bool:
    asked = (options.get(name, getattr(config, name, None)) for name in _INNER_OUTPUTS)
    return any(each is not None and each is not False for each in asked)  # a number selects hidden states


def _is_causal(config: Any, options: Mapping[str, Any]) -> bool:
    return options.get("is_causal", getattr(config, "is_causal", None)) is not False


def choose_packing(
    model: Any,
    hidden: Tensor,
    input_ids: Tensor | None,
    attention_mask: Tensor | None,
    position_ids: Tensor | None,
    cache: Any,
    options: Mapping[str, Any],
) -> Packing:
    """Prefix sharing where `prompt_length` asks for it, and on a CPU unpadding where nobody would see it."""
    config, prompt_length = model.config, options.get("prompt_length")
    is_plain = cache is None and position_ids is None
    if prompt_length and (input_ids is None or not is_plain):
        raise ValueError("prompt_length needs input_ids, use_cache=False and no position_ids.")
    if not is_plain or is_tracing() or _is_inspected(config, options) or not _is_causal(config, options):
        return Packing()
    if prompt_length and input_ids is not None:
        # An MTP module reads later tokens, and its last prompt positions have targets in the completion.
        return PrefixSharing(input_ids, attention_mask, prompt_length, config.num_nextn_predict_layers + 1)
    # A GPU would have to wait for the count of tokens.
    if attention_mask is None or attention_mask.shape != hidden.shape[:2] or not hidden.is_cpu:
        return Packing()
    real = attention_mask.bool()
    if model.rotary_emb.depends_on_length or not 0 < real.float().mean() < _MOST_REAL_TO_UNPAD:
        return Packing()
    if not all(map(is_unhooked, (*model.layers.modules(), model.norm))):
        return Packing()
    return Unpadding(real, torch.arange(real.shape[1], device=real.device).expand_as(real))


def _open_cache(
    config: Any, hidden: Tensor, mask: Tensor | None, position_ids: Tensor | None, cache: Any, options: Any
) -> CacheView:
    tokens = hidden.shape[1]
    if isinstance(cache, PagedCache):
        return cache.open(hidden)
    if isinstance(cache, PagedAttentionCache):
        if config.extras().indexer:
            raise ValueError("transformers' continuous batching has no room for an indexer's keys. Use mla-moe serve.")
        return ContiguousView(continuous_batching_metadata(tokens, mask, options), cache, options)
    # Stock's other kinds of attention ignore these bounds.
    if mask is None and options.get("cu_seq_lens_q") is not None and is_flash_attention_requested(config):
        position_ids = positions_within(options["cu_seq_lens_q"], hidden)
    past, keys = (0, tokens) if cache is None else measure(cache, tokens, config)
    metadata = metadata_for(hidden, past, keys, mask, position_ids, _is_causal(config, options))
    if cache is None:
        return CacheView(metadata)
    if dropped := cache.get_mask_sizes(tokens, 0)[1]:
        metadata = in_window(metadata, dropped, hidden.device)
    return ContiguousView(metadata, cache, options)


def prepare_batch(
    model: Any,
    hidden: Tensor,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    cache: Any = None,
    packing: Packing | None = None,
    **options: Any,
) -> Batch:
    """For a pass of an `MlaMoeModel` over `hidden`, which is not yet packed. `options` are those of its `forward`."""
    config, packing = model.config, packing or Packing()
    if isinstance(packing, Unpadding):
        cache_view, position_ids = packing.cache_view(), packing.position_ids
    else:
        cache_view = _open_cache(config, hidden, attention_mask, position_ids, cache, options)
    if position_ids is None:
        position_ids = cache_view.positions(hidden.device)
    forced = options.get("forced_experts")
    return Batch(
        packing,
        model.rotary_emb(position_ids),
        cache_view,
        counted=None if (real := real_tokens(attention_mask)) is None else real[:, -hidden.shape[1] :],
        output_attentions=bool(options.get("output_attentions", config.output_attentions)),
        output_routing=bool(options.get("output_routing")),
        is_inspected=_is_inspected(config, options),
        forced_experts={}
        if forced is None
        else dict(enumerate(packing.pack(forced).unbind(2), config.first_k_dense_replace)),
        indexer_losses=[] if trains_indexers(model, options) else None,
    )
