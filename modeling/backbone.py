"""The trunk, from token ids to final hidden states, and the chain of MTP modules that continues from there."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.cache_utils import Cache, DynamicCache
from transformers.modeling_outputs import MoeModelOutputWithPast
from transformers.utils.deprecation import deprecate_kwarg
from transformers.utils.output_capturing import capture_outputs

from mla_moe.modeling.cache import open_for
from mla_moe.modeling.decoder import DecoderLayer, split_routing
from mla_moe.modeling.kernels.routing import Routing
from mla_moe.modeling.layers import RMSNorm, is_unhooked
from mla_moe.modeling.mtp import MtpLayer
from mla_moe.modeling.paged import PagedCache
from mla_moe.modeling.pretrained import MlaMoePreTrainedModel
from mla_moe.modeling.rope import RotaryEmbedding
from mla_moe.modeling.sequences import Sequences, visibility_of
from mla_moe.modeling.shared import OneRow, SharedPrompts

_INNER_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")
_MOST_REAL_TO_PACK = 0.95  # with less padding, the copies would cost as much as it does


@dataclass
class MlaMoeModelOutput(MoeModelOutputWithPast):
    """With `output_routing=True`, `routings` has one entry per MoE layer of the trunk."""

    routings: tuple[Routing, ...] | None = None
    shared: OneRow | None = None  # where the batch ran as one row


def _spread(outputs: tuple[Tensor, ...], shared: OneRow | None) -> tuple[Tensor, ...]:
    """Hidden states and then the fields of routings, as they would be without sharing."""
    if shared is None:
        return outputs
    return shared.spread(outputs[0][0]), *(shared.spread(field).flatten(0, 1) for field in outputs[1:])


class MlaMoeModel(MlaMoePreTrainedModel):
    """As in the files, `layers` holds the trunk and then the MTP modules. `forward` runs the trunk."""

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        config = self.config
        trunk, total = config.num_hidden_layers, config.num_hidden_layers + config.num_nextn_predict_layers
        ends = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
        padding = None if config.pad_token_id in ends else config.pad_token_id  # that row gets no gradient
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, padding)
        self.layers = nn.ModuleList((DecoderLayer if i < trunk else MtpLayer)(config, i) for i in range(total))
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.rotary_emb = RotaryEmbedding(config)
        self.gradient_checkpointing = False
        # [layers, experts]. While this is set, training passes add their real tokens' choices to it. It is no buffer,
        # because DDP would overwrite that with rank 0's.
        self.expert_load: Tensor | None = None
        self.post_init()

    @capture_outputs
    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        output_routing: bool = False,
        forced_experts: Tensor | None = None,
        prompt_length: int = 0,
        **kwargs: Any,
    ) -> MlaMoeModelOutput:
        """`forced_experts`, [batch, tokens, MoE layers, top_k], replace the routers' choices where not negative.

        Rows that agree on their first `prompt_length` columns compute those once.
        """
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Pass exactly one of input_ids and inputs_embeds.")
        hidden = self._embedded(input_ids) if inputs_embeds is None else inputs_embeds
        if not hidden.numel():
            raise ValueError("The input is empty: the model needs at least one token.")
        learning = self.training and torch.is_grad_enabled()
        if learning and self.gradient_checkpointing:
            cache = None  # recomputation would append each token twice
        elif cache is None and (self.config.use_cache and not learning if use_cache is None else use_cache):
            cache = DynamicCache()

        shared: OneRow | None = None
        config = self.config
        if prompt_length:
            if input_ids is None or cache is not None or position_ids is not None:
                raise ValueError("prompt_length needs input_ids, use_cache=False and no position_ids.")
            # An MTP module reads later tokens, and its last prompt positions have targets in the completion.
            shared = SharedPrompts(input_ids, attention_mask, prompt_length, config.num_nextn_predict_layers + 1)
        elif attention_mask is not None and cache is None and position_ids is None:
            shared = self._without_padding(hidden, attention_mask, kwargs)
        if shared is not None:
            hidden = shared.pack(hidden)
            forced_experts = None if forced_experts is None else shared.pack(forced_experts)
        tallying = learning and self.expert_load is not None
        attending = bool(kwargs.get("output_attentions", config.output_attentions))
        block_inputs = self._block_inputs(hidden, attention_mask, position_ids, cache, shared)
        block_inputs |= {"output_attentions": attending, "output_routing": output_routing or tallying}
        layers = list(self.layers)[: config.num_hidden_layers]
        forced = (
            {} if forced_experts is None else dict(enumerate(forced_experts.unbind(2), config.first_k_dense_replace))
        )

        def trunk(hidden: Tensor, rotation: Tensor) -> tuple[Tensor, ...]:
            fields: list[Tensor] = []
            for index, layer in enumerate(layers):
                output = layer(hidden, rotation=rotation, forced_experts=forced.get(index), **block_inputs)
                hidden, routing = split_routing(output)
                fields += routing or ()
            return self.norm(hidden), *fields

        inputs = hidden, block_inputs.pop("rotation")
        if isinstance(cache, PagedCache) and not (forced or attending or kwargs.get("output_hidden_states")):
            outputs = cache.run(trunk, (*layers, self.norm), output_routing, *inputs)
        else:
            outputs = _spread(trunk(*inputs), shared)
        hidden, *fields = outputs
        routings = tuple(Routing(*fields[start : start + 3]) for start in range(0, len(fields), 3))
        if tallying:
            by_layer = dict(enumerate(routings, self.config.first_k_dense_replace))
            self._tally(by_layer, Sequences(hidden, attention_mask, None).real)
        if learning and dist.is_initialized() and not (output_routing and self.config.mtp_loss_weight):
            hidden = hidden + self._zero_through_mtp()
        return MlaMoeModelOutput(
            last_hidden_state=hidden, cache=cache, routings=routings if output_routing else None, shared=shared
        )

    def draft_states(self, depth: int, hidden: Tensor, next_ids: Tensor, cache: PagedCache) -> Tensor:
        """Run the MTP module of this depth, counted from 1, on new positions of a cache of its own."""
        module = self.layers[self.config.num_hidden_layers + depth - 1]
        block_inputs = self._block_inputs(hidden, None, None, cache)

        def ahead(hidden: Tensor, embeddings: Tensor, rotation: Tensor) -> tuple[Tensor, ...]:
            return (module(hidden, embeddings, rotation=rotation, **block_inputs),)

        return cache.run(ahead, (module,), None, hidden, self.embed_tokens(next_ids), block_inputs.pop("rotation"))[0]

    def look_ahead(
        self, hidden: Tensor, embeddings: Tensor, sequences: Sequences, shared: OneRow | None = None
    ) -> Iterator[tuple[Tensor, Routing | None]]:
        """Run the MTP modules over whole sequences. Depth k's state at position i predicts token i + k + 1.

        A sequence's last k positions hold nothing of use, and no other position attends to them.
        """
        block_inputs = self._block_inputs(hidden, sequences.attention_mask, sequences.position_ids, None, shared)
        trunk = self.config.num_hidden_layers
        for index in range(trunk, len(self.layers)):
            depth = index - trunk + 1
            inputs = [x if shared is None else shared.pack(x) for x in (hidden, embeddings.roll(-depth, 1))]
            hidden, routing = split_routing(self.layers[index](*inputs, output_routing=True, **block_inputs))
            hidden, *fields = _spread((hidden, *(routing or ())), shared)
            routing = Routing(*fields) if fields else None
            if routing is not None and self.training and torch.is_grad_enabled():
                self._tally({index: routing}, sequences.reaches(depth))
            yield hidden, routing

    def mtp_parameters(self) -> Iterator[nn.Parameter]:
        return self.layers[self.config.num_hidden_layers :].parameters()

    def add_mtp_module(self) -> None:
        """Append a new, untrained MTP module."""
        norm = self.norm.weight
        with torch.device("meta"):
            module = MtpLayer(self.config, len(self.layers)).to(norm.dtype)
        module.to_empty(device=norm.device).apply(self._init_weights).train(self.training)
        module.shared_head["norm"].load_state_dict({"weight": norm})  # the head expects this scale
        self.layers.append(module)
        self.config.num_nextn_predict_layers += 1

    def check_ids(self, input_ids: Tensor) -> None:
        outside = input_ids[(input_ids < 0) | (input_ids >= self.config.vocab_size)]
        if len(outside):
            raise ValueError(
                f"The token id {int(outside[0])} is outside the model's vocabulary of {self.config.vocab_size}. "
                "Is the tokenizer the model's own?"
            )

    def _embedded(self, input_ids: Any) -> Tensor:
        try:
            return self.embed_tokens(input_ids)
        except IndexError:
            self.check_ids(input_ids)
            raise

    def _without_padding(self, hidden: Tensor, mask: Tensor, options: dict[str, Any]) -> OneRow | None:
        """On a CPU, where nobody looks at the tensors between the layers. A GPU would have to wait for the count."""
        if (
            not hidden.is_cpu
            or mask.shape != hidden.shape[:2]
            or torch.compiler.is_compiling()
            or torch.jit.is_tracing()
        ):
            return None
        real = mask.bool()
        is_watched = any(options.get(name, getattr(self.config, name, False)) for name in _INNER_OUTPUTS)
        if is_watched or self.rotary_emb.depends_on_length or not 0 < real.float().mean() < _MOST_REAL_TO_PACK:
            return None
        if not all(map(is_unhooked, (*self.layers.modules(), self.norm))):
            return None
        return OneRow(real, torch.arange(real.shape[1], device=real.device).expand_as(real))

    def _zero_through_mtp(self) -> Tensor | int:
        """DDP waits for a gradient from every parameter, also under a loss that leaves the MTP modules out."""
        return 0 * sum(parameter.flatten()[:1].sum() for parameter in self.mtp_parameters() if parameter.requires_grad)

    def _block_inputs(
        self,
        hidden: Tensor,
        attention_mask: Tensor | None,
        position_ids: Tensor | None,
        cache: Cache | None,
        shared: OneRow | None = None,
    ) -> dict[str, Any]:
        if shared is not None:
            return {"rotation": self.rotary_emb(shared.position_ids), "visibility": shared.visibility(), "cache": None}
        tokens = hidden.shape[1]
        if isinstance(cache, PagedCache):  # it holds no padding
            visibility = cache.open(hidden)
        else:
            past, keys = open_for(cache, tokens, self.config)
            visibility = visibility_of(tokens, past, keys, attention_mask, position_ids)
        if position_ids is None:
            position_ids = visibility.positions(hidden.device)
        return {"rotation": self.rotary_emb(position_ids), "visibility": visibility, "cache": cache}

    def _tally(self, routings: dict[int, Routing], counted: Tensor) -> None:
        if (load := self.expert_load) is not None:
            for index, routing in routings.items():
                votes = counted.reshape(-1, 1).expand_as(routing.chosen).flatten().to(load)
                load[index].index_add_(0, routing.chosen.flatten().to(load.device), votes)
