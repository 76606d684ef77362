"""One layer's latent attention in the form that is fitted, and its way into a checkpoint."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mla_moe.hub_upload.fitting.attend import attend, rotated
from mla_moe.modeling.attention import LATENT_NORM_EPS
from mla_moe.modeling.kernels.matmul import matmul


class LatentAttention(NamedTuple):
    """The queries include the softmax's scale. A head's plain part and its value are as wide as the source's head."""

    plain_query: Tensor  # [heads * width, hidden]
    rotary_query: Tensor  # [heads * rope, hidden]
    rotary_key: Tensor  # [rope, hidden]
    latent: Tensor  # [rank, hidden]
    key_up: Tensor  # [heads * width, rank]
    value_up: Tensor  # [heads * width, rank]
    output: Tensor  # [hidden, heads * width]
    gain: Tensor  # [rank], of the latent's norm

    def to(self, dtype: torch.dtype) -> "LatentAttention":
        return LatentAttention(*(weight.to(dtype, copy=True) for weight in self))

    def in_heads(self, x: Tensor, dim: int = -1) -> Tensor:
        return x.unflatten(dim, (len(self.rotary_query) // len(self.rotary_key), -1))

    def mixed_values(self, x: Tensor, positions: Tensor, turn: Tensor) -> Tensor:
        """The input of `output`, at `positions` of a row. `turn` is RoPE's table."""
        x = x[: int(positions[-1]) + 1]
        asking = x[positions]
        latent = F.rms_norm(matmul(x, self.latent), self.gain.shape, self.gain, LATENT_NORM_EPS)
        query, key = self.in_heads(matmul(asking, self.plain_query)), self.in_heads(matmul(latent, self.key_up))
        rotary_query = rotated(self.in_heads(matmul(asking, self.rotary_query)), turn[positions]).to(x.dtype)
        rotary_key = rotated(matmul(x, self.rotary_key)[:, None], turn[: len(x)]).to(x.dtype)
        query, key = torch.cat([query, rotary_query], 2), torch.cat([key, rotary_key.expand(-1, key.shape[1], -1)], 2)
        return attend(query, key, self.in_heads(matmul(latent, self.value_up)), positions)

    def state_dict(self) -> dict[str, Tensor]:
        query = torch.cat([self.in_heads(self.plain_query, 0), self.in_heads(self.rotary_query, 0)], 1)
        up = torch.cat([self.in_heads(self.key_up, 0), self.in_heads(self.value_up, 0)], 1)
        return {
            "self_attn.q_proj.weight": query.flatten(0, 1) * query.shape[1] ** 0.5,
            "self_attn.kv_a_proj_with_mqa.weight": torch.cat([self.latent, self.rotary_key]),
            "self_attn.kv_a_layernorm.weight": self.gain,
            "self_attn.kv_b_proj.weight": up.flatten(0, 1),
            "self_attn.o_proj.weight": self.output,
        }
