"""Sparse attention's equivalences, its loss, and its files. test_relatives.py compares it with stock."""

import pytest
import relatives
import tiny
import torch
import torch.nn.functional as F
from generating import assert_same, generate, uncached
from scaled import SETTINGS, stored
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM, StaticCache

from mla_moe import MlaMoeForCausalLM, use_backend
from mla_moe.cli import main
from mla_moe.modeling import recompute
from mla_moe.modeling.kernels import cpu, indexer, sparse
from mla_moe.serving.messages import EngineRequest, KvTransfer, SamplingParams, TokenOutput
from mla_moe.serving.scheduler import Scheduler
from mla_moe.serving.scheduler_config import SchedulerConfig

CLOSE = {"atol": 1e-4, "rtol": 0}
ROWS = [tiny.tokens(length, seed=length) for length in (13, 3, 9)]
IDS = tiny.tokens(2, 12)


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    for module in (indexer, sparse):
        monkeypatch.setattr(module, "TILE", 16)


def glm(**fields):
    """It has both kinds of layer: with an indexer, and with an earlier layer's choice."""
    return relatives.model("glm_moe_dsa", **fields)


def gradients(model, **inputs):
    model.zero_grad()
    labels = inputs["input_ids"].masked_fill(inputs.get("attention_mask", torch.ones(())) == 0, -100)
    output = model.train()(**inputs, labels=labels)
    output.loss.backward()
    return {"loss": output.indexer_loss} | {name: each.grad for name, each in model.named_parameters()}


@pytest.mark.parametrize("top_k", [2, 5, 20])  # in latent space, expanded, and dense
def test_packing_padding_and_recomputation_change_no_gradient(top_k, monkeypatch):
    model = glm(index_topk=top_k, indexer_loss_weight=1.0)
    expected = gradients(model, **tiny.packed(ROWS))
    assert_close(gradients(model, **tiny.padded(ROWS, "right")), expected, **CLOSE)
    left = tiny.padded(ROWS, "left")
    left["position_ids"] = (left["attention_mask"].cumsum(1) - 1).clamp(min=0)
    monkeypatch.setattr(recompute, "LEAST_CPU_VALUES", 0)
    assert_close(gradients(model, **left), expected, **CLOSE)
    model.gradient_checkpointing_enable({"use_reentrant": top_k != 5})
    assert_close(gradients(model, **tiny.packed(ROWS)), expected, **CLOSE)


@pytest.mark.parametrize("top_k", [2, 5])
def test_a_shared_prefix_changes_no_gradient(top_k):
    model, ids = glm(index_topk=top_k, indexer_loss_weight=1.0), tiny.tokens(3, 14)
    ids[2, :8] = ids[0, :8]
    assert_close(gradients(model, input_ids=ids, prompt_length=8), gradients(model, input_ids=ids), **CLOSE)


@pytest.mark.parametrize("top_k", [5, 20])
def test_the_loss_is_the_reports_and_trains_the_indexer_alone(top_k):
    model = relatives.model("deepseek_v32", index_topk=top_k, num_hidden_layers=1, num_nextn_predict_layers=0).train()
    attention, output = model.model.layers[0].self_attn, model(IDS, labels=IDS, output_attentions=True)
    x = model.model.layers[0].input_layernorm(model.model.embed_tokens(IDS))
    rotation = model.model.rotary_emb(torch.arange(12)[None])
    query, weights = attention.indexer.query(x, attention.q_a_layernorm(attention.q_a_proj(x)), rotation)
    products = torch.einsum("bthd,bsd->bths", query, attention.indexer.key(x, rotation)) / 11**0.5
    scores = (weights[..., None] / 35**0.5 * products.relu()).sum(2)
    shares = output.attentions[0].detach().mean(1)
    assert (shares > 0).sum(-1).max() == min(top_k, 12)
    expected = F.kl_div(scores.masked_fill(shares == 0, -1e9).log_softmax(-1), shares, reduction="sum") / IDS.numel()
    assert_close(output.indexer_loss, expected)
    assert_close(output.loss, output.cross_entropy + 0.01 * expected)

    def grads(loss):
        found = torch.autograd.grad(loss, dict(model.named_parameters()), retain_graph=True, allow_unused=True)
        return {name: grad for name, grad in found.items() if grad is not None and grad.any()}

    assert_close(own := grads(output.indexer_loss), grads(expected))
    assert own.keys() == {name for name, _ in model.named_parameters() if ".indexer." in name}
    assert not own.keys() & grads(output.cross_entropy).keys()


def test_the_indexer_learns_where_attention_looks():
    model = relatives.model("deepseek_v32", num_hidden_layers=1, num_nextn_predict_layers=0, index_topk=20).train()
    optimizer, losses = torch.optim.Adam(model.model.layers[0].self_attn.indexer.parameters(), 0.02), []
    for _ in range(30):
        (output := model(IDS, labels=IDS)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(output.indexer_loss.item())
    assert losses[-1] < losses[0] / 5


class Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        self.size = max(self.size, out.numel() if torch.is_tensor(out) else 0)
        return out


@pytest.mark.parametrize("training", [False, True])
def test_no_tensor_is_length_by_length(training):
    sizes = {"index_n_heads": 2, "num_hidden_layers": 1, "num_nextn_predict_layers": 0}
    model, ids = relatives.model("deepseek_v32", **sizes).train(training), tiny.tokens(1, 300)
    with Largest() as largest, torch.set_grad_enabled(training):
        loss = model(ids, labels=ids).loss
        if training:
            loss.backward()
    assert largest.size < 300 * 300 / 2


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"cache_implementation": "static"}, {"prefill_chunk_size": 4}])
def test_every_cache_gives_the_uncached_result(options):
    model, prompts = glm(), tiny.padded(ROWS, "left")
    expected = uncached(model, **prompts, **options, max_new_tokens=4)
    assert_same(generate(model, **prompts, **options, max_new_tokens=4), expected)
    model.model.layers[1].self_attn.kv_b_proj.register_forward_hook(lambda *_: None)  # so it cannot be absorbed
    assert_same(generate(model, **prompts, **options, max_new_tokens=4), expected)


