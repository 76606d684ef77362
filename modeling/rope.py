"""The angles of the decoupled RoPE, with YaRN and transformers' other scalings."""

import torch
from torch import Tensor, nn
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from mla_moe.configuration import MlaMoeConfig


class RotaryEmbedding(nn.Module):
    """The frequencies are not a buffer, so no cast of the model can round them."""

    def __init__(self, config: MlaMoeConfig) -> None:
        super().__init__()
        self.config = config
        rope = config.rope_parameters
        if rope["rope_type"] != "default" and rope["rope_type"] not in ROPE_INIT_FUNCTIONS:
            raise ValueError(f"rope_parameters has an unknown rope_type, {rope['rope_type']!r}.")
        self.depends_on_length = rope["rope_type"] == "dynamic" or rope.get("long_factor") != rope.get("short_factor")
        self.query_scaling = config.extras().query_scaling
        self._by_device: dict[torch.device, tuple[Tensor, float]] = {}

    def forward(self, position_ids: Tensor) -> Tensor:  # [batch, tokens, rope], fp32
        """The cosines, then the sines. Where queries are scaled by their position, one more channel has that scale."""
        device = position_ids.device
        if self.depends_on_length:
            self._by_device[device] = self._frequencies(device, int(position_ids.max()) + 1)
        elif device not in self._by_device:
            self._by_device[device] = self._frequencies(device, None)
        frequencies, gain = self._by_device[device]
        angles = position_ids[..., None] * frequencies
        rotation = torch.cat([angles.cos(), angles.sin()], -1)
        rotation = rotation if gain == 1 else rotation * gain
        if self.query_scaling is None:
            return rotation
        beta, length = self.query_scaling
        return torch.cat([rotation, 1 + beta * (position_ids[..., None] // length).float().log1p()], -1)

    def _frequencies(self, device: torch.device, length: int | None) -> tuple[Tensor, float]:
        rope, width = self.config.rope_parameters, self.config.qk_rope_head_dim
        if rope["rope_type"] == "default":
            frequencies, gain = 1 / rope["rope_theta"] ** (torch.arange(0, width, 2, dtype=torch.float32) / width), 1.0
        else:
            frequencies, gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](self.config, seq_len=length)
        return frequencies.to(device), gain
