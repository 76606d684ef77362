"""Allocates the paged KV cache's slots to requests, within a fixed budget. A slot holds one token.

With speculative decoding, a slot also stores the token's last hidden state, as one more layer of the pool. So a prefix
that is reused, or sent by a prefill worker, has everything that the MTP modules need.
"""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from mla_moe.modeling.cache.paged import SLOTS_PER_ALLOCATION, SlotList
from mla_moe.modeling.generation.draft_length import MAX_DEPTH
from mla_moe.modeling.generation.runner import ModelRunner, SequenceState
from mla_moe.serving.prefix_cache import BLOCK, PrefixCache
from mla_moe.serving.request import Choice, Request

SLACK = SLOTS_PER_ALLOCATION + 1 + MAX_DEPTH  # the slots that a choice may hold beyond its tokens
_HIDDEN_STATES_LAYER = -1
_WARM_UP_TOKENS = 256


def bytes_per_slot(model: Any, speculative: bool) -> int:
    """The cache's bytes for each token of `model`. `speculative` adds what the MTP modules need."""
    config = model.config
    values = sum(config.cached_widths().values()) * config.num_hidden_layers
    if speculative:  # the modules' own cache, the state in the pool, and its copy in a draft state
        values += sum(config.cached_widths().values()) * config.num_nextn_predict_layers
        values += 2 * config.hidden_size
    return values * model.base_model.norm.weight.element_size()


def _slots_needed(request: Request) -> int:
    return len(request.prompt) + sum(len(choice.tokens) + SLACK for choice in request.choices)


class CacheManager:
    """Allocates and frees slots for the scheduler, and owns the prefix cache.

    Args:
        runner: The model runner whose pools are managed. It is warmed up here.
        slots: The budget, in tokens.
    """

    def __init__(self, runner: ModelRunner, slots: int) -> None:
        self.pool, self.drafter, self.slots = runner.pool, runner.drafter, slots
        self.prefix_cache = PrefixCache(self.pool)
        self._pools = [self.pool, *([self.drafter.pool] if self.drafter else [])]
        for pool in self._pools:
            pool.limit = slots + 1
            pool.take(1)  # tables are padded with slot 0, where one request's NaN would reach every row
        for _ in range(2):
            self._warm_up(runner)

    @torch.no_grad()
    def _warm_up(self, runner: ModelRunner) -> None:
        """Compile the kernels, create the pool's layers, and time a prefill for the cost model of speculation."""
        prompt = np.arange(min(_WARM_UP_TOKENS, self.slots - 2 * SLACK)) % runner.model.config.vocab_size
        sequences, first = runner.prefill([prompt.tolist()])
        runner.accept(sequences, first, [[0]])
        step = runner.decode(sequences, 1 if self.drafter else 0)
        if self.drafter:
            self.pool.tensors(_HIDDEN_STATES_LAYER, {"hidden": step.kept[0]})
        for pool in self._pools:
            pool.release(np.arange(1, pool.taken))

    @property
    def in_use(self) -> int:
        return self.pool.taken - 1 - self.prefix_cache.unused_slots

    def ensure_free(self, slots: int, requests: Collection[Request]) -> bool:
        """Whether `requests` can get `slots` more slots. Evicts unused prefixes if that is needed."""
        # What the MTP modules hold is not shared between requests.
        if self.in_use + slots > self.slots or (self.drafter and sum(map(_slots_needed, requests)) > self.slots):
            return False
        self.prefix_cache.evict(self.pool.taken + slots - self.pool.limit)
        return True

    def admit(self, request: Request, others: Collection[Request]) -> bool:
        """Allocate slots for `request`'s tokens, if that leaves `others` room to grow. Returns whether it did."""
        is_scored = request.prompt_logprobs is not None  # which takes the logits of every token
        blocks = [] if is_scored else self.prefix_cache.acquire(request.prompt, request.salt)
        cached = len(blocks) * BLOCK
        headroom = SLOTS_PER_ALLOCATION * sum(other.rows for other in others)
        if not self.ensure_free(_slots_needed(request) - cached + headroom, [*others, request]):
            self.prefix_cache.release(blocks)
            return False
        slots = np.concatenate([*(block.slots for block in blocks), self.pool.take(len(request.prompt) - cached)])
        adapter = request.inputs.adapter
        request.blocks, request.parent = blocks, SequenceState(SlotList(slots, cached, adapter))
        request.parent.draft_state.row.adapter = adapter
        for choice in request.choices:
            choice.reserved = self.pool.take(len(choice.tokens) + SLOTS_PER_ALLOCATION)
        return True

    def commit_prefill(self, request: Request, is_finite: bool) -> None:
        """After a prefill chunk: free the padding's slots and, if its output `is_finite`, cache its full blocks."""
        row, draft_state = request.parent.row, request.parent.draft_state
        self.pool.release(row.slots[len(request.prompt) :])
        row.slots = row.slots[: len(request.prompt)]
        if draft_state.states:
            states, draft_state.states = draft_state.joined_states(), []
            self.pool.layers[_HIDDEN_STATES_LAYER]["hidden"][row.slots[row.length - len(states) : row.length]] = states
        if is_finite:  # a NaN also spoils the tokens before it, as 0 * NaN, and others may share those
            self.prefix_cache.extend(request.blocks, request.prompt, request.salt, row)

    def fork(self, request: Request) -> list[SequenceState]:
        """Once `request` is prefilled, give each choice a sequence that shares the prompt's slots."""
        parent, sequences = request.parent, []
        if self.drafter:
            parent.draft_state.states = [self.pool.layers[_HIDDEN_STATES_LAYER]["hidden"][parent.row.slots]]
            parent.draft_state.tokens = request.prompt[1:]
        for choice in request.choices:
            choice.sequence = sequence = parent.fork()
            sequence.row.slots = np.concatenate([sequence.row.slots, choice.reserved])
            choice.reserved = choice.reserved[:0]
            sequences.append(sequence)
        return sequences

    def release_choice(self, choice: Choice) -> None:
        sequence, parent = choice.sequence, choice.request.parent
        self.pool.release(choice.reserved if sequence is None else sequence.row.slots[len(parent.row.slots) :])
        choice.sequence, choice.reserved = None, choice.reserved[:0]
        if self.drafter and sequence is not None:
            self.drafter.pool.release(np.setdiff1d(sequence.draft_state.row.slots, parent.draft_state.row.slots))

    def release(self, request: Request) -> None:
        for choice in request.choices:
            self.release_choice(choice)
        self.pool.release(request.parent.row.slots[len(request.blocks) * BLOCK :])
        self.prefix_cache.release(request.blocks)
        if self.drafter:
            self.drafter.pool.release(request.parent.draft_state.row.slots)
        request.blocks, request.parent = [], SequenceState()
        if request.prompt_logprobs:
            request.prompt_logprobs = []
