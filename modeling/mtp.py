"""A multi-token prediction module (eq. 21-23): one more block, which looks one token further ahead.

Released weights differ from the paper's equation 21 in putting the embedding first. Each depth takes the state after
the previous final norm, and keeps that state's position, as the serving engines do.
"""

from typing import Any

from torch import Tensor, nn

from mla_moe.configuration import MlaMoeConfig
from mla_moe.modeling import kernels
from mla_moe.modeling.decoder_layer import DecoderLayer, LayerOutput, join_output, split_output
from mla_moe.modeling.layers import RMSNorm, project


class MtpLayer(DecoderLayer):
    """It shares the model's embedding and head, unless its checkpoint holds different ones for it."""

    def __init__(self, config: MlaMoeConfig, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        self.enorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.hnorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.eh_proj = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        self.shared_head = nn.ModuleDict({"norm": RMSNorm(config.hidden_size, config.rms_norm_eps)})

    @property
    def own_embedding(self) -> nn.Module | None:
        return getattr(self, "embed_tokens", None)

    @property
    def own_head(self) -> nn.Module | None:
        return getattr(self.shared_head, "head", None)

    def forward(self, hidden: Tensor, next_embeddings: Tensor, **layer_inputs: Any) -> LayerOutput:  # type: ignore[override]
        """The state from which the head predicts the token after `next_embeddings`."""
        joined = project(self.eh_proj, kernels.join(self.enorm(next_embeddings), self.hnorm(hidden)))
        hidden, routing, indexer_loss = split_output(super().forward(joined.to(hidden.dtype), **layer_inputs))
        return join_output(self.shared_head["norm"](hidden), routing, indexer_loss)
