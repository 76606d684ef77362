"""One pre-norm block: attention, then a dense MLP in the first layers and MoE in the rest."""

import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from mla_moe.configuration import FAMILY, MlaMoeConfig
from mla_moe.modeling import kernels
from mla_moe.modeling.attention import Attention
from mla_moe.modeling.cache.interface import CacheView
from mla_moe.modeling.kernels.routing import Routing
from mla_moe.modeling.layers import MLP, RMSNorm, scaled
from mla_moe.modeling.moe import MoE
from mla_moe.modeling.recompute import recomputed
from mla_moe.modeling.sparse_attention import SparseAttention

# The hidden states, or a tuple of those and what else was asked for: an MoE layer's three `Routing` fields, and an
# indexer's loss. The tuple is flat because reentrant checkpointing tracks gradients through no nested output.
LayerOutput = Tensor | tuple[Tensor, ...]


def split_output(output: LayerOutput) -> tuple[Tensor, Routing | None, list[Tensor]]:
    hidden, *rest = output if isinstance(output, tuple) else (output,)
    return (hidden, Routing(*rest[:3]), rest[3:]) if len(rest) >= 3 else (hidden, None, rest)


def join_output(hidden: Tensor, routing: Routing | None, indexer_loss: list[Tensor]) -> LayerOutput:
    return (hidden, *(routing or ()), *indexer_loss) if routing or indexer_loss else hidden


class DecoderLayer(GradientCheckpointingLayer):
    def __init__(self, config: MlaMoeConfig, layer_idx: int) -> None:
        super().__init__()
        self.is_moe = layer_idx >= config.first_k_dense_replace
        extras = config.extras()
        self.self_attn = (
            SparseAttention(config, layer_idx, extras.indexer) if extras.indexer else Attention(config, layer_idx)
        )
        self.mlp = MoE(config) if self.is_moe else MLP(config.hidden_size, config.intermediate_size)
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.residual_scale, self.norms_mlp = extras.residual_scale, extras.post_mlp_layernorm and self.is_moe
        if self.norms_mlp:
            self.post_mlp_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(
        self,
        hidden: Tensor,
        *,
        rotation: Tensor,
        cache_view: CacheView,
        output_attentions: bool = False,
        output_routing: bool = False,
        forced_experts: Tensor | None = None,
        **sparse_options: bool,
    ) -> LayerOutput:
        def attend(x: Tensor) -> tuple[Tensor, ...]:
            return self.self_attn(self.input_layernorm(x), rotation, cache_view, output_attentions, **sparse_options)

        recompute = (
            self.training and torch.is_grad_enabled() and not (cache_view.is_kept or self.gradient_checkpointing)
        )
        out, _, *indexer_loss = recomputed(attend, hidden) if recompute else attend(hidden)
        hidden = self._add(hidden, out)
        norm = self.post_attention_layernorm
        # A GPU's fused norm saves only its input anyway.
        normed = recomputed(norm, hidden) if recompute and hidden.is_cpu else norm(hidden)
        if self.is_moe and output_routing:
            out, routing = self.mlp(normed, forced_experts, output_routing=True)
        else:
            out, routing = self.mlp(normed, forced_experts) if self.is_moe else self.mlp(normed), None
        hidden = self._add(hidden, self.post_mlp_layernorm(out) if self.norms_mlp else out)
        return join_output(hidden, routing, indexer_loss)

    def _add(self, residual: Tensor, branch: Tensor) -> Tensor:
        return kernels.add(residual, scaled(branch, self.residual_scale))


# The trunk's layers have the stock class names, by which users' FSDP settings and device maps find them.
for _name in {f"{member.stock_prefix}DecoderLayer" for member in FAMILY}:
    globals()[_name] = type(_name, (DecoderLayer,), {})


def trunk_layer(config: MlaMoeConfig, layer_idx: int) -> DecoderLayer:
    return globals()[f"{config.stock_prefix}DecoderLayer"](config, layer_idx)
