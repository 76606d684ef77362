"""The source model, read and run one layer at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedConfig

from mla_moe.hub_upload.convert.source import Source
from mla_moe.hub_upload.fitting.architectures import ARCHITECTURES, dense_layers, head_width, scales_of
from mla_moe.hub_upload.fitting.attend import attend, fast_dtype, rotated, turns
from mla_moe.hub_upload.fitting.routers import softmax_route
from mla_moe.modeling import kernels
from mla_moe.modeling.checkpoint.reader import missing_tensors_error
from mla_moe.modeling.kernels.matmul import matmul

Weights = dict[str, Tensor]
ROUTER, GATE_UP, DOWN = "mlp.gate.weight", "mlp.experts.gate_up_proj", "mlp.experts.down_proj"


def normed(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.float(), gain.shape, gain.float(), eps)


@dataclass
class TeacherLayer:
    """`weights` has the source's names for attention, and ours for the MLP."""

    config: PreTrainedConfig
    weights: Weights
    frequencies: Tensor
    score_scale: float
    dtype: torch.dtype

    @property
    def is_moe(self) -> bool:
        return ROUTER in self.weights

    def attention_input(self, hidden: Tensor) -> Tensor:
        return normed(hidden, self.weights["input_layernorm.weight"], self.config.rms_norm_eps)

    def mlp_input(self, hidden: Tensor) -> Tensor:
        return normed(hidden, self.weights["post_attention_layernorm.weight"], self.config.rms_norm_eps)

    def projected(self, name: str, x: Tensor) -> Tensor:
        """Queries, keys or values before RoPE, in fp32: [tokens, heads * width]."""
        out = matmul(x.to(self.dtype), self.weights[f"self_attn.{name}_proj.weight"].to(self.dtype)).float()
        if (bias := self.weights.get(f"self_attn.{name}_proj.bias")) is not None:
            out = out + bias
        if (gain := self.weights.get(f"self_attn.{name}_norm.weight")) is not None:  # of each head, or of all
            out = normed(out.unflatten(1, (-1, len(gain))), gain, self.config.rms_norm_eps).flatten(1)
        return out

    def in_heads(self, name: str, channels: Tensor) -> Tensor:
        """The last dimension as heads. The source turns channel i with i + width / 2: those become neighbours."""
        heads = channels.unflatten(-1, (-1, head_width(self.config)))
        return heads if name == "v" else heads.unflatten(-1, (2, -1)).mT.flatten(-2)

    def heads(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """A row's scaled queries, keys and values after RoPE, each [tokens, query heads, width]."""
        query, key, value = (self.in_heads(name, self.projected(name, x)) for name in "qkv")
        turn = turns(torch.arange(len(x), device=x.device), self.frequencies)
        query, key = rotated(query, turn * self.score_scale), rotated(key, turn)
        key -= key.mean(0)  # softmax ignores this, and smaller scores lose less to rounding
        key, value = (y.to(self.dtype).repeat_interleave(query.shape[1] // y.shape[1], 1) for y in (key, value))
        return query.to(self.dtype), key, value

    @property
    def output_projection(self) -> Tensor:
        return self.weights["self_attn.o_proj.weight"].float() * scales_of(self.config).residual

    def attention(self, row: Tensor) -> Tensor:
        mixed = attend(*self.heads(self.attention_input(row)), torch.arange(len(row)))
        out = matmul(mixed, self.weights["self_attn.o_proj.weight"].to(self.dtype))
        return out.float() * scales_of(self.config).residual

    def experts(self, x: Tensor, gates: Tensor, chosen: Tensor) -> Tensor:
        stacks = (self.weights[name].to(self.dtype) for name in (GATE_UP, DOWN))
        return kernels.routed_experts(x.to(self.dtype), chosen, gates, *stacks).float()

    def mlp(self, hidden: Tensor) -> Tensor:
        x = self.mlp_input(hidden)
        if self.is_moe:
            out = self.experts(x, *softmax_route(self.config, x @ self.weights[ROUTER].float().T))
        else:
            gate, up, down = (self.weights[f"mlp.{name}_proj.weight"].to(self.dtype) for name in ("gate", "up", "down"))
            out = matmul(F.silu(matmul(x.to(self.dtype), gate)) * matmul(x.to(self.dtype), up), down).float()
        return out * scales_of(self.config).residual


class Teacher:
    """Constructing this checks that the files hold every tensor, and reads none."""

    def __init__(self, source: Source, device: torch.device) -> None:
        self.config, self.device, self.reader = source.config, device, source.open()
        self.architecture, self.scales = ARCHITECTURES[self.config.model_type], scales_of(self.config)
        with torch.device("meta"):
            stock = AutoModelForCausalLM.from_config(self.config)
        self.parameters = stock.num_parameters()
        rotary = type(stock.model.rotary_emb)(self.config)
        self.frequencies = rotary.inv_freq.float().to(device)
        self.score_scale = self.scales.scores * rotary.attention_scaling**2
        has_head = "lm_head.weight" in self.reader.slices or not self.config.tie_word_embeddings
        self.head_name = "lm_head.weight" if has_head else "embed_tokens.weight"
        layers = (self._names(index) for index in range(self.config.num_hidden_layers))
        wanted = {"embed_tokens.weight", "norm.weight", self.head_name}
        wanted.update(name for names in layers for _, parts in names for name in parts)
        if missing := wanted - self.reader.slices.keys():
            raise missing_tensors_error(source.name, missing)

    def tensor(self, name: str) -> Tensor:
        tensor = self.reader.tensor(name).to(self.device)
        if not tensor.sum(dtype=torch.float32).isfinite():
            raise ValueError(f"The source's {name} holds a value that is not finite.")
        return tensor

    def layer(self, index: int) -> TeacherLayer:
        weights = {name: torch.cat([self.tensor(part) for part in parts]) for name, parts in self._names(index)}
        if ROUTER in weights:
            experts, hidden = weights[ROUTER].shape
            weights[GATE_UP] = weights[GATE_UP].view(experts, -1, hidden)
            weights[DOWN] = weights[DOWN].view(experts, hidden, -1)
        return TeacherLayer(self.config, weights, self.frequencies, self.score_scale, fast_dtype(self.device))

    def _names(self, index: int) -> Iterator[tuple[str, list[str]]]:
        """Each of a `TeacherLayer`'s weights, and the stored tensors that it joins."""
        architecture, prefix = self.architecture, f"layers.{index}."
        kept = ["input_layernorm.weight", "post_attention_layernorm.weight"]
        kept += [f"self_attn.{name}_proj.weight" for name in "qkvo"]
        kept += [f"self_attn.{name}_proj.bias" for name in architecture.biased]
        kept += [f"self_attn.{name}_norm.weight" for name in architecture.normed]
        if (moe := architecture.moe) is None or index in dense_layers(self.config):
            kept += [f"mlp.{name}_proj.weight" for name in ("gate", "up", "down")]
        else:
            for name, parts in {ROUTER: (moe.router,), GATE_UP: moe.gate_up, DOWN: (moe.down,)}.items():
                experts = range(self.config.num_local_experts if "{}" in parts[0] else 1)
                yield name, [f"{prefix}{part.format(expert)}.weight" for expert in experts for part in parts]
        yield from ((name, [prefix + name]) for name in kept)
