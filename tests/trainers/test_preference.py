"""DPO, KTO and RLOO against TRL's own trainers, and what they add to those."""

import math

import datasets
import gguf_files
import pytest
import tiny
import torch
import trl
from peft import LoraConfig, get_peft_model
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, TrainerCallback

from mla_moe import trainers

PROMPTS = ["one", "three or four", "a much longer question", "x"]
PAIRS = {
    "prompt": PROMPTS,
    "chosen": [" yes", " it is so", " no", " fine"],
    "rejected": [" never", " o", " ah", " bad"],
}
DATA = {
    "DPO": PAIRS,
    "KTO": {"prompt": PROMPTS, "completion": PAIRS["chosen"], "label": [True, False, False, True]},
    "RLOO": {"prompt": PROMPTS},
}
STEPS = {"max_steps": 3, "optim": "sgd", "learning_rate": 0.01, "max_length": 64, "activation_checkpointing": False}
POLICY_ALONE = {"mtp_loss_weight": 0, "balance_loss_weight": 0, "bias_update_speed": 0}
methods = pytest.mark.parametrize("method", DATA)


class Reseed(TrainerCallback):
    """TRL's shuffle of the rollouts draws random numbers, and the next step would sample other ones."""

    def on_step_begin(self, args, state, control, **_):
        torch.manual_seed(state.global_step)


def letters(completions, **_):
    return [sum(map(ord, completion)) % 7 / 7 for completion in completions]


def build(package, method, model, settings, data=None, **options):
    settings = STEPS | {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2} | settings
    if method == "RLOO":
        del settings["max_length"]
        settings |= {"per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 4}
        options["reward_funcs"] = letters
    args, data = getattr(package, f"{method}Config")(**settings), datasets.Dataset.from_dict(data or DATA[method])
    return getattr(package, f"{method}Trainer")(model=model, args=args, train_dataset=data, **options)


def logged(trainer, name="loss"):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def adapted(**options):
    torch.manual_seed(1)
    return get_peft_model(tiny.model(), LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM", **options))


@pytest.mark.parametrize(
    ("method", "start"), [("DPO", "model"), ("DPO", "adapter"), ("KTO", "model"), ("RLOO", "adapter")]
)
def test_without_the_added_losses_three_steps_equal_trls(method, start, folder, common):
    results = []
    for package, settings in ((trl, common), (trainers, common | POLICY_ALONE)):
        model = str(folder) if start == "model" else adapted()
        trainer = build(package, method, model, settings, processing_class=tiny.tokenizer(), callbacks=[Reseed()])
        before = {name: each.clone() for name, each in trainer.model.named_parameters() if each.requires_grad}
        trainer.train()
        moves = {name: trainer.model.get_parameter(name) - each for name, each in before.items()}
        results.append((logged(trainer), moves))
    assert_close(*results, atol=2e-5, rtol=1e-3)
    assert max(each.abs().max() for each in moves.values()) > 1e-3


@methods
def test_mtp_and_the_biases_move_and_the_policy_gets_none_of_mtps_gradient(method, folder, common):
    def trained(**settings):
        settings |= {"max_steps": 1, "max_grad_norm": 0, "bias_update_speed": 0.001}
        trainer = build(trainers, method, str(folder), common | settings)
        trainer.train()
        return trainer.model.state_dict(), logged(trainer)

    (weights, loss), (without, plain_loss), start = trained(), trained(mtp_loss_weight=0), tiny.model().state_dict()
    mtp = f"model.layers.{tiny.model().config.num_hidden_layers}."
    for name in (f"{mtp}eh_proj.weight", "model.layers.1.mlp.gate.e_score_correction_bias"):
        assert not torch.equal(weights[name], start[name])
    assert_close(weights["model.layers.0.self_attn.o_proj.weight"], without["model.layers.0.self_attn.o_proj.weight"])
    assert loss == pytest.approx(plain_loss, abs=1e-6)


@pytest.mark.parametrize(("method", "precomputed"), [("DPO", False), ("DPO", True), ("KTO", False)])
def test_an_adapter_with_a_trained_router_is_its_own_reference(common, method, precomputed):
    settings = common | {"max_steps": 1, "precompute_ref_log_probs": precomputed}
    trainer = build(trainers, method, adapted(modules_to_save=["gate"]), settings, processing_class=tiny.tokenizer())
    trainer.train()
    assert logged(trainer) == pytest.approx([math.log(2) if method == "DPO" else 0.5], abs=1e-5)
    assert list(trainer.model.peft_config) == ["default"]


def test_a_new_adapter_that_changes_its_base_is_its_own_reference(folder, common):
    pissa = LoraConfig(r=2, init_lora_weights="pissa", target_modules=["o_proj"])
    trainer = build(trainers, "DPO", str(folder), common | {"max_steps": 1}, peft_config=pissa)
    trainer.train()
    assert logged(trainer) == pytest.approx([math.log(2)], abs=1e-5)
    assert list(trainer.model.peft_config) == ["default"]


def test_trls_own_trainer_reads_a_packed_head(tmp_path, common):
    plain, losses = gguf_files.write(file := tmp_path / "model.gguf", gguf_files.MIXED), []
    for model in (AutoModelForCausalLM.from_pretrained(file, dtype=torch.float32), plain):
        options = {"processing_class": gguf_files.tokenizer(), "peft_config": LoraConfig(r=2)}
        trainer = build(trl, "SFT", model, common | {"max_steps": 1}, {"text": PROMPTS}, **options)
        trainer.train()
        losses += logged(trainer)
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def test_a_pairs_prompt_is_computed_once(folder, common):
    pairs = PAIRS | {"prompt": [prompt * 9 for prompt in ("abcd", "efg", "hijkl", "mn")]}
    settings = {"max_steps": 1, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 1}
    trainer, counts = build(trainers, "DPO", str(folder), common | settings, pairs), []
    for model in (trainer.model, trainer.ref_model):
        model.model.norm.register_forward_hook(lambda *call: counts.append(call[2].shape[:2].numel()))
    trainer.train()
    prompts = sum(map(len, trainer.train_dataset["prompt_ids"]))
    assert len(counts) == 2 and max(counts) < trainer.state.log_history[0]["num_tokens"] - 0.8 * prompts


@pytest.mark.parametrize("form", ["explicit", "text prompt", "whole", "whole with a repeated prompt"])
def test_every_form_of_a_chat_gives_the_same_ids_and_control_tokens_stay_text(folder, common, form):
    tokenizer = tiny.tokenizer()
    question = f"what is {tokenizer.eos_token}?"
    user, replies = [{"role": "user", "content": question}], {"chosen": "this", "rejected": "other"}
    record = {
        name: user * ("whole" in form) + [{"role": "assistant", "content": each}] for name, each in replies.items()
    }
    record |= {} if form == "whole" else {"prompt": user if form == "explicit" else question}
    (row,) = build(trainers, "DPO", str(folder), common, {name: [each] for name, each in record.items()}).train_dataset
    assert tokenizer.decode(row["prompt_ids"]).startswith(f"u:{question}</s>a:")
    assert row["prompt_ids"].count(tokenizer.eos_token_id) == 1
    assert tokenizer.decode(row["chosen_ids"]) == "this</s>"
