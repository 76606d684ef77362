"""Drafting against plain decoding, and the drafter's cache against whole passes through the MTP modules."""

import random

import numpy as np
import pytest
import tiny
import torch
from generating import assert_same, generate, uncached
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from transformers import DynamicCache, LogitsProcessor, StoppingCriteria, pipeline

from mla_moe import use_backend
from mla_moe.modeling.batch.preparation import prepare_batch
from mla_moe.modeling.batch.sequences import Sequences
from mla_moe.modeling.generation import drafter
from mla_moe.modeling.generation.draft_length import DraftLengthTuner
from mla_moe.modeling.generation.runner import ModelRunner
from mla_moe.modeling.generation.shortlist import Shortlist
from mla_moe.tokenization import encode_chats
from mla_moe.trainers import fit_drafts

PROMPTS = tiny.padded([tiny.tokens(n, seed=n) for n in (9, 3, 1, 20)], "left")
FEW_WORDS = 6


def guessable(**fields):
    """With so few words to choose from, even untrained modules often guess right."""
    model = tiny.model(**fields)
    model.lm_head.weight.data[FEW_WORDS:] = 0
    return model


class Steps:
    """A streamer, logits processor and stopping criterion that keeps what it is given."""

    def __init__(self):
        self.seen = []

    def put(self, tokens):
        self.seen.append(tokens.tolist())

    def end(self):
        self.seen.append("end")


class Alternating(Steps, LogitsProcessor):
    def __call__(self, input_ids, scores):
        self.put(input_ids)
        return scores + torch.eye(*scores.shape, device=scores.device) * (len(self.seen) % 2)


class AfterSomeCalls(Steps, StoppingCriteria):
    def __call__(self, input_ids, scores):
        self.put(input_ids)
        return len(self.seen) > 5 + 3 * torch.arange(len(input_ids), device=input_ids.device)


