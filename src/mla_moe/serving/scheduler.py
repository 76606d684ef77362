"""Continuous batching with chunked prefill. A step prefills one chunk of prompts, then decodes all running requests.

Requests are served first come, first served. When the cache is full, the newest is preempted and later recomputed.
Prefill always uses the expanded form of attention, and decode the absorbed form. So on the CPU's kernels the output is
bit-identical whatever the chunking, prefix cache hits or preemptions.
"""

import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from mla_moe.modeling.cache import transfer
from mla_moe.modeling.cache.paged import SLOTS_PER_ALLOCATION
from mla_moe.modeling.generation.draft_length import MAX_DEPTH
from mla_moe.modeling.generation.loop import Speculation, verify
from mla_moe.modeling.generation.runner import ModelRunner, SequenceState, Step
from mla_moe.modeling.generation.sampler import NO_TOKEN
from mla_moe.serving.cache_manager import CacheManager
from mla_moe.serving.messages import (
    Admitted,
    Cancel,
    Command,
    EngineRequest,
    Event,
    Failed,
    KvTransfer,
    PromptLogprobs,
    Stats,
)
from mla_moe.serving.request import Choice, Request
from mla_moe.serving.sampler import logprobs_of, sample
from mla_moe.serving.scheduler_config import SchedulerConfig

_SCORED_AT_ONCE = 128  # prompt tokens, each with a row of logits
_NOT_FINITE = "The model's scores for this request are not finite."


