"""The scheduler's state for each request."""

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from mla_moe.modeling.cache.paged import SLOTS_PER_ALLOCATION
from mla_moe.modeling.generation.runner import SequenceState
from mla_moe.serving.grammar import GrammarCompiler
from mla_moe.serving.messages import EngineRequest, FinishReason, Logprobs, TokenOutput
from mla_moe.serving.prefix_cache import Block
from mla_moe.serving.sampler import Sampler

_MOST_FORCED = SLOTS_PER_ALLOCATION - 1  # in one step, which then needs one allocation at most


@dataclass(eq=False)
class Choice:
    """One of a request's `n` outputs. Its tokens and sampler survive a preemption, which frees its cache."""

    request: "Request"
    index: int
    sampler: Sampler
    tokens: list[int] = field(default_factory=list)
    is_done: bool = False
    reserved: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # slots, until it has a sequence
    sequence: SequenceState | None = None

    def append_token(self, token: int, logits: Tensor | None = None) -> TokenOutput:
        """Add `token`, sampled from `logits` or else forced, and check whether that finishes the choice."""
        inputs = self.request.inputs
        self.tokens.append(token)
        finish: FinishReason | None = None
        if token in inputs.ends or len(self.tokens) == inputs.max_tokens:
            finish, self.is_done = "stop" if token in inputs.ends else "length", True
        logprobs = [] if logits is None else self.sampler.logprobs(logits, token)
        return TokenOutput(inputs.id, self.index, token, finish, logprobs)

    def append_forced(self) -> list[TokenOutput]:
        """Add the tokens that its grammar leaves no choice about. They enter the cache in the next step."""
        assert self.sequence is not None
        outputs = []
        for token in [] if self.is_done else self.sampler.forced_tokens()[:_MOST_FORCED]:
            if not self.is_done:
                self.sampler.skip(token)
                self.sequence.forced.append(token)
                outputs.append(self.append_token(token))
        return outputs


class Request:
    """A waiting or running request. `inputs` is what the HTTP thread submitted, and `grammars` compiles its grammar."""

    def __init__(self, inputs: EngineRequest, grammars: GrammarCompiler | None) -> None:
        matcher = grammars.matcher(inputs.grammar) if grammars and inputs.grammar else None
        self.inputs, self.prompt = inputs, inputs.prompt
        self.salt = f"{inputs.adapter} {inputs.cache_salt}"  # adapters share no prefix
        samplers = [Sampler(inputs, index, matcher) for index in range(inputs.n)]
        self.choices = [Choice(self, *each) for each in enumerate(samplers)]  # the unfinished ones
        self.parent = SequenceState()  # the prompt's sequence, from which the choices fork
        self.blocks: list[Block] = []  # the prefix cache's blocks that it references
        self.prompt_logprobs: list[Logprobs] | None = [] if inputs.scores_prompt else None  # until they are sent

    @property
    def num_uncomputed(self) -> int:
        """How many prompt tokens are still to be prefilled."""
        return len(self.prompt) - self.parent.row.length

    @property
    def rows(self) -> int:
        """How many rows of the batch it takes."""
        return max(1, len(self.choices))
