import copy
import json
import pydoc_data.topics
import re

import pytest
import tiny
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from mla_moe.cli import main
from mla_moe.hub_upload.convert.gguf_limits import check_expressible
from mla_moe.hub_upload.fitting import attend, conversion
from mla_moe.hub_upload.fitting.report import context_limit
from mla_moe.hub_upload.fitting.routers import sigmoid_route, sigmoid_router, softmax_route
from mla_moe.hub_upload.fitting.rows import data_rows
from mla_moe.tokenization import load_tokenizer

TEXT = pydoc_data.topics.topics["specialnames"].encode("ascii", "ignore").decode()[:9000]
EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 24}
SOURCES = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 64},
    "qwen2": {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 500.0}},
    "qwen3": {"head_dim": 12},
    "granite": tiny.GRANITE_SCALES,
    "granitemoe": tiny.GRANITE_SCALES | EXPERTS,
    "mixtral": EXPERTS,
    "qwen3_moe": EXPERTS | {"moe_intermediate_size": 16, "mlp_only_layers": [0], "norm_topk_prob": True},
    "olmoe": EXPERTS,
}


def write_source(folder, model_type="llama", **fields):
    """A trained model's states share a direction, which the fit relies on. A random model's get one here."""
    source = tiny.dense(folder / "source", model_type, **{"num_hidden_layers": 2, "initializer_range": 0.12} | fields)
    with torch.no_grad():
        source.model.embed_tokens.weight.mul_(4)[:, 0] = 3
    source.save_pretrained(folder / "source")
    (folder / "data.txt").write_text(TEXT)
    return source


def convert(folder, *flags, out="out", data="data.txt"):
    sizes = ["--context", 48, "--tokens", 1600, "--steps", 4, "--own-texts", 0]
    main(["convert", *map(str, [folder / "source", folder / out, "--data", folder / data, *sizes, *flags])])
    return AutoModelForCausalLM.from_pretrained(folder / out)


def held_out():
    return torch.tensor(tiny.tokenizer().encode(TEXT[-48:]))[None]


@torch.no_grad()
def kl(source, converted, ids=None):
    ids = held_out() if ids is None else ids
    before, after = (model(ids).logits[:, :-1].flatten(0, 1).log_softmax(-1) for model in (source, converted))
    return F.kl_div(after, before, reduction="batchmean", log_target=True).item()


def printed(capsys, row):
    return [*map(float, re.search(rf"{row} +(\S+) +(\S+)", capsys.readouterr().out).groups())]


@pytest.mark.parametrize("model_type", SOURCES)
def test_each_source_becomes_a_plain_v3_model_that_is_close_to_it(model_type, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(attend, "CPU_HAS_BF16", False)  # so that the printed KL has no rounding in it
    source = write_source(tmp_path, model_type, **SOURCES[model_type])
    ours = convert(tmp_path, "--kv-lora-rank", 40)
    # Under its model type, Qwen2 reads the tokenizer by rules of its own.
    last_row = load_tokenizer(tmp_path / "source")(TEXT, return_tensors="pt").input_ids[:, -48:]
    assert printed(capsys, "KL, rows of 48")[1] == pytest.approx(kl(source, ours, last_row), rel=0.01, abs=1e-4)
    without_attention = copy.deepcopy(source)
    for layer in without_attention.model.layers:
        layer.self_attn.o_proj.weight.data.zero_()
    assert kl(source, ours) < min(0.02, 0.1 * kl(source, without_attention))
    assert_close(tiny.stock(tmp_path / "out")(held_out()).logits, ours(held_out()).logits, atol=1e-4, rtol=0)
    check_expressible("out", ours.config)
    saved = json.loads((tmp_path / "out" / "config.json").read_text())
    wanted = {"model_type": "deepseek_v3", "topk_method": "noaux_tc", "rope_scaling": None, "q_lora_rank": None}
    assert saved.items() >= (wanted | {"tie_word_embeddings": False, "max_position_embeddings": 48}).items()
    mlp, source_mlp = (
        ours.model.layers[1].mlp,
        source.model.layers[1].get_submodule("block_sparse_moe" if model_type == "granitemoe" else "mlp"),
    )
    assert hasattr(mlp, "experts") == hasattr(source_mlp, "experts")
    if hasattr(mlp, "experts"):
        assert all(weight.equal(source_mlp.experts.get_parameter(n)) for n, weight in mlp.experts.named_parameters())
        x, router = torch.randn(64, 48), getattr(source_mlp, "router", None) or source_mlp.gate
        assert mlp.gate(x).chosen.sort().values.equal(router(x)[2].sort().values)


@pytest.mark.parametrize("normalized", [True, False])
def test_sigmoid_gates_follow_softmax_gates(normalized):
    config = tiny.config(norm_topk_prob=normalized)
    torch.manual_seed(0)
    x, weight = F.pad(torch.randn(2000, 15), (1, 0), value=4), torch.randn(32, 16) * 0.2
    gates, chosen = sigmoid_route(config, x @ sigmoid_router(config, weight, x).T)
    wanted_gates, wanted = softmax_route(config, x @ weight.T)
    assert chosen.equal(wanted)
    assert gates.dist(wanted_gates) < (0.03 if normalized else 0.2) * wanted_gates.norm()


def test_the_default_halves_a_small_cache_and_steps_recover_some_of_the_loss(tmp_path, capsys):
    source = write_source(tmp_path, num_hidden_layers=1)
    start = convert(tmp_path, "--steps", 0, out="start")
    assert printed(capsys, "Cached values a token and layer") == [32, 16]
    assert kl(source, convert(tmp_path, "--steps", 80)) < 0.9 * kl(source, start)


def test_experts_on_request_change_no_logit(tmp_path):
    write_source(tmp_path, "granite", **tiny.GRANITE_SCALES)
    dense, sparse = convert(tmp_path), convert(tmp_path, "--experts", 5, "--top-k", 3, out="sparse")
    assert sparse.model.layers[1].mlp.gate(torch.randn(1, 48)).chosen.shape == (1, 3)
    assert_close(sparse(held_out()).logits, dense(held_out()).logits, atol=1e-4, rtol=0)


def test_a_stopped_conversion_goes_on_to_the_same_weights(tmp_path, monkeypatch):
    write_source(tmp_path, "mixtral", **EXPERTS)
    convert(tmp_path, "--own-texts", 4, out="whole")
    fit_layer, fitted = conversion.fit_layer, []

    def stopping_once(*args):
        fitted.append(args[-1])
        weights = fit_layer(*args)
        if fitted == [0, 1]:
            raise KeyboardInterrupt
        return weights

    monkeypatch.setattr(conversion, "fit_layer", stopping_once)
    with pytest.raises(SystemExit):
        convert(tmp_path, "--own-texts", 4)
    assert not (tmp_path / "out" / "config.json").exists()
    convert(tmp_path, "--own-texts", 4)
    assert fitted == [0, 1, 1]
    whole, resumed = ({file.name: file.read_bytes() for file in (tmp_path / out).iterdir()} for out in ("whole", "out"))
    assert whole == resumed


def test_chats_are_data_and_then_prompts_for_an_mtp_module(tmp_path):
    write_source(tmp_path, num_hidden_layers=1).bfloat16().save_pretrained(tmp_path / "source")
    chats = (
        {"instruction": TEXT[start : start + 8] + "?", "output": TEXT[start:][:400]} for start in range(0, 800, 200)
    )
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    trunk = convert(tmp_path, data="chats.jsonl").state_dict()
    for prompts in (["--data", tmp_path / "chats.jsonl"], ["--overwrite"]):
        flags = ["--mtp", "--own-texts", 2, "--steps", 2, *prompts]
        main(["convert", *map(str, [tmp_path / "out", tmp_path / "drafting", *flags])])
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "drafting")
    assert model.config.num_nextn_predict_layers == 1 and model.dtype == torch.bfloat16
    assert all(weight.equal(model.state_dict()[name]) for name, weight in trunk.items())


