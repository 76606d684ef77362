"""Cached decoding, on the fast path, against full forward passes on the references."""

import copy
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from torch.testing import assert_close
from transformers import DynamicCache, StaticCache, TextIteratorStreamer

from mla_moe import use_backend
from mla_moe.modeling.generation import graph
from mla_moe.modeling.kernels import cpu

MODES = {
    "greedy": {},
    "sampling": {"do_sample": True, "top_p": 0.9, "num_return_sequences": 2},
    "beams": {"num_beams": 3, "num_return_sequences": 2},
    "static": {"cache_implementation": "static"},
    "static beams": {"cache_implementation": "static", "num_beams": 2},
    "chunked prefill": {"prefill_chunk_size": 4},
}


def generate(model, seed=0, **options):
    torch.manual_seed(seed)
    options = {"max_new_tokens": 10, "eos_token_id": None, **options}
    options = {name: value.to(model.device) if torch.is_tensor(value) else value for name, value in options.items()}
    return model.generate(**options, output_logits=True, return_dict_in_generate=True)


def assert_same(actual, expected):
    assert_close(actual.sequences, expected.sequences)
    assert_close(actual.logits, expected.logits, atol=1e-4, rtol=0)


def uncached(model, **options):
    options = {
        name: value for name, value in options.items() if name not in ("cache_implementation", "prefill_chunk_size")
    }
    with use_backend("torch"):
        return generate(model, use_cache=False, **options)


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


def test_the_cache_holds_only_the_latent_and_the_rotary_key_and_grows_in_place():
    model = tiny.model()
    with torch.no_grad():
        cache = model(tiny.tokens(2, 5)).cache
        address = cache.layers[0].keys.data_ptr()
        model(tiny.tokens(2, 1), cache=cache)
    assert [(layer.keys.shape, layer.values.shape) for layer in cache.layers] == [((2, 1, 6, 19), (2, 1, 6, 6))] * 3
    assert cache.layers[0].keys.data_ptr() == address


def test_a_cache_passes_between_autograd_modes():
    model, ids, cache = tiny.model(), tiny.tokens(1, 4), DynamicCache()
    steps = []
    for index, mode in enumerate((torch.inference_mode, torch.no_grad, torch.enable_grad, torch.no_grad)):
        with mode():
            steps.append(model(ids[:, index, None], cache=cache).logits.detach())
    assert_close(torch.cat(steps, 1), model(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_generate_runs_every_kernel_by_default(dtype, monkeypatch):
    declined = {}

    def spy(kernel, *args):
        result = kernel(*args)
        declined[kernel.__name__] = declined.get(kernel.__name__, False) or result is None
        return result

    for name in cpu.__all__:
        monkeypatch.setattr(cpu, name, partial(spy, getattr(cpu, name)))
    generate(tiny.model().to(dtype), **tiny.padded([tiny.tokens(3), tiny.tokens(2)], "left"))
    assert declined == dict.fromkeys(cpu.__all__, False)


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
    assert len(replays) == (8 if torch.cuda.get_device_capability()[0] in (9, 10) else 0)


def test_generation_stops_at_eos_and_leaves_the_cache_there(device):
    model, ids = tiny.model().to(device), tiny.tokens(1, 6)
    eos = uncached(model, input_ids=ids).sequences[0, 12].item()
    output = generate(model, input_ids=ids, eos_token_id=eos)
    assert_same(output, uncached(model, input_ids=ids, eos_token_id=eos))
    assert output.cache.get_seq_length() == output.sequences.shape[1] - 1


def test_a_hook_runs_at_every_step(device):
    model, calls = tiny.model().to(device), []
    model.model.norm.register_forward_hook(lambda *_: calls.append(None))
    generate(model, input_ids=tiny.tokens(1, 6))
    assert len(calls) == 10


def test_drafting_is_refused_by_name():
    with pytest.raises(NotImplementedError, match="use_mtp"):
        generate(tiny.model(), input_ids=tiny.tokens(1, 3), use_mtp=True)