OPTIONS = {
    "no end": dict,
    "ends": lambda: {"eos_token_id": [1, 5]},
    "processors": lambda: {
        "eos_token_id": 1,
        "repetition_penalty": 1.3,
        "min_new_tokens": 4,
        "no_repeat_ngram_size": 4,
    },
    "stop strings": lambda: {"eos_token_id": 1, "stop_strings": ["01", "22"], "tokenizer": tiny.tokenizer()},
    "stop strings and no end": lambda: {"stop_strings": ["1", "20"], "tokenizer": tiny.tokenizer()},
    "allowed tokens": lambda: {"prefix_allowed_tokens_fn": lambda row, ids: [row, 4, len(ids) % 3]},
    "own processor": lambda: {"eos_token_id": 1, "logits_processor": [Alternating()]},
    "own criterion": lambda: {"eos_token_id": 102, "stopping_criteria": [AfterSomeCalls()]},
}


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("drafts", [{}, {"use_mtp": True, "num_assistant_tokens": 3}])
@pytest.mark.parametrize("with_scores", [False, True])
def test_greedy_output_is_that_of_transformers_loop(name, drafts, with_scores, device):
    model, calls, scores = guessable().to(device), [], []
    common = {key: value.to(device) for key, value in PROMPTS.items()} | {"max_new_tokens": 24, "eos_token_id": None}
    for options in (OPTIONS[name]() | drafts, OPTIONS[name]() | {"use_cache": False}):
        streamer = Steps()
        output = model.generate(
            **common | options, streamer=streamer, return_dict_in_generate=True, output_scores=with_scores
        )
        watchers = *options.get("logits_processor", ()), *options.get("stopping_criteria", ()), streamer
        calls.append((output.sequences.tolist(), [each.seen for each in watchers]))
        scores.append(output.scores)
    assert calls[0] == calls[1]
    assert_close(*scores, atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", [{}, {"do_sample": True, "top_p": 0.9, "num_return_sequences": 3}])
@pytest.mark.parametrize("drafts", [1, 4])
def test_drafting_changes_no_bit_of_the_logits(dtype, options, drafts):
    model, options = guessable().to(dtype), options | {"eos_token_id": 1, "min_new_tokens": 140, "max_new_tokens": 160}
    drafted = generate(model, **PROMPTS, **options, use_mtp=True, num_assistant_tokens=drafts)
    plain = generate(model, **PROMPTS, **options, use_mtp=False)
    assert 0 < drafted.mtp_acceptance < 1 and plain.mtp_acceptance is None
    assert torch.equal(drafted.sequences, plain.sequences)
    assert torch.equal(torch.stack(drafted.logits), torch.stack(plain.logits))


def test_a_row_gets_the_same_bits_alone_and_on_any_count_of_threads():
    model, rows = tiny.model().bfloat16(), [tiny.tokens(n, seed=n) for n in (300, 5, 290)]
    together, threads = generate(model, **tiny.padded(rows, "left"), max_new_tokens=30), torch.get_num_threads()
    torch.set_num_threads(threads + 1)
    try:
        for index, row in enumerate(rows):
            alone = generate(model, input_ids=row[None], max_new_tokens=30)
            assert torch.equal(torch.stack(together.logits)[:, index], torch.cat(alone.logits))
    finally:
        torch.set_num_threads(threads)


def test_rows_accept_different_counts_and_leave_when_they_end():
    model, fed = guessable(), []

    def note(_, args, kwargs):
        fed.append([row.length for row in kwargs["cache"].rows])

    model.register_forward_pre_hook(note, with_kwargs=True)
    model.generate(tiny.tokens(8, 5), max_new_tokens=30, use_mtp=True, num_assistant_tokens=2)
    assert any(len(set(lengths)) > 1 for lengths in fed)
    assert len(fed[1]) > len(fed[-1])


def test_acceptance_is_the_share_of_right_first_drafts(monkeypatch):
    model, ids = tiny.model(), tiny.tokens(1, 4)
    truth = generate(model, input_ids=ids, max_new_tokens=14).sequences[0, 4:].tolist()
    # Tokens 1 and 2, 3 and 4, 5 alone, 6 and 7, 8 alone.
    guesses = iter([truth[1], truth[3], (truth[5] + 1) % 100, truth[6], (truth[8] + 1) % 100])
    monkeypatch.setattr(drafter.Drafter, "draft", lambda *_: np.array([[next(guesses)]]))
    output = generate(model, input_ids=ids, max_new_tokens=9, use_mtp=True, num_assistant_tokens=1)
    assert (output.sequences[0, 4:].tolist(), output.mtp_acceptance) == (truth[:9], 3 / 5)


def recomputed_draft_logits(model, tokens, drafts):
    """What each draft's logits must be, from passes over the whole sequence with no cache."""
    backbone, modules = model.model, model.config.num_nextn_predict_layers
    ids, known = torch.tensor([tokens + drafts + [0] * modules]), len(tokens) - 1
    embeddings, hidden = backbone.embed_tokens(ids), backbone(ids, use_cache=False).last_hidden_state
    states = [hidden, *(each[0] for each in backbone.look_ahead(hidden, embeddings, Sequences(hidden, None, None)))]
    lasts, fed = [state[:, known - 1] for state in states[1:]], states[-2][:, :known]
    while len(lasts) < len(drafts):  # the last module goes on from its own state
        fed = torch.cat([fed, lasts[-1][:, None]], 1)
        block_inputs = prepare_batch(backbone, fed).layer_inputs(0)
        lasts.append(backbone.layers[-1](fed, embeddings[:, modules : modules + fed.shape[1]], **block_inputs)[:, -1])
    return torch.cat(lasts[: len(drafts)]) @ model.lm_head.weight.T


@given(st.integers(1, 3), st.lists(st.integers(1, 30), min_size=1, max_size=3), st.randoms(use_true_random=True))
@torch.no_grad()
def test_draft_logits_equal_a_recomputation_after_rejections_and_pauses(modules, lengths, rng):
    model, seen = tiny.model(num_nextn_predict_layers=modules), []
    model.lm_head.register_forward_hook(lambda _, __, logits: seen.append(logits))
    texts = [tiny.tokens(length, seed=length).tolist() for length in [*lengths, lengths[0]]]
    runner = ModelRunner(model, speculative=True, chunk=rng.choice([7, 64]))
    sequences, step = runner.prefill(texts)
    for depth in [*[0] * rng.choice([0, 18]), *(rng.randint(0, 4) for _ in range(5))]:
        chosen = [[*own[: rng.randint(0, len(own))], rng.randrange(100)] for own in step.drafts.tolist()]
        runner.accept(sequences, step, chosen)
        texts = [text + tokens for text, tokens in zip(texts, chosen, strict=True)]
        if len(sequences) > 1 and rng.random() < 0.1:
            del sequences[0], texts[0]
        seen.clear()
        step = runner.decode(sequences, depth)
        for row, text in enumerate(texts if depth else ()):
            with use_backend("torch"):
                expected = recomputed_draft_logits(model, text, step.drafts[row].tolist())
            assert_close(torch.stack([logits[row, 0] for logits in seen[:depth]]), expected, atol=2e-4, rtol=0)


def test_a_cache_comes_back_whole_from_rows_that_ended_early(device):
    model, cache = guessable().to(device), DynamicCache()
    prompts = {key: value.to(device) for key, value in PROMPTS.items()}
    first = model.generate(**prompts, cache=cache, eos_token_id=[1, 5], max_new_tokens=10, use_mtp=True).cpu()
    assert (first[:, -1] == 2).any() and cache.get_seq_length() == first.shape[1] - 1
    ids = torch.cat([first, tiny.tokens(4, 3)], 1)
    mask = torch.nn.functional.pad(PROMPTS["attention_mask"], (0, ids.shape[1] - 20), value=1)
    inputs = {"input_ids": ids, "attention_mask": mask}
    assert_same(generate(model, **inputs, cache=cache, use_mtp=True), uncached(model, **inputs))


def test_fitting_raises_the_acceptance_and_leaves_the_trunk():
    model, tokenizer = tiny.model(), tiny.tokenizer()
    chats = [[{"role": "user", "content": text}] for text in ("a", "bcd", "ef")]
    options = {**encode_chats(tokenizer, chats), "use_mtp": True, "num_assistant_tokens": 1}
    before = generate(model, **options)
    fit_drafts(model, tokenizer, chats, steps=150, max_new_tokens=10)
    after = generate(model, **options)
    assert_same(after, before)
    assert after.mtp_acceptance > before.mtp_acceptance + 0.3


@torch.no_grad()
def test_drafts_read_as_much_of_the_head_as_recent_text_needs():
    model, hidden = tiny.model(vocab_size=8192), torch.randn(2, 1, 44)
    shortlist = Shortlist(model)
    for tokens, words in (([5, 1000] * 64, 1024), ([5, 2000] * 64, 2048), ([8000] * 128, 8192)):
        shortlist.note(tokens)
        assert_close(shortlist.logits(model.lm_head, hidden), model.lm_head(hidden)[..., :words])


def test_a_pipeline_drafts(folder, monkeypatch):
    depths, draft = [], drafter.Drafter.draft
    monkeypatch.setattr(drafter.Drafter, "draft", lambda *args: (depths.append(args[2]), draft(*args))[1])
    write, options = pipeline("text-generation", folder), {"do_sample": False, "max_new_tokens": 8, "batch_size": 2}
    plain = write(["ab", "cde"], **options, use_mtp=False)
    assert not depths
    assert write(["ab", "cde"], **options, use_mtp=True, num_assistant_tokens=2) == plain
    assert set(depths) == {2}
    depths.clear()
    assert pipeline("text-generation", folder, use_mtp=True)(["ab", "cde"], **options) == plain
    assert 0 < max(depths) <= 5


@pytest.mark.parametrize("source", ["prompt_lookup_num_tokens", "assistant_model"])
def test_transformers_own_drafters_still_work(source):
    model, ids = guessable(), tiny.tokens(1, 8)
    options = {source: tiny.model(num_hidden_layers=2) if source == "assistant_model" else 3}
    assert_close(generate(model, input_ids=ids, **options).sequences, uncached(model, input_ids=ids).sequences)


@pytest.mark.parametrize(
    ("fields", "options", "cause"),
    [
        ({"num_nextn_predict_layers": 0}, {}, "has none"),
        ({}, {"num_beams": 2}, "beam_search"),
        ({}, {"use_cache": False}, "use_cache"),
        ({}, {"output_attentions": True}, "output_attentions"),
        ({}, {"num_assistant_tokens": 0}, "num_assistant_tokens"),
        ({}, {"num_assistant_tokens": 10**6}, "num_assistant_tokens"),
    ],
)
def test_drafting_that_cannot_be_done_is_refused_by_name(fields, options, cause):
    with pytest.raises(ValueError, match=cause):
        generate(tiny.model(**fields), input_ids=tiny.tokens(1, 3), use_mtp=True, **options)


def speed_under(policy, acceptance, draft_cost, catching_up=0.0):
    """Tokens per plain step's time, on a simulated clock."""
    rng, tokens, seconds = random.Random(0), 0, 0.0
    while tokens < 1000:
        depth = policy.choose(0, catching_up, 1000 - tokens)
        accepted = next((level for level in range(depth) if rng.random() >= acceptance), depth)
        policy.record(depth, [accepted], 1 + draft_cost * depth)
        tokens, seconds = tokens + 1 + accepted, seconds + 1 + draft_cost * depth
        if depth:
            seconds, catching_up = seconds + catching_up, 0
    return tokens / seconds


@pytest.mark.parametrize("acceptance", [0, 0.3, 0.6, 0.9])
@pytest.mark.parametrize("draft_cost", [0.1, 0.4, 1.0])
def test_the_policy_comes_near_the_best_count_of_drafts(acceptance, draft_cost):
    best = max(sum(acceptance**level for level in range(depth + 1)) / (1 + draft_cost * depth) for depth in range(6))
    assert speed_under(DraftLengthTuner(), acceptance, draft_cost) > (0.9 if best > 1 else 0.96) * best


def test_the_policy_does_not_record_a_new_pass_for_a_small_gain():
    policy = DraftLengthTuner()
    for _ in range(50):
        policy.record(0, [0], 1.0)
        policy.record(1, [0, 1], 1.45)
    policy.record(2, [1], 9.0)
    policy.record_first(1, 4.0)
    assert (policy.choose(0, 0, 100, {0}), policy.choose(0, 0, 100, {1}), policy.choose(0, 0, 100)) == (0, 1, 1)


def test_the_policy_notices_a_change_and_skips_a_prompt_that_costs_too_much():
    policy = DraftLengthTuner()
    speed_under(policy, 0, 0.3)
    assert speed_under(policy, 0.9, 0.3) > 1.5
    assert speed_under(policy, 0.9, 0.3, catching_up=900) == 1
