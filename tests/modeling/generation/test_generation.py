"""Cached decoding, on the fast path, against full forward passes on the references."""

import copy
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import tiny
import torch
from generating import assert_same, generate, uncached, watch_passes
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from torch.testing import assert_close
from transformers import DynamicCache, StaticCache, TextIteratorStreamer

from mla_moe import use_backend
from mla_moe.modeling.generation import graph
from mla_moe.modeling.kernels import cpu

MODES = {
    "greedy": {},
    "beams": {"num_beams": 3, "num_return_sequences": 2},
    "static": {"cache_implementation": "static"},
    "static beams": {"cache_implementation": "static", "num_beams": 2},
    "chunked prefill": {"prefill_chunk_size": 4},
    "drafting": {"use_mtp": True},
    "transformers' loop": {"output_hidden_states": True, "do_sample": True, "num_return_sequences": 2},
    "transformers' loop, static": {"output_hidden_states": True, "cache_implementation": "static"},
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("lengths", [(7,), (9, 3, 1)])
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_cached_decoding_equals_full_passes(mode, lengths, backend, device):
    model = tiny.model().to(device)
    options = tiny.padded([tiny.tokens(n, seed=n) for n in lengths], "left") | MODES[mode]
    with use_backend(backend):
        assert_same(generate(model, **options), uncached(model, **options))


def test_long_left_padded_runs_equal_transformers_solo_runs(folder, device):
    rows = [tiny.tokens(300), tiny.tokens(5, seed=1)]
    together = generate(tiny.model().to(device), **tiny.padded(rows, "left"), max_new_tokens=90)
    for index, row in enumerate(rows):
        alone = generate(tiny.stock(folder).to(device), input_ids=row[None], max_new_tokens=90)
        assert_close(torch.stack(together.logits)[:, index], torch.cat(alone.logits), atol=1e-4, rtol=0)


def test_a_streamer_gets_every_token(device):
    tokenizer, model, ids = tiny.tokenizer(), tiny.model().to(device), tiny.tokens(1, 6)
    streamer = TextIteratorStreamer(tokenizer)
    assert_same(output := generate(model, input_ids=ids, streamer=streamer), uncached(model, input_ids=ids))
    assert "".join(streamer) == tokenizer.decode(output.sequences[0])


@pytest.mark.parametrize(
    "new_cache", [lambda _: DynamicCache(), lambda c: DynamicCache(config=c), lambda c: StaticCache(c, 64)]
)
def test_a_cache_can_be_reused_copied_and_cropped(new_cache, device):
    model = tiny.model().to(device)
    cache = new_cache(model.config)
    first = generate(model, input_ids=tiny.tokens(1, 6), cache=cache).sequences.cpu()
    spare = copy.deepcopy(cache)
    longer = torch.cat([first, tiny.tokens(1, 3, seed=1)], 1)
    assert_same(generate(model, input_ids=longer, cache=cache), uncached(model, input_ids=longer))
    spare.crop(-4)
    forked = torch.cat([first[:, :-5], tiny.tokens(1, 2, seed=2)], 1)
    assert_same(generate(model, input_ids=forked, cache=spare), uncached(model, input_ids=forked))


def test_the_cache_holds_only_the_latent_and_the_rotary_key():
    model = tiny.model()
    with torch.no_grad():
        cache = model(tiny.tokens(2, 5)).cache
        model(tiny.tokens(2, 1), cache=cache)
    assert [(layer.keys.shape, layer.values.shape) for layer in cache.layers] == [((2, 1, 6, 19), (2, 1, 6, 6))] * 3


def test_a_cache_passes_between_autograd_modes():
    model, ids, cache = tiny.model(), tiny.tokens(1, 4), DynamicCache()
    steps = []
    for index, mode in enumerate((torch.inference_mode, torch.no_grad, torch.enable_grad, torch.no_grad)):
        with mode():
            steps.append(model(ids[:, index, None], cache=cache).logits.detach())
    assert_close(torch.cat(steps, 1), model(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_generate_runs_every_kernel_by_default(dtype, monkeypatch):
    for_adapters = {"adapted_experts", "add_low_rank", "constant", "gated"}
    for_relatives = {"layer_norm", "rotate_leading", "scale", "sparse_latent_attention", "top_keys"}
    declined, names = {}, {*cpu.__all__} - {"Tape", "dequantize", "fused_group", *for_adapters, *for_relatives}

    def spy(kernel, *args):
        result = kernel(*args)
        declined[kernel.__name__] = declined.get(kernel.__name__, False) or result is None
        return result

    for name in names:
        monkeypatch.setattr(cpu, name, partial(spy, getattr(cpu, name)))
    generate(tiny.model().to(dtype), **tiny.padded([tiny.tokens(3), tiny.tokens(2)], "left"), use_mtp=True)
    assert declined == dict.fromkeys(names, False)


def test_bf16_decoding_is_as_close_to_fp32_as_transformers_is(folder, device):
    ids = tiny.tokens(16, 24).to(device)

    def stepwise(model):
        cache = DynamicCache()
        with torch.no_grad():
            return torch.cat([model.to(device)(step, cache=cache).logits for step in ids.split(1, 1)], 1).float()

    exact = stepwise(tiny.model().bfloat16().float())
    ours, stock = (stepwise(model) - exact for model in (tiny.model().bfloat16(), tiny.stock(folder, dtype="bfloat16")))
    assert ours.abs().median() <= stock.abs().median()


def scale_outputs(model):
    for name, module in model.named_modules():
        if name.endswith(("kv_b_proj", "up_proj")):
            module.register_forward_hook(lambda _, __, output: output * 1.5)


def edit_in_place(model):
    for parameter in model.parameters():
        parameter.data.mul_(1.2)


def adapt(model):
    get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))


@pytest.mark.parametrize("change", [scale_outputs, edit_in_place, adapt])
def test_a_change_to_the_model_reaches_the_fast_path(change, device):
    model, ids = tiny.model().to(device), tiny.tokens(1, 6)
    before = generate(model, input_ids=ids)
    change(model)
    assert_same(after := generate(model, input_ids=ids), uncached(model, input_ids=ids))
    assert not torch.allclose(after.logits[0], before.logits[0], atol=1e-2)


def test_an_adapted_model_still_attends_in_latent_space():
    model, expanded = tiny.model(), []
    adapt(model)
    attention = model.model.layers[0].self_attn
    attention._expand = lambda latent, expand=attention._expand: (expanded.append(latent.shape[1]), expand(latent))[1]
    generate(model.eval(), input_ids=tiny.tokens(1, 6), use_mtp=False)
    assert expanded == [6]


def test_threads_generate_at_once(device):
    model, prompts = tiny.model().to(device), [tiny.tokens(1, 5, seed=seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda ids: generate(model, input_ids=ids), prompts))
    for ids, output in zip(prompts, together, strict=True):
        assert_same(output, uncached(model, input_ids=ids))


def test_bad_input_names_its_cause():
    model = tiny.model()
    with pytest.raises(ValueError, match="empty"):
        model(tiny.tokens(1, 0))
    with pytest.raises(ValueError, match="attention_mask"):
        model(tiny.tokens(1, 5), attention_mask=torch.ones(1, 4))
    with pytest.raises(ValueError, match="room for 4"):
        model(tiny.tokens(1, 5), cache=StaticCache(model.config, 4))


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"use_cache": False}])
@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"input_ids": tiny.tokens(1, 0)}, "empty"),
        ({"input_ids": tiny.tokens(2, 2), "attention_mask": torch.tensor([[1, 1], [0, 0]])}, "empty"),
        ({"input_ids": torch.tensor([[5, 103]])}, "id 103 is outside"),
        ({"input_ids": torch.tensor([[-1, 5]])}, "id -1 is outside"),
    ],
)
def test_a_bad_prompt_is_named(inputs, cause, options):
    with pytest.raises(ValueError, match=cause):
        generate(tiny.model(), **inputs, **options)


