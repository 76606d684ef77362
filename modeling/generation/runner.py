"""Runs the model on a paged cache: prefill, and decode steps that verify draft tokens. The caller does the sampling.

A step feeds each sequence its last token and some draft tokens. The logits after a draft token are used only if the
caller sampled that very token. So speculative decoding cannot change the output, however it is sampled.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mla_moe.modeling.cache.paged import PagedCache, SlotList, SlotPool
from mla_moe.modeling.generation.chunked_prefill import CHUNK_TOKENS, in_chunks
from mla_moe.modeling.generation.drafter import Drafter, DraftState, unseen_tokens
from mla_moe.modeling.generation.replay import replayed_step
from mla_moe.modeling.kernels.transfers import to_device


@dataclass(eq=False)
class SequenceState:
    """One sequence that is being generated."""

    row: SlotList = field(default_factory=SlotList)
    last_token: int = -1  # chosen, and not yet in the cache
    forced: list[int] = field(default_factory=list)  # known tokens after that one, as a grammar gives them
    draft_state: DraftState = field(default_factory=DraftState)
    experts: list[Tensor] = field(default_factory=list)  # if kept: pieces of [cached tokens, MoE layers, top_k]

    def fork(self) -> "SequenceState":
        """A sequence that shares this one's prefill."""
        return SequenceState(
            self.row.fork(), draft_state=DraftState(prompt=self.draft_state), experts=list(self.experts)
        )


@dataclass
class Step:
    logits: Tensor  # [rows, 1 + depth, vocabulary]
    drafts: np.ndarray  # [rows, depth]
    kept: Sequence[Tensor] = ()  # what `ModelRunner._keep` takes, each [rows, 1 + depth, ...]


