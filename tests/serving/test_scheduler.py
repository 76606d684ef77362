"""The engine's side of serving, without HTTP. Log-probabilities are compared exactly, so every bit counts."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
import transformers as hf
from hypothesis import given, settings, strategies
from schedulers import MODEL, SHARED, alone, assert_all_released, finish, fresh, replies, request

from mla_moe import use_backend
from mla_moe.serving.messages import (
    Admitted,
    Cancel,
    EngineRequest,
    Failed,
    KvTransfer,
    PromptLogprobs,
    SamplingParams,
    TokenOutput,
)
from mla_moe.serving.sampler import Sampler, sample


def test_a_greedy_reply_is_that_of_generate():
    each = request(0, 40, tokens=12)
    expected = MODEL.generate(torch.tensor([each.prompt]), max_new_tokens=12, eos_token_id=None)[0, 40:]
    assert [token for token, _ in alone([each])[0, 0]] == expected.tolist()


@settings(max_examples=8)
@given(
    shapes=strategies.lists(
        strategies.tuples(*(strategies.integers(*ends) for ends in ((1, 40), (0, 70), (1, 2), (1, 45)))),
        min_size=2,
        max_size=5,
    ),
    chunk=strategies.integers(5, 90),
    budget=strategies.sampled_from([280, 2000]),
    use_mtp=strategies.booleans(),
)
def test_no_bit_depends_on_neighbours_chunks_prefixes_or_drafts(shapes, chunk, budget, use_mtp):
    requests = [request(at, *shape, temperature=at % 2, seed=at) for at, shape in enumerate(shapes)]
    scheduler = fresh(budget=budget, chunk=chunk, use_mtp=use_mtp, max_batch=5)
    assert replies(finish(scheduler, requests[:2], [], requests[2:])) == alone(requests)
    assert_all_released(scheduler)


@pytest.mark.parametrize("use_mtp", [False, True])
def test_a_request_that_is_preempted_goes_on_as_if_it_had_not_been(use_mtp):
    requests = [request(number, 20, n=1 + number % 2, tokens=70, temperature=1) for number in range(3)]
    scheduler = fresh(budget=260, use_mtp=use_mtp)
    assert replies(finish(scheduler, requests)) == alone(requests)
    assert scheduler.preemptions and bool(scheduler.stats().accepted_drafts) == use_mtp
    assert_all_released(scheduler)


def test_a_prefix_is_prefilled_once_until_its_slots_are_needed():
    scheduler = fresh(budget=200, chunk=32)

    def cached(*requests):
        return [event.cached for event in finish(scheduler, requests) if isinstance(event, Admitted)]

    assert cached(request(0, shared=70)) == [0]
    assert cached(request(1, shared=70), request(2, shared=40)) == [64, 32]
    assert cached(request(3, 150)) == [0]
    assert cached(request(4, shared=70)) == [0]


def test_a_reused_prefix_drafts_as_well_as_a_fresh_one():
    scheduler, drafts = fresh(use_mtp=True), []
    draft = scheduler.runner.drafter.draft
    scheduler.runner.drafter.draft = lambda draft_states, depth: drafts.append(draft(draft_states, depth)) or drafts[-1]
    scheduler.speculation.fixed = 2
    each = request(0, shared=70, tokens=10)
    finish(scheduler, [each])
    first, drafts[:] = np.stack(drafts), []
    assert Admitted(0, 64) in finish(scheduler, [each])
    assert np.array_equal(np.stack(drafts), first)

    expected = []
    model, options = copy.deepcopy(MODEL), {"use_mtp": True, "num_assistant_tokens": 2, "eos_token_id": None}
    model.register_forward_pre_hook(lambda _, __, inputs: expected.append(inputs["input_ids"]), with_kwargs=True)
    model.generate(torch.tensor([each.prompt]), max_new_tokens=10, **options)
    assert np.array_equal(torch.stack(expected[1:])[..., 1:], first)


def test_decoding_goes_on_while_a_long_prompt_is_prefilled():
    scheduler = fresh(chunk=16)
    scheduler.step([request(0, tokens=50)])
    decoded = [event.id for event in finish(scheduler, [request(1, 160)]) if isinstance(event, TokenOutput)]
    assert decoded.index(1) == 160 // 16 - 1


def test_cancelling_releases_a_request_wherever_it_is():
    scheduler = fresh(chunk=16, max_batch=4, use_mtp=True)
    requests = [request(0, n=2, tokens=30), request(1, tokens=30), request(2, 100), request(3)]
    before = [event for commands in (requests, [], []) for event in scheduler.step(commands)]
    assert (scheduler.stats().running, scheduler.stats().waiting) == (3, 1)
    after = finish(scheduler, [Cancel(0, 0), Cancel(1), Cancel(2), Cancel(3), Cancel(77)])
    assert replies(after).keys() == {(0, 1)}
    assert replies(before + after)[0, 1] == alone(requests[:1])[0, 1]
    assert_all_released(scheduler)


@pytest.mark.parametrize("backend", ["torch", "auto"])
def test_a_request_with_nan_fails_alone(backend):
    model = copy.deepcopy(MODEL)
    model.base_model.embed_tokens.weight.data[2] = torch.nan  # only the pad token, which `tiny.tokens` never draws
    good = [request(number, 5 * number, logit_bias={2: -100}, logprobs=None) for number in (1, 2, 3)]
    expected = alone(good)
    with use_backend(backend):
        scheduler = fresh(model, budget=2000)
        events = finish(scheduler, [EngineRequest(0, [2] * 15), *good[:2]], [good[2]])
    assert [event.id for event in events if isinstance(event, Failed)] == [0]
    assert replies(events) == expected
    assert_all_released(scheduler)


@pytest.mark.parametrize("disaggregated", [False, True])
def test_a_prefix_of_a_prompt_with_nan_is_not_reused(disaggregated):
    model = copy.deepcopy(MODEL)
    model.base_model.embed_tokens.weight.data[2] = torch.nan
    prefill, scheduler = fresh(model), fresh(model, runs_prefill=not disaggregated)

    def served(each):
        events = finish(scheduler, [each])
        if disaggregated:
            events += finish(scheduler, finish(prefill, [replace(each, n=0, start=events[0].cached)])[-1:])
        return events

    good = request(1, shared=40, logit_bias={2: -100})
    assert isinstance(served(EngineRequest(0, [*SHARED[:40], 2]))[-1], Failed)
    assert replies(served(good)) == alone([good])
    assert_all_released(scheduler)


def test_a_cache_is_transferred_from_where_it_is_missing():
    prefill, decode = fresh(use_mtp=None, chunk=24), fresh(use_mtp=True, runs_prefill=False)
    for each, start in ((request(0, shared=70, n=2, temperature=1), 0), (request(1, shared=40), 32)):
        assert finish(decode, [each]) == [Admitted(each.id, start)]
        transfer = finish(prefill, [EngineRequest(each.id, each.prompt, n=0, start=start)])[-1]
        assert replies(finish(decode, [transfer, transfer])) == alone([each])
    assert_all_released(prefill)
    assert_all_released(decode)


def test_a_cache_that_does_not_fit_fails_its_request_alone():
    decode, each = fresh(runs_prefill=False), request(0)
    foreign = finish(fresh(tiny.model(kv_lora_rank=20)), [replace(each, n=0)])[-1]
    for transfer in (foreign, KvTransfer(0, 0, b"not safetensors")):
        failure = finish(decode, [each], [transfer])[-1]
        assert (failure.status, "does not fit" in failure.reason) == (502, True)
    assert_all_released(decode)


def test_sampling_follows_the_processed_distribution():
    logits = torch.randn(1, 12)
    chosen = SamplingParams(temperature=0.7, top_k=8, top_p=0.9, min_p=0.15, logit_bias={3: 2.0})
    scores = logits + 2 * (torch.arange(12) == 3)
    for warper in (
        hf.TemperatureLogitsWarper(0.7),
        hf.TopKLogitsWarper(8),
        hf.TopPLogitsWarper(0.9),
        hf.MinPLogitsWarper(0.15),
    ):
        scores = warper(None, scores)
    sampler = Sampler(EngineRequest(0, [1], sampling=chosen), 0)
    shares = torch.tensor(sample([sampler] * 2000, logits.expand(2000, -1))).bincount(minlength=12) / 2000
    torch.testing.assert_close(shares, scores.softmax(1)[0], atol=0.03, rtol=0)


@pytest.mark.parametrize(
    ("penalty", "expected"),
    [
        ({"presence_penalty": 1.2}, [0, 1, 0, 0, 0]),
        ({"frequency_penalty": 1.2}, [0, 1, 0, 1, 0]),
        ({"repetition_penalty": 2.0}, [1, 0, 0, 0, 0]),
    ],
)
def test_penalties(penalty, expected):
    sampler = Sampler(EngineRequest(0, [0], sampling=SamplingParams(**penalty)), 0)
    assert [sample([sampler], torch.tensor([[3.0, 2.0, -9.0]]))[0] for _ in expected] == expected


def test_a_prompt_that_is_preempted_in_its_prefill_is_scored_once():
    def scores(events):
        return [event.logprobs for event in events if isinstance(event, PromptLogprobs)]

    scored, scheduler = replace(request(1, length=70, n=2), scores_prompt=True), fresh(budget=215, chunk=1)
    events = finish(scheduler, [request(0, length=2, tokens=75), scored])
    assert scheduler.preemptions and scores(events) == scores(finish(fresh(), [scored]))
    assert [len(each) for each in scores(events)] == [69]
    assert_all_released(scheduler)