class Scheduler:
    """Owns the waiting and running requests, and runs the model on them one `step` at a time.

    Args:
        model: The causal language model.
        config: The cache's size, the batch's limits, and speculative decoding.
    """

    def __init__(self, model: Any, config: SchedulerConfig) -> None:
        self.config, self.runner = config, ModelRunner(model, config.use_mtp is not False, config.chunk)
        self.speculation = Speculation(self.runner, ("serving",), bool(config.use_mtp), None)
        self.cache = CacheManager(self.runner, config.slots)
        self.waiting: OrderedDict[int, Request] = OrderedDict()
        self.running: dict[int, Request] = {}  # by id, oldest first
        self.preemptions = 0
        self.is_idle = True  # the last step ran no forward pass, and the next will not without a command
        self._events: list[Event] = []

    def stats(self) -> Stats:
        slots = self.cache.in_use, self.cache.prefix_cache.unused_slots
        drafts = self.speculation.offered, self.speculation.accepted
        return Stats(len(self.waiting), len(self.running), *slots, self.preemptions, *drafts)

    def pending_ids(self) -> set[int]:
        """The requests that must be failed if the current step raises."""
        return {*self.running, *self.waiting, *(event.id for event in self._events)}

    @torch.no_grad()
    def step(self, commands: Sequence[Command]) -> list[Event]:
        """Apply `commands`, admit waiting requests, prefill one chunk, and decode once. Returns the new events."""
        for command in commands:
            if isinstance(command, EngineRequest):
                self.waiting[command.id] = Request(command, self.config.grammars)
            elif isinstance(command, Cancel):
                self._cancel(command)
            else:
                self._receive_kv(command)
        self._admit()
        prefilled = self.config.runs_prefill and self._prefill()
        self.is_idle = not (self._decode() or prefilled or self._events)
        events, self._events = self._events, []
        return events

    def _admit(self) -> None:
        requests = self.running.values()
        while request := next(iter(self.waiting.values()), None):
            if request.rows + sum(each.rows for each in requests) > self.config.max_batch:
                return
            # A prompt waits until it can be prefilled, since the one before may cache its prefix.
            if self.config.runs_prefill and sum(each.num_uncomputed for each in requests) >= self.config.chunk:
                return
            if not self.cache.admit(request, requests):
                return
            self.running[request.inputs.id] = self.waiting.pop(request.inputs.id)
            self._events.append(Admitted(request.inputs.id, request.parent.row.length))

    def _prefill(self) -> bool:
        chunks, left = dict[Request, list[int]](), self.config.chunk
        for request in self.running.values():
            if count := min(request.num_uncomputed, left):
                start, left = request.parent.row.length, left - count
                chunks[request] = request.prompt[start : start + count]
        while len(chunks) > 1:  # the shorter ones may be padded
            if self.cache.ensure_free(len(chunks) * (max(map(len, chunks.values())) + SLOTS_PER_ALLOCATION), ()):
                break
            chunks.popitem()
        if not chunks:
            return False
        self.runner.pool.absorb = False
        requests = list(chunks)
        states = self.runner.extend(
            [request.parent for request in requests],
            list(chunks.values()),
            lambda index, hidden: self._score_prompt(requests[index], hidden),
        )
        finite = torch.stack(states).isfinite().all(1).tolist()
        for request, state, is_finite in zip(chunks, states, finite, strict=True):
            self.cache.commit_prefill(request, is_finite)
            if not request.num_uncomputed:
                logits = self.runner.model.compute_logits(state[None])
                (self._start_decode if request.inputs.n else self._send_kv)(request, logits)
        return True

    def _score_prompt(self, request: Request, hidden: Tensor) -> None:
        """Extend the prompt's log-probabilities, if they are wanted, from the `hidden` states of its next tokens."""
        if (scored := request.prompt_logprobs) is None:
            return
        for tile in hidden.split(_SCORED_AT_ONCE):
            if targets := request.prompt[len(scored) + 1 : len(scored) + 1 + len(tile)]:
                logits = self.runner.model.compute_logits(tile[: len(targets)])
                scored += logprobs_of(logits, targets, request.inputs.sampling.logprobs or 0)

    def _send_kv(self, request: Request, logits: Tensor) -> None:
        inputs, slots = request.inputs, request.parent.row.slots
        tensors = transfer.copy_out(self.runner.pool, slots[inputs.start :]) | {"logits": logits.cpu()}
        self._events.append(KvTransfer(inputs.id, inputs.start, safetensors.torch.save(tensors)))
        self._remove(request)

    def _receive_kv(self, kv: KvTransfer) -> None:
        request = self.running.get(kv.id)
        if request is None or request.parent.row.length != kv.start:  # it left, or was preempted, after it asked
            return
        try:
            tensors = safetensors.torch.load(kv.tensors)
            transfer.copy_in(self.runner.pool, request.parent.row.slots[kv.start :], tensors)
            logits = tensors["logits"].view(1, self.runner.model.config.vocab_size)
        except (SafetensorError, ValueError, KeyError, RuntimeError) as error:
            self._fail(request, f"The prefill worker's cache does not fit this model. {error}", 502)
        else:
            request.parent.row.length = len(request.prompt)
            self.cache.commit_prefill(request, bool(logits.isfinite().all()))
            self._start_decode(request, logits)

    def _start_decode(self, request: Request, logits: Tensor) -> None:
        """Sample each choice's first token from the prompt's `logits`, or recompute a preempted request's output."""
        if (scored := request.prompt_logprobs) is not None:
            if any(math.isnan(each[0][1]) for each in scored):
                self._fail(request, _NOT_FINITE, 500)
                return
            self._events.append(PromptLogprobs(request.inputs.id, scored))
            request.prompt_logprobs = None
        choices, sequences = list(request.choices), self.cache.fork(request)
        if not choices[0].tokens:
            self._sample(choices, Step(logits.expand(len(choices), 1, -1), np.empty((len(choices), 0), np.int64)))
            return
        self.runner.pool.absorb = True
        for choice, sequence in zip(choices, sequences, strict=True):
            self.runner.extend([sequence], [choice.tokens[:-1]])
            sequence.last_token = choice.tokens[-1]
            sequence.draft_state.tokens += choice.tokens

    def _decoding(self) -> dict[Choice, SequenceState]:
        requests = sorted(self.running.values(), key=lambda request: request.inputs.adapter)  # for the fewest runs
        return {each: each.sequence for request in requests for each in request.choices if each.sequence}

    def _decode(self) -> bool:
        """One decode pass, after preempting requests until the rest fit. Returns whether anything ran."""
        while decoding := self._decoding():
            growing = sum(
                each.row.length + 1 + max(MAX_DEPTH, len(each.forced)) > len(each.row.slots)
                for each in decoding.values()
            )
            if self.cache.ensure_free(SLOTS_PER_ALLOCATION * growing, self.running.values()):
                break
            newest = self.running.popitem()[1]
            self.cache.release(newest)
            self.waiting[newest.inputs.id] = newest
            self.waiting.move_to_end(newest.inputs.id, last=False)
            self.preemptions += 1
        else:
            return False
        sequences = list(decoding.values())
        self.runner.pool.absorb = True
        if any(each.forced for each in sequences):
            self._sample(list(decoding), self.runner.decode_forced(sequences))
            return True
        tokens_left = max(choice.request.inputs.max_tokens - len(choice.tokens) for choice in decoding)
        step = self.runner.decode(sequences, self.speculation.depth(sequences, tokens_left))
        self._sample(list(decoding), step, self.speculation)
        return True

    def _sample(self, choices: list[Choice], step: Step, speculation: Speculation | None = None) -> None:
        sequences, failures = [choice.sequence for choice in choices if choice.sequence], dict[Request, str]()

        def choose(places: np.ndarray, logits: Tensor) -> tuple[np.ndarray, np.ndarray]:
            own, logits = [choices[place] for place in places], logits.float()
            tokens = sample([choice.sampler for choice in own], logits)
            if any(choice.sampler.settings.logprobs is not None for choice in own):
                logits = logits.cpu()
            for choice, token, row in zip(own, tokens, logits.split(1), strict=True):
                if token == NO_TOKEN:
                    failures[choice.request] = choice.sampler.grammar_failure or _NOT_FINITE
                else:
                    self._events.append(choice.append_token(token, row))
            return np.maximum(tokens, 0), np.array([not (each.is_done or each.request in failures) for each in own])

        chosen = verify(step, choose, lockstep=False)
        self.runner.accept(sequences, step, chosen)
        if speculation is not None:
            speculation.record(step, chosen, np.ones(len(choices), bool))
        for choice, sequence in zip(choices, sequences, strict=True):
            if states := sequence.draft_state.states:
                states[-1] = states[-1].clone()  # as a view, it would keep the whole batch's
            if choice.request not in failures:
                self._events += choice.append_forced()
                if choice.is_done:
                    self._finish(choice)
        for request, reason in failures.items():
            self._fail(request, reason, 500)

    def _cancel(self, cancel: Cancel) -> None:
        request = self.running.get(cancel.id) or self.waiting.get(cancel.id)
        if request is not None and cancel.choice is None:
            self._remove(request)
        elif request is not None:
            for choice in [each for each in request.choices if each.index == cancel.choice]:
                self._finish(choice)

    def _finish(self, choice: Choice) -> None:
        self.cache.release_choice(choice)
        choice.request.choices.remove(choice)
        if not choice.request.choices:
            self._remove(choice.request)

    def _fail(self, request: Request, reason: str, status: int) -> None:
        self._events.append(Failed(request.inputs.id, reason, status))
        self._remove(request)

    def _remove(self, request: Request) -> None:
        if self.running.pop(request.inputs.id, None) is None:
            del self.waiting[request.inputs.id]
        self.cache.release(request)
        request.choices.clear()  # they refer back to it, and the cycle would wait for the garbage collector
