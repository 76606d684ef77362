"""Commands from the HTTP thread to the engine, and events back. All serialize to JSON, for other ranks."""

from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length"]
Logprobs = list[tuple[int, float]]  # a token's own, then the likeliest tokens'


@dataclass
class SamplingParams:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    seed: int = 0
    logprobs: int | None = None  # how many of the likeliest tokens to report beside the chosen one


@dataclass
class EngineRequest:
    """One tokenized prompt to generate from.

    Args:
        id: Unique in this server.
        prompt: Token ids.
        n: How many choices to generate. With 0, only prefill, and answer with a `KvTransfer`.
        max_tokens: The most new tokens in each choice.
        sampling: The sampling parameters.
        ends: The token ids that stop a choice.
        start: With `n=0`, the first token whose KV cache is wanted.
        cache_salt: Only requests with the same salt share a cached prefix.
        scores_prompt: Whether to send `PromptLogprobs` before the first token.
        grammar: What each choice must match, for llguidance.
        adapter: The number of its adapter, or 0 for the base.
    """

    id: int
    prompt: list[int]
    n: int = 1
    max_tokens: int = 1
    sampling: SamplingParams = field(default_factory=SamplingParams)
    ends: list[int] = field(default_factory=list)
    start: int = 0
    cache_salt: str = ""
    scores_prompt: bool = False
    grammar: str | None = None
    adapter: int = 0
    kind: Literal["order"] = "order"


@dataclass
class Cancel:
    id: int
    choice: int | None = None  # None is all of them
    kind: Literal["cancel"] = "cancel"


@dataclass
class KvTransfer:
    """A prompt's KV cache from token `start` on, and its last logits, as safetensors."""

    id: int
    start: int
    tensors: bytes
    kind: Literal["handover"] = "handover"


@dataclass
class Admitted:
    id: int
    cached: int  # prompt tokens found in the prefix cache
    kind: Literal["admitted"] = "admitted"


@dataclass
class TokenOutput:
    """One generated token of one choice."""

    id: int
    choice: int
    token: int
    finish: FinishReason | None
    logprobs: Logprobs  # if wanted
    kind: Literal["written"] = "written"


@dataclass
class PromptLogprobs:
    id: int
    logprobs: list[Logprobs]  # of each token but the first
    kind: Literal["scored"] = "scored"


@dataclass
class Failed:
    id: int
    reason: str
    status: int = 500
    kind: Literal["failed"] = "failed"


@dataclass
class Stats:
    """A scheduler's state after a step. The last three fields are cumulative."""

    waiting: int = 0
    running: int = 0
    slots_in_use: int = 0
    slots_reusable: int = 0
    preemptions: int = 0
    drafts: int = 0
    accepted_drafts: int = 0


Command = EngineRequest | Cancel | KvTransfer
Event = Admitted | PromptLogprobs | TokenOutput | KvTransfer | Failed
