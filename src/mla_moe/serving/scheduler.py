"""Continuous batching. Each turn reads one chunk of prompts, and takes one decoding step for all running replies.

Jobs are served in the order of their arrival. When the cache runs out, the youngest is set aside, and later read again.
Prompts always attend in the expanded form and replies in latent space. So on the CPU's kernels, no bit of an answer
depends on where the chunks fell, on what was reused, or on whether it was set aside.
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from mla_moe.modeling.generation import handover
from mla_moe.modeling.generation.decoding import Decoder, Step, Strand
from mla_moe.modeling.generation.loop import Drafting, verify
from mla_moe.modeling.generation.policy import MAX_DEPTH
from mla_moe.modeling.paged import RUN
from mla_moe.serving.jobs import Choice, Job
from mla_moe.serving.memory import Memory
from mla_moe.serving.messages import Admitted, Cancel, Command, Event, Failed, Handover, Load, Order
from mla_moe.serving.policy import Policy


class Scheduler:
    def __init__(self, model: Any, policy: Policy) -> None:
        self.policy, self.decoder = policy, Decoder(model, policy.use_mtp is not False, policy.chunk)
        self.drafting = Drafting(self.decoder, ("serving",), bool(policy.use_mtp), None)
        self.memory = Memory(self.decoder, policy.slots)
        self.waiting: OrderedDict[int, Job] = OrderedDict()
        self.admitted: dict[int, Job] = {}  # by id, oldest first
        self.preemptions = 0
        self.is_idle = True  # the last turn ran no pass, and nor would the next without a command
        self._events: list[Event] = []

    def load(self) -> Load:
        slots = self.memory.in_use, self.memory.prefixes.unused_slots
        drafts = self.drafting.offered, self.drafting.accepted
        return Load(len(self.waiting), len(self.admitted), *slots, self.preemptions, *drafts)

    def unanswered(self) -> set[int]:
        """The orders that would never hear more if the current turn were lost."""
        return {*self.admitted, *self.waiting, *(event.id for event in self._events)}

    @torch.no_grad()
    def turn(self, commands: Sequence[Command]) -> list[Event]:
        for command in commands:
            if isinstance(command, Order):
                self.waiting[command.id] = Job(command)
            elif isinstance(command, Cancel):
                self._cancel(command)
            else:
                self._take_over(command)
        self._admit()
        has_read = self.policy.reads_prompts and self._read()
        self.is_idle = not (self._step() or has_read or self._events)
        events, self._events = self._events, []
        return events

    def _admit(self) -> None:
        jobs = self.admitted.values()
        while job := next(iter(self.waiting.values()), None):
            if job.rows + sum(each.rows for each in jobs) > self.policy.max_batch:
                return
            # A prompt waits until it can be read, since the one before may bring its prefix.
            if self.policy.reads_prompts and sum(each.unread for each in jobs) >= self.policy.chunk:
                return
            if not self.memory.admit(job, jobs):
                return
            self.admitted[job.order.id] = self.waiting.pop(job.order.id)
            self._events.append(Admitted(job.order.id, job.origin.row.length))

    def _read(self) -> bool:
        pieces, left = dict[Job, list[int]](), self.policy.chunk
        for job in self.admitted.values():
            if count := min(job.unread, left):
                start, left = job.origin.row.length, left - count
                pieces[job] = job.prompt[start : start + count]
        while len(pieces) > 1:  # the shorter ones may be padded
            if self.memory.make_room(len(pieces) * (max(map(len, pieces.values())) + RUN), ()):
                break
            pieces.popitem()
        if not pieces:
            return False
        self.decoder.pool.in_latent_space = False
        states = self.decoder.feed([job.origin for job in pieces], list(pieces.values()))
        for job, state in zip(pieces, states, strict=True):
            self.memory.shelve(job)
            if not job.unread:
                logits = self.decoder.model.lm_head(state[None])
                (self._begin if job.order.n else self._hand_over)(job, logits)
        return True

    def _hand_over(self, job: Job, logits: Tensor) -> None:
        order = job.order
        tensors = handover.copy_out(self.decoder.pool, job.origin.row.slots[order.start :]) | {"logits": logits.cpu()}
        self._events.append(Handover(order.id, order.start, safetensors.torch.save(tensors)))
        self._remove(job)

    def _take_over(self, given: Handover) -> None:
        job = self.admitted.get(given.id)
        if job is None or job.origin.row.length != given.start:  # it left, or was set aside, after it asked
            return
        try:
            tensors = safetensors.torch.load(given.tensors)
            handover.copy_in(self.decoder.pool, job.origin.row.slots[given.start :], tensors)
            logits = tensors["logits"].view(1, self.decoder.model.config.vocab_size)
        except (SafetensorError, ValueError, KeyError, RuntimeError) as error:
            self._fail(job, f"The prefill worker's cache does not fit this model. {error}", 502)
        else:
            job.origin.row.length = len(job.prompt)
            self.memory.shelve(job)
            self._begin(job, logits)

    def _begin(self, job: Job, logits: Tensor) -> None:
        choices, strands = list(job.choices), self.memory.fork(job)
        if not choices[0].tokens:
            self._write(choices, Step(logits.expand(len(choices), 1, -1), np.empty((len(choices), 0), np.int64)))
            return
        self.decoder.pool.in_latent_space = True
        for choice, strand in zip(choices, strands, strict=True):
            self.decoder.feed([strand], [choice.tokens[:-1]])
            strand.last_token = choice.tokens[-1]
            strand.backlog.tokens += choice.tokens

    def _running(self) -> dict[Choice, Strand]:
        return {choice: choice.strand for job in self.admitted.values() for choice in job.choices if choice.strand}

    def _step(self) -> bool:
        while running := self._running():
            growing = sum(each.row.length + 1 + MAX_DEPTH > len(each.row.slots) for each in running.values())
            if self.memory.make_room(RUN * growing, self.admitted.values()):
                break
            youngest = self.admitted.popitem()[1]
            self.memory.release(youngest)
            self.waiting[youngest.order.id] = youngest
            self.waiting.move_to_end(youngest.order.id, last=False)
            self.preemptions += 1
        else:
            return False
        strands = list(running.values())
        tokens_left = max(choice.job.order.max_tokens - len(choice.tokens) for choice in running)
        self.decoder.pool.in_latent_space = True
        step = self.decoder.step(strands, self.drafting.depth(strands, tokens_left))
        self._write(list(running), step, self.drafting)
        return True

    def _write(self, choices: list[Choice], step: Step, drafting: Drafting | None = None) -> None:
        strands, failures = [choice.strand for choice in choices if choice.strand], dict[Job, str]()

        def choose(places: np.ndarray, logits: Tensor) -> tuple[np.ndarray, np.ndarray]:
            tokens = np.zeros(len(places), np.int64)
            for index, (place, own) in enumerate(zip(places, logits.float().cpu().split(1), strict=True)):
                try:
                    self._events.append(written := choices[place].write(own))
                    tokens[index] = written.token
                except FloatingPointError as error:
                    failures[choices[place].job] = str(error)
            return tokens, np.array([not (choices[at].is_done or choices[at].job in failures) for at in places])

        chosen = verify(step, choose, in_step=False)
        self.decoder.settle(strands, step, chosen)
        if drafting is not None:
            drafting.record(step, chosen, np.ones(len(choices), bool))
        for choice, strand in zip(choices, strands, strict=True):
            if states := strand.backlog.states:
                states[-1] = states[-1].clone()  # as a view, it would keep the whole batch's
            if choice.is_done and choice.job not in failures:
                self._finish(choice)
        for job, reason in failures.items():
            self._fail(job, reason, 500)

    def _cancel(self, cancel: Cancel) -> None:
        job = self.admitted.get(cancel.id) or self.waiting.get(cancel.id)
        if job is not None and cancel.choice is None:
            self._remove(job)
        elif job is not None:
            for choice in [each for each in job.choices if each.index == cancel.choice]:
                self._finish(choice)

    def _finish(self, choice: Choice) -> None:
        self.memory.release_choice(choice)
        choice.job.choices.remove(choice)
        if not choice.job.choices:
            self._remove(choice.job)

    def _fail(self, job: Job, reason: str, status: int) -> None:
        self._events.append(Failed(job.order.id, reason, status))
        self._remove(job)

    def _remove(self, job: Job) -> None:
        if self.admitted.pop(job.order.id, None) is None:
            del self.waiting[job.order.id]
        self.memory.release(job)
        job.choices.clear()  # they refer back to it, and the cycle would wait for the garbage collector
