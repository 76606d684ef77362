"""Every command opens the adapters that `AutoPeftModelForCausalLM` opens."""

import io
import json

import peft
import pytest
import tiny
import torch
from commands import last_log, train
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from mla_moe.cli import main
from mla_moe.evaluation import score_text
from mla_moe.loading import ModelSource
from mla_moe.trainers.responders import LocalModel

pytestmark = pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
IDS, LORA = tiny.tokens(1, 6), {"r": 2, "init_lora_weights": False}
KINDS = {
    "no task type": lambda: peft.LoraConfig(**LORA),
    "new tokens": lambda: peft.LoraConfig(**LORA, task_type="CAUSAL_LM", modules_to_save=["embed_tokens", "lm_head"]),
    "new trainable tokens": lambda: peft.LoraConfig(**LORA, trainable_token_indices=[tiny.VOCABULARY]),
    "new tokens, padded": lambda: peft.LoraConfig(**LORA, target_modules=["embed_tokens", "lm_head"]),
    "IA3": lambda: peft.IA3Config(target_modules=["o_proj"], feedforward_modules=[], init_ia3_weights=False),
    "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
}


def saved(kind, folder):
    """The adapted model, and its folder. That has a tokenizer only if tokens were added."""
    model, tokenizer, adapter = (
        AutoModelForCausalLM.from_pretrained(folder),
        tiny.tokenizer(),
        folder.parent / "adapter",
    )
    if kind.startswith("new"):
        tokenizer.add_tokens(["<new>"])
        tokenizer.save_pretrained(adapter)
        model.resize_token_embeddings(len(tokenizer), 64 if "padded" in kind else None, mean_resizing=False)
    (model := peft.get_peft_model(model, KINDS[kind]()).eval()).save_pretrained(adapter)
    return model, str(adapter)


@pytest.mark.parametrize("kind", KINDS)
def test_it_opens_as_it_was_saved_and_chats(kind, folder, monkeypatch, capsys):
    model, adapter = saved(kind, folder)
    assert_close(ModelSource(adapter).model()(IDS).logits, model(IDS).logits)
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\nAgain\n"))
    capsys.readouterr()
    main(["chat", adapter, "--max-new-tokens", "4"])
    prompt = tiny.tokenizer()("u:Hello</s>a:", return_tensors="pt").input_ids
    reply = model.generate(input_ids=prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=4)
    reply = reply[0, prompt.shape[1] :]
    assert capsys.readouterr().out.startswith(ModelSource(adapter).tokenizer().decode(reply, skip_special_tokens=True))


@pytest.mark.parametrize("kind", ["no task type", "new tokens"])
def test_it_is_scored_and_planned_and_teaches(kind, folder, tmp_path, capsys):
    model, adapter = saved(kind, folder)
    (text := tmp_path / "text.txt").write_text("some words")
    capsys.readouterr()
    main(["eval", adapter, "--text", str(text), "--json"])
    expected = score_text(model, tiny.tokenizer(), ["some words"]).figures()
    assert json.loads(capsys.readouterr().out) == pytest.approx(expected)
    main(["plan", adapter])
    assert "1 device" in capsys.readouterr().out
    assert_close(LocalModel.from_pretrained(adapter).model(IDS).logits, model(IDS).logits)


def test_one_with_new_tokens_becomes_a_reward_model_that_scores_grpo_on_it(folder, tmp_path):
    adapter, scorer = saved("new tokens", folder)[1], tmp_path / "scorer"
    train("reward", adapter, [{"prompt": "a<new>", "chosen": " yes", "rejected": " no"}] * 2, scorer)
    flags = "--per_device_train_batch_size", 2, "--num_generations", 2, "--max_completion_length", 3
    train("grpo", adapter, [{"prompt": "a<new>"}], tmp_path / "policy", "--reward_funcs", scorer, *flags)
    assert last_log(tmp_path / "policy")["rewards/scorer/std"] > 0
    with pytest.raises(SystemExit, match="not a reward model's adapter"):
        train("grpo", folder, [{"prompt": "a"}], tmp_path / "other", "--reward_funcs", adapter, *flags)
    with pytest.raises(SystemExit, match="SEQ_CLS, not for a language model"):
        main(["chat", str(scorer)])


def test_a_base_that_has_moved_is_named(folder):
    adapter = saved("no task type", folder)[1]
    folder.rename(folder.with_name("moved"))
    with pytest.raises(SystemExit, match=f"{folder}, is not there"):
        main(["chat", adapter])