def test_a_cache_goes_from_one_call_to_the_next():
    model = glm()
    first = generate(model, input_ids=IDS, max_new_tokens=3)
    longer = {"input_ids": torch.cat([first.sequences, IDS], 1), "max_new_tokens": 3}
    assert_same(generate(model, **longer, cache=first.cache), uncached(model, **longer))


def test_attention_weights_and_a_callers_mask_are_sparse_too():
    model, stock = glm(num_nextn_predict_layers=0), relatives.stock("glm_moe_dsa", attn_implementation="eager")
    model.load_state_dict(stock.state_dict())
    expected = stock(IDS, output_attentions=True)
    assert_close(model(IDS, output_attentions=True).attentions, expected.attentions, **CLOSE)
    mask = torch.full((1, 1, 12, 12), torch.finfo(torch.float32).min).triu(1)
    assert_close(model(IDS, attention_mask=mask).logits, expected.logits, **CLOSE)


def test_a_step_traces_whole():
    model = relatives.model("deepseek_v32", num_hidden_layers=1, num_nextn_predict_layers=0)
    cache = StaticCache(model.config, 16)
    with torch.no_grad():
        expected = model(IDS).logits[:, -1:]
        model(IDS[:, :-1], cache=cache)
        step = torch.compile(model, backend="eager", fullgraph=True)
        assert_close(step(IDS[:, -1:], cache=cache).logits, expected, **CLOSE)


def test_replayed_steps_turn_sparse_when_the_sequence_outgrows_index_topk(monkeypatch):
    replayed, replay = [], cpu.Tape.replay
    monkeypatch.setattr(cpu.Tape, "replay", lambda tape: replayed.append(replay(tape)))
    model = glm(index_topk=265, index_n_heads=20)
    output = generate(model, input_ids=IDS[:1, :3], max_new_tokens=280, use_mtp=False)
    assert len(replayed) > 270
    with use_backend("torch"), torch.no_grad():
        expected = model(output.sequences, use_cache=False).logits[:, 2:-1]
    assert_close(torch.stack(output.logits, 1), expected, **CLOSE)


def serve(model, *commands, **settings):
    scheduler = Scheduler(model, SchedulerConfig(2000, **settings))
    events = scheduler.step(commands)
    while not scheduler.is_idle:
        events += scheduler.step([])
    return events


@pytest.mark.parametrize("top_k", [5, 300])
def test_no_served_bit_depends_on_neighbours_drafts_or_a_split(top_k):
    model, prompts = glm(index_topk=top_k), [tiny.tokens(length, seed=length).tolist() for length in (9, 70)]
    requests = [EngineRequest(at, prompt, 1, 5, SamplingParams(logprobs=1)) for at, prompt in enumerate(prompts)]

    def reply(events):
        return [(event.token, event.logprobs) for event in events if isinstance(event, TokenOutput) and not event.id]

    alone = reply(serve(model, requests[0], use_mtp=False))
    assert reply(serve(model, *requests, use_mtp=True, chunk=7)) == alone
    (sent,) = (each for each in serve(model, EngineRequest(0, prompts[0], n=0)) if isinstance(each, KvTransfer))
    assert reply(serve(model, requests[0], sent)) == alone


def test_fp8_keeps_weights_proj_wide_and_quantizes_the_other_two(tmp_path):
    glm().save_pretrained(tmp_path / "wide")
    main(["convert", str(tmp_path / "wide"), str(tmp_path / "fp8"), "--to", "fp8"])
    tensors = {
        name.partition("layers.0.self_attn.indexer.")[2]: each for name, each in stored(tmp_path / "fp8").items()
    }
    assert {name for name in tensors if name and tensors[name].dtype is torch.float8_e4m3fn} == {
        "wq_b.weight",
        "wk.weight",
    }
    model, wide = (AutoModelForCausalLM.from_pretrained(tmp_path / "fp8") for _ in range(2))
    options = {"input_ids": IDS, "max_new_tokens": 3}
    assert_same(generate(model, **options), uncached(wide.dequantize(), **options))


def test_the_released_config_builds():
    """The sizes are the type's defaults."""
    yarn = {
        "type": "yarn",
        "factor": 40,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "original_max_position_embeddings": 4096,
    }
    fields = {
        "rope_scaling": yarn,
        "num_nextn_predict_layers": 1,
        "quantization_config": SETTINGS | {"scale_fmt": "ue8m0"},
    }
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("deepseek_v32", **fields))
    indexers = sum(each.numel() for name, each in model.named_parameters() if ".indexer." in name)
    assert type(model) is MlaMoeForCausalLM and indexers == 62 * (1536 * 8192 + 7168 * (128 + 64) + 256)


@pytest.mark.parametrize("fields", [{"index_topk": 0}, {"index_head_dim": 4}, {"indexer_types": ["shared"] * 3}])
def test_an_impossible_indexer_is_named(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        glm(**fields)
