"""Multi-head latent attention (eq. 1-11).

Every head's keys and values come from one small latent per token, and position travels on one rotary key that all
heads share. Those two are all that is cached.
"""

from torch import Tensor, nn
from transformers.modeling_rope_utils import yarn_apply_mscale

from mla_moe.configuration import MlaMoeConfig
from mla_moe.modeling import kernels
from mla_moe.modeling.cache.interface import Cached, CacheView
from mla_moe.modeling.layers import RMSNorm, effective_weight, project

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
        self.scales_queries = config.extras().query_scaling is not None
        self.dropout = config.attention_dropout or 0.0
        self.scale = yarn_apply_mscale(config.rope_parameters, (self.nope + self.rope) ** -0.5)

        hidden, heads, bias = config.hidden_size, config.num_attention_heads, config.attention_bias
        if self.low_rank_query:
            self.q_a_proj = nn.Linear(hidden, config.q_lora_rank, bias=bias)
            self.q_a_layernorm = RMSNorm(config.q_lora_rank, LATENT_NORM_EPS)
            self.q_b_proj = nn.Linear(config.q_lora_rank, heads * (self.nope + self.rope), bias=False)
        else:
            self.q_proj = nn.Linear(hidden, heads * (self.nope + self.rope), bias=False)
        self.kv_a_proj_with_mqa = nn.Linear(hidden, self.rank + self.rope, bias=bias)
        self.kv_a_layernorm = RMSNorm(self.rank, LATENT_NORM_EPS)
        self.kv_b_proj = nn.Linear(self.rank, heads * (self.nope + self.value_width), bias=False)
        self.o_proj = nn.Linear(heads * self.value_width, hidden, bias=bias)

    def forward(
        self,
        x: Tensor,  # [batch, tokens, hidden]
        rotation: Tensor,
        cache_view: CacheView,
        output_attentions: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        query, new = self._query_and_latents(x, self._query_latent(x), rotation)
        return self._attend(query, cache_view.store(self.layer_idx, **new), cache_view, output_attentions)

    def _query_latent(self, x: Tensor) -> Tensor:
        return self.q_a_layernorm(project(self.q_a_proj, x)) if self.low_rank_query else x

    def _query_and_latents(self, x: Tensor, query_latent: Tensor, rotation: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The [batch, tokens, heads, nope + rope] query, and the tensors to cache."""
        query = project(self.q_b_proj if self.low_rank_query else self.q_proj, query_latent)
        if self.scales_queries:
            rotation, query_scale = rotation.split_with_sizes((self.rope, 1), -1)
            query = kernels.scale(query, query_scale)
        query = query.view(*x.shape[:2], -1, self.nope + self.rope)
        latent, rope_key = project(self.kv_a_proj_with_mqa, x).split_with_sizes((self.rank, self.rope), -1)
        latent = self.kv_a_layernorm(latent)
        query, rope_key = kernels.rotate(query, rope_key, rotation, self.interleaved)
        return query, {"latent": latent, "rope_key": rope_key.to(latent.dtype)}

    def _attend(
        self, query: Tensor, cached: Cached, cache_view: CacheView, output_attentions: bool
    ) -> tuple[Tensor, Tensor | None]:
        dropout, absorb = self.dropout if self.training else 0.0, cache_view.absorb
        if absorb is None:
            absorb = self._absorbing_is_cheaper(query.shape[1], cache_view.count_keys(cached))
        if absorb and not (dropout or output_attentions) and (up := effective_weight(self.kv_b_proj)) is not None:
            attend = cache_view.attend_by_rows if isinstance(up, list) else cache_view.attend_absorbed
            out, weights = attend(query, cached, up, self.scale), None
        else:
            out, weights = cache_view.attend(query, cached, self._expand, self.scale, dropout, output_attentions)
        return project(self.o_proj, out.flatten(2)), weights

    def _expand(self, latent: Tensor) -> Tensor:
        return project(self.kv_b_proj, latent).unflatten(-1, (-1, self.nope + self.value_width))

    def _absorbing_is_cheaper(self, queries: int, keys: int) -> bool:
        """Compare multiplications per head: one form up-projects each query, the other each key."""
        up_projection = self.rank * (self.nope + self.value_width)
        in_latent_space = queries * (up_projection + keys * (2 * self.rank + self.rope))
        expanded = keys * (up_projection + queries * (self.nope + self.rope + self.value_width))
        return queries < keys and in_latent_space < expanded
