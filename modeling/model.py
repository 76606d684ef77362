"""The trunk, from token ids to final hidden states, and the chain of MTP modules that continues from there."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.cache_utils import Cache, DynamicCache
from transformers.modeling_outputs import MoeModelOutputWithPast
from transformers.utils.deprecation import deprecate_kwarg
from transformers.utils.output_capturing import capture_outputs

from mla_moe.modeling.batch.packing import Packing
from mla_moe.modeling.batch.preparation import Batch, choose_packing, prepare_batch
from mla_moe.modeling.batch.sequences import Sequences
from mla_moe.modeling.cache.paged import PagedCache
from mla_moe.modeling.checkpoint.loading import accept_released_layout
from mla_moe.modeling.decoder_layer import split_output, trunk_layer
from mla_moe.modeling.generation.lockstep import in_lockstep
from mla_moe.modeling.generation.replay import replayable
from mla_moe.modeling.kernels.routing import Routing
from mla_moe.modeling.layers import RMSNorm, embedding
from mla_moe.modeling.lora.rows import names_row_adapters
from mla_moe.modeling.mtp import MtpLayer
from mla_moe.modeling.pretrained import MlaMoePreTrainedModel
from mla_moe.modeling.rope import RotaryEmbedding
from mla_moe.modeling.training import counts_expert_load, is_learning, reaches_every_parameter, recomputable


@dataclass
class MlaMoeModelOutput(MoeModelOutputWithPast):
    """With `output_routing=True`, this also has each MoE layer's routing, and the layout that the layers ran on.

    In training, it then has the [batch, tokens] loss of each indexer too.
    """

    routings: tuple[Routing, ...] | None = None
    packing: Packing | None = None
    indexer_losses: tuple[Tensor, ...] | None = None


class MlaMoeModel(MlaMoePreTrainedModel):
    """The model without a head. As in the files, `layers` holds the trunk and then the MTP modules.

    Args:
        config: An `MlaMoeConfig`, or the stock config of a model of the family.
    """

    # [layers, experts]. While this is set, training passes add their tokens' choices to it. It is no buffer, because
    # DDP would overwrite that with rank 0's.
    expert_load: Tensor | None = None
    may_be_under_ddp = True
    mixes_adapters = False
    lockstep: Any = None  # set while a parallelized model generates

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        config = self.config
        trunk, total = config.num_hidden_layers, config.num_hidden_layers + config.num_nextn_predict_layers
        ends = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
        self.padding_idx = None if config.pad_token_id in ends else config.pad_token_id  # that row gets no gradient
        self.vocab_size = config.vocab_size
        extras = config.extras()
        self.embed_tokens = embedding(config.vocab_size, config.hidden_size, self.padding_idx, extras.embedding_scale)
        self.logit_scale = extras.logit_scale  # for whoever applies a head to the hidden states
        self.layers = nn.ModuleList((trunk_layer if i < trunk else MtpLayer)(config, i) for i in range(total))
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.rotary_emb = RotaryEmbedding(config)
        self.gradient_checkpointing = False
        self._no_split_modules = {type(layer).__name__ for layer in self.layers}
        self.register_load_state_dict_pre_hook(accept_released_layout)
        self.post_init()

    def after_auto_from_config(self) -> None:
        """Other models, such as Kimi K2.5, build their trunk that way. They share its config, and never load MTP."""
        del self.layers[self.config.num_hidden_layers :]

    @in_lockstep
    @capture_outputs
    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    @reaches_every_parameter
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> MlaMoeModelOutput:
        """Run the trunk. It takes what the stock model takes, and three more keywords.

        Args:
            output_routing: Also return each MoE layer's logits, gates and chosen experts.
            forced_experts: [batch, tokens, MoE layers, top_k]. They replace the routers' choices where not negative.
            prompt_length: Rows that agree on this many first columns compute those once.
        """
        hidden = self.embed(input_ids, inputs_embeds)
        cache = self._cache_to_use(cache, use_cache)
        packing = choose_packing(self, hidden, input_ids, attention_mask, position_ids, cache, kwargs)
        batch = prepare_batch(self, hidden, attention_mask, position_ids, cache, packing, **kwargs)

        trunk = range(min(self.config.num_hidden_layers, len(self.layers)))
        hidden, routings = self.run_layers(trunk, batch, packing.pack(hidden))
        return self._output(batch, self.norm(hidden), routings, cache)

    @counts_expert_load
    @recomputable
    @replayable
    @names_row_adapters
    def run_layers(self, indices: range, batch: Batch, hidden: Tensor, *inputs: Tensor) -> tuple[Tensor, list[Routing]]:
        """The one loop over layers: of the trunk, of a pipeline's stage, or of an MTP module with its `inputs`."""
        routings = []
        for index in indices:
            hidden, routing, loss = split_output(self.layers[index](hidden, *inputs, **batch.layer_inputs(index)))
            if routing is not None:
                routings.append(routing)
            if batch.indexer_losses is not None:
                batch.indexer_losses += loss
        return hidden, routings

    def look_ahead(
        self, hidden: Tensor, tokens: Tensor, sequences: Sequences, packing: Packing | None = None, detach: bool = False
    ) -> Iterator[MlaMoeModelOutput]:
        """Run the MTP modules over whole sequences. Depth k's state at position i predicts token i + k + 1.

        A sequence's last k positions hold nothing of use, and no other position attends to them. `tokens` are ids or
        embeddings. With `detach`, no gradient reaches the trunk or its embedding.
        """
        mask, positions = sequences.attention_mask, sequences.position_ids
        batch = prepare_batch(self, hidden, mask, positions, packing=packing, output_routing=True)
        hidden = batch.packing.pack(hidden.detach() if detach else hidden)
        for depth in range(1, self.config.num_nextn_predict_layers + 1):
            embeddings = self._mtp_embeddings(depth, batch.packing.pack(tokens.roll(-depth, 1)), detach)
            batch.counted = sequences.reaches(depth)
            hidden, routings = self.run_layers(self.mtp_layer(depth), batch, hidden, embeddings)
            yield self._output(batch, hidden, routings)

    @in_lockstep
    def draft_states(self, depth: int, hidden: Tensor, next_ids: Tensor, cache: PagedCache) -> Tensor:
        """Run the MTP module of this depth on new positions of a cache of its own."""
        batch = prepare_batch(self, hidden, cache=cache)
        return self.run_layers(self.mtp_layer(depth), batch, hidden, self._mtp_embeddings(depth, next_ids))[0]

    def mtp_layer(self, depth: int) -> range:
        """Where in `layers` the MTP module of this depth, counted from 1, lies."""
        return range(self.config.num_hidden_layers + depth - 1, self.config.num_hidden_layers + depth)

    def mtp_module(self, depth: int) -> Any:
        return self.layers[self.mtp_layer(depth).start]

    def moe_layers(self, indices: range) -> range:
        return range(max(indices.start, self.config.first_k_dense_replace), indices.stop)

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

    def embed(self, input_ids: Tensor | None, inputs_embeds: Tensor | None = None) -> Tensor:
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Pass exactly one of input_ids and inputs_embeds.")
        try:
            hidden = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        except IndexError:
            self.check_ids(input_ids)
            raise
        if not hidden.numel():
            raise ValueError("The input is empty: the model needs at least one token.")
        return hidden

    def check_ids(self, input_ids: Any) -> None:
        outside = input_ids[(input_ids < 0) | (input_ids >= self.config.vocab_size)]
        if len(outside):
            raise ValueError(
                f"The token id {int(outside[0])} is outside the model's vocabulary of {self.config.vocab_size}. "
                "Is the tokenizer the model's own?"
            )

    @staticmethod
    def _output(batch: Batch, hidden: Tensor, routings: list[Routing], cache: Cache | None = None) -> MlaMoeModelOutput:
        """In the caller's layout. It takes the indexers' losses out of `batch`."""
        packing, losses = batch.packing, batch.indexer_losses
        output = MlaMoeModelOutput(last_hidden_state=packing.unpack(hidden), cache=cache)
        if batch.output_routing:
            output.routings, output.packing = tuple(map(packing.unpack_routing, routings)), packing
        if losses:
            output.indexer_losses, batch.indexer_losses = tuple(map(packing.unpack, losses)), []
        return output

    def _cache_to_use(self, cache: Cache | None, use_cache: bool | None) -> Cache | None:
        if is_learning(self) and self.gradient_checkpointing:
            return None  # recomputation would append each token twice
        if cache is None and (self.config.use_cache and not is_learning(self) if use_cache is None else use_cache):
            return DynamicCache(config=self.config)
        return cache

    def _mtp_embeddings(self, depth: int, tokens: Tensor, detach: bool = False) -> Tensor:
        if tokens.is_floating_point():
            return tokens.detach() if detach else tokens
        if (own := self.mtp_module(depth).own_embedding) is not None:
            return own(tokens)
        return self._mtp_embeddings(depth, self.embed_tokens(tokens), detach)