class ModelRunner:
    def __init__(self, model: Any, speculative: bool, chunk: int | None = None, keep_experts: bool = False) -> None:
        self.model, self.device, self.chunk = model, model.device, chunk or CHUNK_TOKENS
        self.keep_experts = keep_experts and model.config.first_k_dense_replace < model.config.num_hidden_layers
        self.dtype, self.pool = model.base_model.norm.weight.dtype, SlotPool()
        self.cache = PagedCache(self.pool, [])
        self.drafter = Drafter(model, self.chunk) if speculative else None
        self._seconds_per_prompt_token = 0.0

    def prefill(
        self, prompts: Sequence[Sequence[int]], rows: Sequence[SlotList] = ()
    ) -> tuple[list[SequenceState], Step]:
        """A sequence for each prompt, and its first logits. Equal prompts share their prefill and its cache.

        If `rows` are given, each holds what precedes its prompt.
        """
        keys = [(tuple(prompt), row) for prompt, row in zip_longest(prompts, rows)]
        places = {key: place for place, key in enumerate(dict.fromkeys(keys))}
        origins, started = [SequenceState(row or SlotList()) for _, row in places], time.perf_counter()
        hidden = self.extend(origins, [tokens for tokens, _ in places])
        logits = self.model.compute_logits(torch.stack(hidden))[[places[key] for key in keys], None]
        self._seconds_per_prompt_token = (time.perf_counter() - started) / sum(len(tokens) for tokens, _ in places)
        for origin, (tokens, _) in zip(origins, places, strict=True):
            origin.draft_state.tokens = list(tokens[1:])
        return [origins[places[key]].fork() for key in keys], Step(logits, np.empty((len(keys), 0), np.int64))

    def extend(
        self,
        sequences: Sequence[SequenceState],
        tokens: Sequence[Sequence[int]],
        observe: Callable[[int, Tensor], None] | None = None,
    ) -> list[Tensor]:
        """Append known tokens to the cache. Returns the last hidden state of each sequence that got any.

        `observe` is called with a sequence's index and each piece of its hidden states, in order.
        """
        last = {}
        inputs = [(to_device(np.array(own, np.int64), self.device),) for own in tokens]

        def run(cache: PagedCache, ids: Tensor) -> Sequence[Tensor]:
            return self._forward(cache, ids, slice(0))[1]

        for index, kept in in_chunks(run, self.pool, [sequence.row for sequence in sequences], inputs, self.chunk):
            self._keep(sequences[index], *kept)
            if observe is not None:
                observe(index, kept[0])
            last[index] = kept[0][-1].clone()
        return [last[index] for index in sorted(last)]

    def decode_forced(self, sequences: Sequence[SequenceState]) -> Step:
        """A step without drafts, which also takes in each sequence's `forced` tokens.

        Each token is a row of its own on its sequence's slots, so nothing is padded. Every layer stores all rows'
        tokens before any of them attends.
        """
        rows, ids, ends = list[SlotList](), list[int](), list[int]()
        for sequence in sequences:
            row, start = sequence.row, sequence.row.length
            row.grow(1 + len(sequence.forced), self.pool)
            rows += [SlotList(row.slots, length, row.adapter) for length in range(start, row.length)]
            ids += [sequence.last_token, *sequence.forced]
            ends.append(len(ids) - 1)
        _, kept = self._forward(PagedCache(self.pool, rows), to_device(ids, self.device)[:, None], slice(0))
        for sequence, end in zip(sequences, ends, strict=True):
            if sequence.forced and self.drafter is not None:
                self._keep(sequence, *(each[end - len(sequence.forced) : end, 0].clone() for each in kept))
                sequence.draft_state.tokens += sequence.forced
            sequence.forced = []
        kept = [each[to_device(ends, each.device)] for each in kept]
        return Step(self.model.compute_logits(kept[0]), np.empty((len(sequences), 0), np.int64), kept)

    def decode(self, sequences: Sequence[SequenceState], depth: int) -> Step:
        rows, ids = [sequence.row for sequence in sequences], np.empty((len(sequences), 1 + depth), np.int64)
        if rows != self.cache.rows:
            self.cache = PagedCache(self.pool, rows)
        ids[:, 0] = [sequence.last_token for sequence in sequences]
        if depth:
            assert self.drafter is not None
            ids[:, 1:] = self.drafter.draft([sequence.draft_state for sequence in sequences], depth)
        tokens = to_device(ids, self.device)
        if not self.keep_experts and (outputs := replayed_step(self.model, self.cache, tokens)):
            return Step(outputs[0], ids[:, 1:], [outputs[1].to(self.dtype)])
        logits, kept = self._forward(self.cache, tokens, 0)
        return Step(logits, ids[:, 1:], kept)

    def accept(self, sequences: Sequence[SequenceState], step: Step, chosen: Sequence[Sequence[int]]) -> None:
        """Append the tokens chosen from a step: the draft tokens that were accepted, and one more."""
        for index, (sequence, tokens) in enumerate(zip(sequences, chosen, strict=True)):
            sequence.last_token = tokens[-1]
            sequence.row.length -= step.drafts.shape[1] + 1 - len(tokens)
            if self.drafter is not None:
                sequence.draft_state.tokens += tokens
            if step.kept and (self.drafter is not None or self.keep_experts):
                self._keep(sequence, *(each[index, : len(tokens)] for each in step.kept))

    def seconds_to_catch_up(self, sequences: Sequence[SequenceState]) -> float:
        """About what the MTP modules need before they can draft for these sequences."""
        share = self.model.config.num_nextn_predict_layers / self.model.config.num_hidden_layers
        return unseen_tokens([sequence.draft_state for sequence in sequences]) * self._seconds_per_prompt_token * share

    def _forward(self, cache: PagedCache, ids: Tensor, logits_to_keep: slice | int) -> tuple[Tensor, list[Tensor]]:
        wanted = {"output_trunk": True, "output_routing": self.keep_experts, "return_dict": True}
        output = self.model(input_ids=ids, cache=cache, use_cache=True, logits_to_keep=logits_to_keep, **wanted)
        kept = [output.trunk.last_hidden_state.to(self.dtype)]  # accelerate widens a mixed-precision model's outputs
        if self.keep_experts:
            chosen = [routing.chosen.to(self.device) for routing in output.trunk.routings]
            kept.append(torch.stack(chosen, 1).unflatten(0, ids.shape).short())
        return output.logits, kept

    def _keep(self, sequence: SequenceState, hidden: Tensor, experts: Tensor | None = None) -> None:
        if self.drafter is not None:
            sequence.draft_state.states.append(hidden)
        if experts is not None:
            sequence.experts.append(experts)
