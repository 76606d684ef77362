"""Bits per byte, which compares models fairly across tokenizers (§4.4.1), and which experts a text uses (Figure 9)."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from mla_moe.modeling.batch.sequences import IGNORED
from mla_moe.modeling.generation.chunked_prefill import of_similar_length
from mla_moe.modeling.layers import scaled
from mla_moe.modeling.losses import head_loss
from mla_moe.tokenization.control_tokens import ControlTokens
from mla_moe.trainers.balancing import backbone_of

_LONGEST_DEFAULT_WINDOW = 4096


@dataclass
class TextScore:
    nats: float
    tokens: int
    bytes: int
    expert_load: Tensor  # [MoE layers of the trunk, experts]: how often each was chosen

    def __add__(self, other: "TextScore") -> "TextScore":
        return TextScore(*(mine + vars(other)[name] for name, mine in vars(self).items()))

    def relative_load(self) -> Tensor:
        """1 is an even share."""
        return self.expert_load / self.expert_load.float().mean(1, keepdim=True)

    def figures(self) -> dict[str, float]:
        figures = {"bits_per_byte": self.nats / math.log(2) / self.bytes, "loss": self.nats / self.tokens}
        if len(self.expert_load):
            figures["expert_overload"] = self.relative_load().max().item() - 1
        return figures | {"tokens": self.tokens, "bytes": self.bytes}


@torch.no_grad()
def score_text(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    documents: Iterable[str],
    max_length: int | None = None,
    batch_size: int = 8,
) -> TextScore:
    """Every token is predicted once, in windows of `max_length` that do not overlap. A document starts from BOS."""
    backbone, config = backbone_of(model), model.config
    length = max_length or min(config.max_position_embeddings, _LONGEST_DEFAULT_WINDOW)
    first = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    layers = max(0, config.num_hidden_layers - config.first_k_dense_replace)
    score = TextScore(0, 0, 0, torch.zeros(layers, config.n_routed_experts, dtype=torch.int64))
    control = ControlTokens(tokenizer)

    def all_windows() -> Iterator[Tensor]:
        for document in documents:
            score.bytes += len(document.encode())
            ids = torch.tensor([first, *control.encode(control.as_text(document, is_reply=True))])
            yield from (ids[start : start + length + 1] for start in range(0, len(ids) - 1, length))

    def batches(windows: Iterator[Tensor]) -> Iterator[list[Tensor]]:
        while batch := list(islice(windows, batch_size)):
            for group in of_similar_length([len(window) - 1 for window in batch], batch_size * length):
                yield [batch[index] for index in group]

    for batch in batches(all_windows()):
        ids = pad_sequence(batch, batch_first=True, padding_value=IGNORED).to(model.device)
        targets = ids[:, 1:]
        # The padding is on the right, where no token sees it.
        trunk = backbone(ids[:, :-1].clamp(min=0), use_cache=False, output_routing=True)
        hidden = scaled(trunk.last_hidden_state, backbone.logit_scale)
        score.nats += head_loss(model.get_output_embeddings(), hidden, targets)[0].item()
        real = (targets != IGNORED).flatten().cpu()
        score.tokens += int(real.sum())
        for load, routing in zip(score.expert_load, trunk.routings, strict=True):
            load += routing.chosen.cpu()[real].flatten().bincount(minlength=len(load))
    if not score.tokens:
        raise ValueError("There is no text to score.")
    return score
