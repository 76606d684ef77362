"""Multi-head latent attention (eq. 1-11).

Every head's keys and values come from one small latent per token, and position travels on one rotary key that all
heads share. Those two are all that is cached.
"""

from torch import Tensor, nn
from transformers.cache_utils import Cache
from transformers.modeling_rope_utils import yarn_apply_mscale

from mla_moe.configuration import MlaMoeConfig
from mla_moe.modeling import kernels
from mla_moe.modeling.adapters import effective_weight
from mla_moe.modeling.kernels.visibility import Visibility
from mla_moe.modeling.layers import Linear, RMSNorm, project
from mla_moe.modeling.paged import PagedCache
from mla_moe.modeling.shared import SharedPrompts

# As in the released code and in transformers, the two latent norms ignore `rms_norm_eps`.
LATENT_NORM_EPS = 1e-6


class Attention(nn.Module):
    def __init__(self, config: MlaMoeConfig, layer_idx: int) -> None:
        super().__init__()
        self.layer_idx = layer_idx
        self.rank, self.rope = config.kv_lora_rank, config.qk_rope_head_dim
        self.nope, self.value_width = config.qk_nope_head_dim, config.v_head_dim
        self.low_rank_query = config.q_lora_rank is not None
        self.interleaved = bool(config.rope_interleave)
        self.dropout = config.attention_dropout or 0.0
        self.scale = yarn_apply_mscale(config.rope_parameters, (self.nope + self.rope) ** -0.5)

        hidden, heads, bias = config.hidden_size, config.num_attention_heads, config.attention_bias
        if self.low_rank_query:
            self.q_a_proj = Linear(hidden, config.q_lora_rank, bias=bias)
            self.q_a_layernorm = RMSNorm(config.q_lora_rank, LATENT_NORM_EPS)
            self.q_b_proj = Linear(config.q_lora_rank, heads * (self.nope + self.rope), bias=False)
        else:
            self.q_proj = Linear(hidden, heads * (self.nope + self.rope), bias=False)
        self.kv_a_proj_with_mqa = Linear(hidden, self.rank + self.rope, bias=bias)
        self.kv_a_layernorm = RMSNorm(self.rank, LATENT_NORM_EPS)
        self.kv_b_proj = Linear(self.rank, heads * (self.nope + self.value_width), bias=False)
        self.o_proj = Linear(heads * self.value_width, hidden, bias=bias)

    def forward(
        self,
        x: Tensor,  # [batch, tokens, hidden]
        rotation: Tensor,
        visibility: Visibility | SharedPrompts,
        cache: Cache | PagedCache | None = None,
        output_attentions: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        batch, tokens, _ = x.shape
        if self.low_rank_query:
            query = project(self.q_b_proj, self.q_a_layernorm(project(self.q_a_proj, x)))
        else:
            query = project(self.q_proj, x)
        query = query.view(batch, tokens, -1, self.nope + self.rope)
        latent, rope_key = project(self.kv_a_proj_with_mqa, x).split_with_sizes((self.rank, self.rope), -1)
        latent = self.kv_a_layernorm(latent)
        query, rope_key = kernels.rotate(query, rope_key, rotation, self.interleaved)
        dropout, weights = self.dropout if self.training else 0.0, None
        if isinstance(visibility, SharedPrompts):
            out = visibility.attention(query, self._expand(latent), rope_key, self.scale, dropout)
            return project(self.o_proj, out.flatten(2)), None
        if cache is not None:
            latent, rope_key = self._with_cached(latent, rope_key, cache, visibility)

        keys, fixed = latent.shape[1], None
        if isinstance(cache, PagedCache):
            keys, fixed = cache.longest, cache.pool.in_latent_space
        absorbing = self._latent_is_cheaper(tokens, keys) if fixed is None else fixed
        absorbing = absorbing and not (dropout or output_attentions)
        if absorbing and (up_projection := effective_weight(self.kv_b_proj)) is not None:
            out = kernels.latent_attention(query, latent, rope_key, up_projection, visibility, self.scale)
        else:
            expanded, rope_key = self._expand(visibility.in_order(latent)), visibility.in_order(rope_key)
            out = kernels.attention(query, expanded, rope_key, visibility, self.scale, dropout)
            if output_attentions:
                weights = kernels.attention_weights(query, expanded, rope_key, visibility, self.scale).to(out.dtype)
        return project(self.o_proj, out.flatten(2)), weights

    def _expand(self, latent: Tensor) -> Tensor:
        return project(self.kv_b_proj, latent).unflatten(-1, (-1, self.nope + self.value_width))

    def _with_cached(
        self, latent: Tensor, rope_key: Tensor, cache: Cache | PagedCache, visibility: Visibility
    ) -> tuple[Tensor, Tensor]:
        if rope_key.dtype != latent.dtype:  # under autocast
            rope_key = rope_key.to(latent.dtype)
        if isinstance(cache, PagedCache):
            return cache.store(self.layer_idx, latent, rope_key, visibility)
        latent, rope_key = cache.update(latent.unsqueeze(1), rope_key.unsqueeze(1), self.layer_idx)
        latent, rope_key = latent.squeeze(1), rope_key.squeeze(1)
        if isinstance(visibility.past, int) and latent.shape[1] > (filled := visibility.past + visibility.queries):
            return latent[:, :filled], rope_key[:, :filled]  # a static cache hands back its unused slots too
        return latent, rope_key

    def _latent_is_cheaper(self, queries: int, keys: int) -> bool:
        """Compare multiplications per head: one form up-projects each query, the other each key."""
        up_projection = self.rank * (self.nope + self.value_width)
        in_latent_space = queries * (up_projection + keys * (2 * self.rank + self.rope))
        expanded = keys * (up_projection + queries * (self.nope + self.rope + self.value_width))
        return queries < keys and in_latent_space < expanded