@pytest.mark.parametrize(
    "other", [{"num_hidden_layers": 2}, {"num_hidden_layers": 4}, {"kv_lora_rank": 20}, {"qk_rope_head_dim": 4}]
)
@pytest.mark.parametrize("call", [generate, lambda model, **inputs: model(**inputs)])
def test_a_cache_from_another_model_is_named(other, call):
    cache = tiny.model(**other)(tiny.tokens(1, 3)).cache
    with pytest.raises(ValueError, match="another model"):
        call(tiny.model(), input_ids=tiny.tokens(1, 5), cache=cache)


def test_a_cache_that_does_not_fit_the_prompt_is_named():
    model = tiny.model()
    with pytest.raises(ValueError, match="longer than the cache"):
        generate(model, input_ids=tiny.tokens(1, 3), cache=model(tiny.tokens(1, 3)).cache)
    with pytest.raises(ValueError, match="holds 2 rows"):
        generate(model, input_ids=tiny.tokens(1, 5), cache=model(tiny.tokens(2, 3)).cache)


@pytest.mark.parametrize("options", [{"do_sample": True, "num_return_sequences": 4}, {"num_beams": 4}])
def test_rows_share_their_prompts_prefill_and_cache(options):
    passes = watch_passes(model := tiny.model())
    model.generate(tiny.tokens(2, 700), max_new_tokens=3, eos_token_id=None, use_mtp=False, **options)
    assert [each["input_ids"].shape for each in passes] == [(2, 700), (8, 1), (8, 1)]
    assert passes[-1]["cache"].pool.taken < 3 * 700


