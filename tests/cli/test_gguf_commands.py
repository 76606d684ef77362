"""Each command that takes a model takes the path of a GGUF file."""

import io
import json

import gguf_files
import pytest
import servers
import tiny
import torch
from gguf_files import TEXT
from peft import LoraConfig, get_peft_model
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from mla_moe.cli import main
from mla_moe.loading import ModelSource
from mla_moe.serving.fingerprint import fingerprint


@pytest.fixture
def file(tmp_path, monkeypatch):
    """By a name that could also be a hub id's."""
    monkeypatch.chdir(tmp_path)
    plain = gguf_files.write(tmp_path / "model.gguf", gguf_files.MIXED)
    plain.save_pretrained("plain")
    gguf_files.tokenizer().save_pretrained("plain")
    return "model.gguf"


def test_eval_scores_it_as_the_plain_model(file, tmp_path, capsys):
    (tmp_path / "text.txt").write_text(TEXT)
    scores = []
    for model in (file, "plain"):
        main(["eval", model, "--text", "text.txt", "--json", "--dtype", "float32"])
        scores.append(json.loads(capsys.readouterr().out))
    assert scores[0] == pytest.approx(scores[1], rel=0.02)


@pytest.mark.parametrize(
    "command",
    [
        ["sft"],
        ["dpo", "--precompute_ref_log_probs"],
        ["grpo", "--reward_funcs", "think_format", "--max_completion_length", "3", "--num_generations", "2"],
    ],
    ids=lambda command: command[0],
)
def test_an_adapter_trains_on_it_and_reopens(command, file, tmp_path, monkeypatch, capsys):
    record = {"prompt": [{"role": "user", "content": "a"}], "completion": [{"role": "assistant", "content": "fox"}]}
    if command[0] == "dpo":
        record |= {"chosen": record.pop("completion"), "rejected": [{"role": "assistant", "content": "dog"}]}
    (tmp_path / "data.jsonl").write_text(f"{json.dumps(record)}\n" * 4)
    flags = "--data data.jsonl --output out --use_peft --max_steps 1 --per_device_train_batch_size 2 --use_cpu"
    main([command[0], file, *command[1:], *flags.split(), "--learning_rate", "1e-2"])
    monkeypatch.chdir(tmp_path / "plain")
    model, ids = AutoModelForCausalLM.from_pretrained(tmp_path / "out"), tiny.tokens(1, 5)
    assert model.lm_head.weight.dtype is torch.uint8
    if command == ["sft"]:
        assert not model(ids).logits.equal(AutoModelForCausalLM.from_pretrained(tmp_path / file)(ids).logits)
    capsys.readouterr()
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    main(["chat", str(tmp_path / "out"), "--max-new-tokens", "3"])
    assert capsys.readouterr().out.endswith("\n")


def test_the_other_layout_converts_alone_and_under_an_adapter(file, tmp_path):
    plain = gguf_files.write(tmp_path / file, halves=False, fused=True)
    lora = LoraConfig(r=2, lora_alpha=1, init_lora_weights=False)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(file, dtype=torch.float32), lora)
    adapted.save_pretrained("adapter")
    merged = adapted.merge_and_unload().dequantize()
    for source, output, wanted in ((file, "wide", plain), ("adapter", "merged.gguf", merged)):
        main(["convert", source, output])
        model = AutoModelForCausalLM.from_pretrained(output, dtype=torch.float32)
        assert_close(model.state_dict(), wanted.state_dict(), atol=1e-6, rtol=2**-8)  # bf16's rounding
        assert AutoTokenizer.from_pretrained(output).encode(TEXT) == gguf_files.tokenizer().encode(TEXT)


@servers.USES_COMPLETIONS
def test_it_is_served(file):
    source = ModelSource(file, dtype="float32")
    model, tokenizer = source.model(), source.tokenizer()
    ids = tokenizer("The fox", return_tensors="pt").input_ids
    wanted = model.generate(ids, max_new_tokens=4, do_sample=False)[0, ids.shape[1] :]
    with servers.running(model, tokenizer) as server:
        reply = servers.client(server.url).completions.create(
            model="tiny", prompt="The fox", max_tokens=4, temperature=0
        )
    assert reply.choices[0].text == tokenizer.decode(wanted, skip_special_tokens=True)


def test_a_server_knows_it_by_its_content(file, tmp_path):
    gguf_files.write(tmp_path / "same.gguf", gguf_files.MIXED)
    gguf_files.write(tmp_path / "other.gguf")
    first, same, other = (fingerprint(ModelSource(name)) for name in (file, "same.gguf", "other.gguf"))
    assert first == same != other


def test_a_bad_file_is_one_line(file, tmp_path):
    (tmp_path / file).write_bytes((tmp_path / file).read_bytes()[:-99])
    with pytest.raises(SystemExit, match=r"model\.gguf is truncated"):
        main(["chat", file])