def test_a_source_too_large_for_memory_writes_no_text(tmp_path, monkeypatch, caplog):
    write_source(tmp_path, num_hidden_layers=1)
    monkeypatch.setattr(conversion, "_ROOM_TO_GENERATE", 1e12)
    monkeypatch.setattr(conversion, "AutoModelForCausalLM", None)
    convert(tmp_path, "--own-texts", 4)
    assert "writes no text of its own" in caplog.text


@pytest.mark.parametrize(
    ("fields", "flags", "words"),
    [
        ({"max_position_embeddings": 4000}, ["--context", 4000, "--tokens", 8000], "has 9,000 tokens.* needs 12,000"),
        ({}, ["--tokens", 100], "--tokens is 100, and this model needs 768"),
        ({}, ["--kv-lora-rank", 1], "--kv-lora-rank must be at least 2"),
        ({}, ["--top-k", 1], "--top-k needs --experts"),
        ({}, ["--to", "fp8"], "Convert that folder"),
        ({}, ["--mtp"], "Convert .* first"),
        ({"model_type": "mistral", "sliding_window": 16}, [], "sliding_window of 16"),
        ({"model_type": "olmoe", "clip_qkv": 8.0, **EXPERTS}, [], "clip_qkv"),
        ({"model_type": "mixtral", **EXPERTS}, ["--experts", 4], "keeps its own experts"),
        ({"model_type": "qwen3_moe", **SOURCES["qwen3_moe"], "mlp_only_layers": [1]}, [], "dense layer after"),
    ],
)
def test_what_cannot_work_is_refused_before_the_work(fields, flags, words, tmp_path):
    write_source(tmp_path, **fields)
    with pytest.raises(SystemExit, match=words):
        convert(tmp_path, *flags)
    assert not (tmp_path / "out").exists()


def test_a_missing_tensor_is_named_before_the_work(tmp_path):
    write_source(tmp_path, "mixtral", **EXPERTS)
    shard, name = tmp_path / "source" / "model.safetensors", "layers.1.block_sparse_moe.experts.5.w2.weight"
    save_file({key: tensor.clone() for key, tensor in load_file(shard).items() if key != f"model.{name}"}, shard)
    with pytest.raises(SystemExit, match=name):
        convert(tmp_path)
    assert not (tmp_path / "out").exists()


def test_no_held_out_token_is_fitted_on():
    class Counting:
        bos_token_id = None

        def encode(self, text, **_):
            return list(range(len(text)))

    for length in (3072, 5000, 50_000):
        rows = data_rows(["x" * length], Counting(), 8000, 1024, 8)
        assert {len(row) for row in rows.fitted} == {512, 1024}
        assert max(map(max, rows.fitted)) < min(min(row) for group in rows.held_out.values() for row in group)


@pytest.mark.parametrize(("breaks_at", "limit"), [(4095, 4096), (2500, 2048), (1100, 1024), (520, 512)])
def test_the_context_limit_is_where_the_kl_still_holds(breaks_at, limit):
    assert context_limit(0.05 + (torch.arange(4095) >= breaks_at).float()) == limit