def test_prefill_is_cut_into_bounded_passes_and_skips_padding():
    passes = watch_passes(model := tiny.model())
    generate(model, **tiny.padded([tiny.tokens(9), tiny.tokens(2100), tiny.tokens(7)], "left"), max_new_tokens=1)
    assert [each["input_ids"].shape for each in passes] == [(1, 2048), (1, 52), (2, 9)]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_steps_are_replayed_as_the_cache_grows(mode, monkeypatch):
    replayed, replay = [], cpu.Tape.replay
    monkeypatch.setattr(cpu.Tape, "replay", lambda tape: (replayed.append(tape), replay(tape)))
    model = tiny.model()
    with mode():
        output = generate(model, input_ids=tiny.tokens(2, 5), max_new_tokens=400, use_mtp=False)
    assert len(set(replayed)) > 1 and len(replayed) > 390
    assert_close(torch.stack(output.logits, 1), model(output.sequences.clone()).logits[:, 4:-1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("op", ["add", "rms_norm", "route", "store", "latent_attention"])
def test_a_step_with_a_torch_op_in_it_is_not_replayed(op, monkeypatch):
    monkeypatch.setattr(cpu, op, lambda *_: None)
    model, ids = tiny.model(), tiny.tokens(1, 6)
    with torch.inference_mode():
        assert_same(generate(model, input_ids=ids), uncached(model, input_ids=ids))


def test_prompt_tuning_reaches_generation():
    config, ids = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), tiny.tokens(1, 4)
    model = get_peft_model(tiny.model(), config).eval()
    first = generate(model, input_ids=ids, attention_mask=torch.ones_like(ids)).logits[0]
    assert_close(first, model(ids).logits[:, -1], atol=1e-4, rtol=0)


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def replays(monkeypatch):
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (seen.append(graph), replay(graph)))
    return seen


@needs_gpu
def test_steps_are_replayed_and_captured_again_when_the_cache_is_full(replays, monkeypatch):
    monkeypatch.setattr(graph, "_SPARE_TOKENS", 4)
    model, options = tiny.model().cuda(), tiny.padded([tiny.tokens(7), tiny.tokens(3)], "left")
    output = generate(model, **options, max_new_tokens=100)
    assert (len(replays), len(set(replays))) == (98, 2)
    assert output.cache.get_seq_length() == 106
    assert_same(output, uncached(model, **options, max_new_tokens=100))


@needs_gpu
def test_a_large_bf16_batch_replays_what_it_would_launch(replays):
    model, ids = tiny.model(hidden_size=48, moe_intermediate_size=24).cuda().bfloat16(), tiny.tokens(20, 5)
    assert_same(generate(model, input_ids=ids), generate(model, input_ids=ids, disable_compile=True))
    assert len(replays) == 8


def test_generation_stops_at_eos_and_leaves_the_cache_there(device):
    model, ids = tiny.model().to(device), tiny.tokens(1, 6)
    eos = uncached(model, input_ids=ids).sequences[0, 12].item()
    output = generate(model, input_ids=ids, eos_token_id=eos)
    assert_same(output, uncached(model, input_ids=ids, eos_token_id=eos))
    assert output.cache.get_seq_length() == output.sequences.shape[1] - 1


def test_a_hook_runs_at_every_step(device):
    model, calls = tiny.model().to(device), []
    model.model.norm.register_forward_hook(lambda *_: calls.append(None))
    generate(model, input_ids=tiny.tokens(1, 6), use_mtp=False)
    assert len(calls) == 10
