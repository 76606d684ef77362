"""Constrained output, from a random model that would write noise."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain
from typing import Literal

import families
import openai
import pytest
import servers
import tiny
from pydantic import BaseModel, ConfigDict, Field
from schedulers import assert_all_released, fresh, replies, request
from servers import HELLO, client

from mla_moe.serving.grammar import GrammarBuilder, GrammarCompiler, eos_tokens

pytestmark = servers.USES_COMPLETIONS
MODEL = tiny.model(vocab_size=families.VOCABULARY)


class Place(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    zip: str = Field(pattern="^[0-9]{3}$")


class Trip(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    by: Literal["train", "船"]
    days: int = Field(ge=1, le=30)
    stops: list[Place] = Field(max_length=2)


def shaped(schema):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}


def tools(strict=False):
    kinds = {"place": Place, "trip": Trip}
    functions = (
        {"name": name, "parameters": kind.model_json_schema(), "strict": strict} for name, kind in kinds.items()
    )
    return [{"type": "function", "function": each} for each in functions]


def brief(tokenizer):
    """Makes markup likely, so that free text soon ends, and EOS the last resort."""
    markup = dict.fromkeys(tokenizer.get_added_vocab().values(), 4) | {tokenizer.eos_token_id: -100}
    return {"model": "tiny", "messages": HELLO, "max_tokens": 400, "logit_bias": markup, "seed": 0}


@pytest.fixture(scope="module")
def r1():
    with servers.running(MODEL, tokenizer := families.tokenizer("R1"), use_mtp=True) as server:
        yield client(server.url), brief(tokenizer)


def test_the_answer_follows_its_schema_after_free_reasoning_in_any_batch(r1):
    api, options = r1

    def ask(seed):
        more = {"response_format": shaped(Trip.model_json_schema())} if seed % 3 else {"max_tokens": 20}
        return api.chat.completions.create(n=2, **options | more | {"seed": seed}).choices

    with ThreadPoolExecutor(6) as clients:
        answers = list(clients.map(ask, range(6)))
    choices = [choice for seed, answer in enumerate(answers) if seed % 3 for choice in answer]
    assert len({str(Trip.model_validate_json(choice.message.content)) for choice in choices}) > 4
    assert any(getattr(choice.message, "reasoning_content", "") for choice in choices)
    assert ask(1) == answers[1]


def test_a_completion_may_be_any_json_object(r1):
    closing = dict.fromkeys(families.tokenizer("R1").encode('"}0'), 6)
    options = {"max_tokens": 200, "n": 4, "seed": 0, "extra_body": {"response_format": {"type": "json_object"}}}
    choices = r1[0].completions.create(model="tiny", prompt="a", logit_bias=closing, **options).choices
    assert {type(json.loads(choice.text)) for choice in choices} == {dict}


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({"response_format": shaped({"type": "wood"})}, "wood"),
        ({"response_format": shaped({"type": "array", "uniqueItems": True})}, "uniqueItems"),
        ({"response_format": shaped({"$ref": "#/absent"})}, "absent"),
        ({"response_format": shaped({"enum": list(range(10**5))})}, "more than 131072"),
        ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
    ],
)
def test_what_cannot_be_enforced_is_refused(r1, more, words):
    with pytest.raises(openai.BadRequestError, match=words):
        r1[0].chat.completions.create(model="tiny", messages=HELLO, extra_body=more)


@pytest.mark.parametrize("family", ["R1", "V3.1", "Kimi-K2", "GLM-4.7", "Qwen3"])
def test_a_call_can_be_required_named_or_strict(family):
    with servers.running(MODEL, tokenizer := families.tokenizer(family)) as server:

        def calls(**more):
            choices = client(server.url).chat.completions.create(n=3, **brief(tokenizer) | more).choices
            return [[each.function for each in choice.message.tool_calls or ()] for choice in choices]

        required = calls(tools=tools(), tool_choice="required", parallel_tool_calls=False)
        named = calls(tools=tools(), tool_choice={"type": "function", "function": {"name": "place"}})
        assert [[each.name for each in own] for own in named] == [["place"]] * 3
        assert [len(own) for own in required] == [1] * 3
        if family == "GLM-4.7":
            with pytest.raises(openai.BadRequestError, match="strict"):
                calls(tools=tools(strict=True))
            return
        strict = calls(tools=tools(strict=True), parallel_tool_calls=False)
    assert any(strict)
    for call in (each for own in required + named + strict for each in own):
        {"place": Place, "trip": Trip}[call.name].model_validate_json(call.arguments)


@pytest.mark.parametrize(("use_mtp", "budget"), [(False, 2000), (True, 2000), (False, 290)])
def test_forced_tokens_take_no_step_and_change_no_reply(use_mtp, budget):
    """A request that wants log-probabilities takes a step for every token."""
    tokenizer = families.tokenizer("R1")
    compiler, key = GrammarCompiler(tokenizer, MODEL), "a key that is too long for the forced tokens of one step"
    digit = {"type": "integer", "minimum": 0, "maximum": 9}
    schema = {"properties": dict.fromkeys(["first", key, "last"], digit), "additionalProperties": False}
    builder = GrammarBuilder(compiler)
    grammar = builder.grammar(builder.json(schema | {"type": "object", "required": [*schema["properties"]]}), None)

    def run(logprobs):
        sampled = (request(at, n=1 + at % 2, tokens=99, temperature=1, seed=at, logprobs=logprobs) for at in range(3))
        requests = [
            replace(each, grammar=grammar, ends=eos_tokens(tokenizer, MODEL.generation_config)) for each in sampled
        ]
        requests[2].max_tokens = 5
        scheduler = fresh(MODEL, budget, use_mtp=use_mtp, grammars=compiler)
        steps = [scheduler.step([*requests, request(3, tokens=8)])]
        while not scheduler.is_idle:
            steps.append(scheduler.step([]))
        assert_all_released(scheduler)
        answers = replies(chain(*steps))
        return (
            {at: tokenizer.decode([token for token, _ in own], True) for at, own in answers.items()},
            answers[3, 0],
            len(steps),
        )

    (tokens, free, steps), (expected, expected_free, slow_steps) = run(None), run(0)
    assert (tokens, free) == (expected, expected_free) and len(tokens[2, 0]) == 5
    assert key in json.loads(tokens[0, 0])
    assert 4 * steps < slow_steps
