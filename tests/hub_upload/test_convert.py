import os
import pydoc_data.topics

import pytest
import tiny
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from mla_moe.cli import main
from mla_moe.cli.parser import DEMO_SOURCE

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCALED = {"rope_theta": 500.0, "original_max_position_embeddings": 256}


def convert(*arguments):
    main(["convert", *map(str, arguments)])


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"num_key_value_heads": 6, "tie_word_embeddings": True},
        {"num_key_value_heads": 1, "head_dim": 14, "intermediate_size": 53, "num_hidden_layers": 1},
        {"rope_parameters": LLAMA3 | SCALED},
        {"rope_parameters": {"rope_type": "yarn", "factor": 8.0} | SCALED},
        {"model_type": "mistral", "sliding_window": None},
        {"model_type": "granite", **tiny.GRANITE_SCALES},
    ],
)
def test_the_converted_model_keeps_its_function(fields, tmp_path):
    source = tiny.dense(tmp_path / "source", **fields)
    convert(tmp_path / "source", tmp_path / "out")
    ours, ids = AutoModelForCausalLM.from_pretrained(tmp_path / "out"), tiny.tokens(2, 40)
    for converted in (ours, tiny.stock(tmp_path / "out")):
        assert_close(converted(ids).logits, source(ids).logits, atol=1e-4, rtol=0)
    assert ours.generate(ids, max_new_tokens=5).equal(source.generate(ids, max_new_tokens=5))
    assert (ours.lm_head.weight is ours.model.embed_tokens.weight) == source.config.tie_word_embeddings
    assert (ours.config.num_nextn_predict_layers, ours.config.bias_update_speed, ours.config.detach_mtp) == (
        1,
        0.001,
        True,
    )


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"model_type": "qwen2"}, "attention biases can only be fitted. Pass --data"),
        ({"model_type": "gemma"}, "model_type is gemma"),
        ({"attention_bias": True}, "attention_bias"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"model_type": "mistral", "sliding_window": 16}, "sliding_window"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "dynamic"),
    ],
)
def test_an_inexact_source_is_refused_with_the_reason(fields, reason, tmp_path):
    tiny.dense(tmp_path / "source", **fields)
    with pytest.raises(SystemExit, match=reason):
        convert(tmp_path / "source", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("flags", "words"), [(["--experts", 10**12], "machine's memory"), (["--top-k", 9], r"exceed --experts \(8\)")]
)
def test_impossible_experts_are_refused_before_any_weight_is_read(flags, words, tmp_path):
    tiny.dense(tmp_path / "source")
    (tmp_path / "source" / "model.safetensors").write_bytes(b"no weights")
    with pytest.raises(SystemExit, match=words):
        convert(tmp_path / "source", tmp_path / "out", *flags)


def test_a_damaged_source_is_named(tmp_path):
    tiny.dense(tmp_path / "source")
    shard = tmp_path / "source" / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(shard).items() if name != "model.norm.weight"}, shard)
    with pytest.raises(SystemExit, match=r"model\.norm\.weight"):
        convert(tmp_path / "source", tmp_path / "out")
    os.truncate(shard, 1000)
    with pytest.raises(SystemExit, match=r"model\.safetensors is truncated"):
        convert(tmp_path / "source", tmp_path / "out")


def test_a_full_folder_is_overwritten_only_on_request(tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    tiny.dense(source)
    tiny.model().save_pretrained(out, max_shard_size="100KB")
    (out / "notes.txt").write_text("mine")
    with pytest.raises(SystemExit, match="--overwrite"):
        convert(source, out)
    with pytest.raises(SystemExit, match="is the source"):
        convert(source, source, "--overwrite")
    convert(source, out, "--overwrite")
    assert [path.name for path in out.glob("model*")] == ["model.safetensors"]
    assert (out / "notes.txt").read_text() == "mine"


@pytest.mark.hub
def test_a_real_model_keeps_its_function_and_learns(tmp_path):
    convert(DEMO_SOURCE, tmp_path, "--experts", 3)  # few, since AdamW's state is most of this test's time
    text = pydoc_data.topics.topics["assignment"]  # English prose that comes with Python
    ids = AutoTokenizer.from_pretrained(tmp_path)(text, return_tensors="pt").input_ids[:, :256]
    assert ids.equal(AutoTokenizer.from_pretrained(DEMO_SOURCE)(text, return_tensors="pt").input_ids[:, :256])
    source, ours = (AutoModelForCausalLM.from_pretrained(name, dtype="float32") for name in (DEMO_SOURCE, tmp_path))
    with torch.no_grad():
        expected = source(ids).logits[0].log_softmax(-1)
        for converted in (ours, tiny.stock(tmp_path, dtype="float32")):
            actual = converted(ids).logits[0].log_softmax(-1)
            assert F.kl_div(actual, expected, reduction="batchmean", log_target=True) < 1e-5

    optimizer, losses = torch.optim.AdamW(ours.train().parameters(), lr=2e-5, fused=True), []
    for _ in range(4):
        output = ours(ids[:, :64], labels=ids[:, :64])
        output.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append([output.cross_entropy.item(), output.mtp_loss.item()])
    assert (torch.tensor(losses).diff(dim=0) < 0).all()
