import datasets
import pytest
import tiny
import torch
import trl
from peft import LoraConfig
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from mla_moe.trainers import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

ROWS = [tiny.tokens(length, seed=length) for length in (5, 2, 7, 11, 3, 9, 4, 6)]
DATA = datasets.Dataset.from_dict({"input_ids": [row.tolist() for row in ROWS]})
PROMPTS = datasets.Dataset.from_dict({"prompt": ["one", "three", "fourteen", "x"]})
ONE_SGD_STEP = {"max_steps": 1, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0}


@pytest.fixture
def common(tmp_path):
    quiet = {"logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    return {"output_dir": str(tmp_path / "run"), "use_cpu": True, "bf16": False, **quiet}


def sft(model, args, **options):
    trainer = SFTTrainer(model, args, train_dataset=DATA, processing_class=tiny.tokenizer(), **options)
    trainer.train()
    return trainer


def step_by_hand(model):
    batch, loads = tiny.padded(ROWS, "right"), {}
    real = batch["attention_mask"].bool()
    for index, layer in enumerate(model.model.layers[1:], 1):
        counted = torch.arange(real.shape[1]) < real.sum(1, keepdim=True) - max(0, index - 2)

        def count(router, _, routing, counted=counted):
            loads[router] = routing.chosen[counted.flatten()].flatten().bincount(minlength=12)

        layer.mlp.gate.register_forward_hook(count)
    output = model.train()(**batch, labels=batch["input_ids"])
    output.loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    for router, load in loads.items():
        router.e_score_correction_bias += 0.01 * (load.double().mean() - load).sign()
    return output


@pytest.mark.parametrize(
    "layout",
    [
        {"per_device_train_batch_size": 8},
        {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "activation_checkpointing": False},
        {"per_device_train_batch_size": 8, "packing": True, "max_length": 16},
        {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "label_smoothing_factor": 1e-9},
    ],
)
def test_an_sft_step_is_the_objectives_step_however_it_is_cut(layout, common):
    expected = tiny.model(balance_loss_weight=0.5)
    terms = step_by_hand(expected)
    args = SFTConfig(**common, **ONE_SGD_STEP, **layout, balance_loss_weight=0.5, bias_update_speed=0.01)
    trainer = sft(tiny.model(), args)
    assert_close(trainer.model.state_dict(), expected.state_dict(), atol=1e-5, rtol=0)
    log = trainer.state.log_history[0]
    for name in ("loss", "mtp_loss", "balance_loss"):
        assert log[name] == pytest.approx(terms[name].item(), rel=1e-4)
    assert log["expert_overload"] > 0


def test_sft_with_the_added_losses_off_is_trls(common):
    options = common | {"max_steps": 3, "per_device_train_batch_size": 3, "optim": "sgd", "learning_rate": 0.1}
    theirs = trl.SFTTrainer(
        tiny.model(), trl.SFTConfig(**options), train_dataset=DATA, processing_class=tiny.tokenizer()
    )
    theirs.train()
    ours = sft(tiny.model(), SFTConfig(**options, mtp_loss_weight=0, balance_loss_weight=0))
    assert_close(ours.model.state_dict(), theirs.model.state_dict(), atol=1e-5, rtol=0)


def test_a_resumed_run_equals_an_unbroken_one(common, tmp_path):
    options = common | {"save_strategy": "steps", "save_steps": 2, "max_steps": 4, "per_device_train_batch_size": 2}
    args = SFTConfig(**options, learning_rate=1e-2, bias_update_speed=0.01)
    unbroken = sft(tiny.model(), args)
    resumed = SFTTrainer(tiny.model(), args, train_dataset=DATA, processing_class=tiny.tokenizer())
    resumed.train(str(tmp_path / "run" / "checkpoint-2"))
    assert_close(resumed.model.state_dict(), unbroken.model.state_dict())


def test_an_adapter_moves_no_bias_that_it_would_not_save(common):
    lora = LoraConfig(target_modules=["o_proj"])
    trainer = sft(tiny.model(bias_update_speed=0.01), SFTConfig(**common, max_steps=1), peft_config=lora)
    assert_close(list(trainer.model.buffers()), list(tiny.model().buffers()), atol=0, rtol=0)
    with pytest.raises(ValueError, match="modules_to_save"):
        sft(tiny.model(), SFTConfig(**common, bias_update_speed=0.01), peft_config=lora)


def share_of_letters(completions, **_):
    return [sum(map(str.isalpha, completion)) / 6 for completion in completions]


def grpo(model, **options):
    args = GRPOConfig(per_device_train_batch_size=16, max_completion_length=6, **options)
    return GRPOTrainer(model, share_of_letters, args, PROMPTS, processing_class=tiny.tokenizer())


def test_grpo_raises_the_reward_and_trains_mtp(common, folder):
    trainer = grpo(str(folder), **common, max_steps=20, learning_rate=3e-3)
    trainer.train()
    rewards = [log["reward"] for log in trainer.state.log_history[:-1]]
    assert sum(rewards[-5:]) > sum(rewards[:5]) + 0.5
    assert not trainer.model.model.layers[3].eh_proj.weight.equal(tiny.model().model.layers[3].eh_proj.weight)
    assert (trainer.beta, trainer.loss_type) == (0.04, "grpo")


def test_grpos_reference_is_the_policy_as_the_run_began(common, folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    sft(model, SFTConfig(**common, **ONE_SGD_STEP))
    start = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    trainer = grpo(model, **common, **ONE_SGD_STEP)
    trainer.train()
    assert_close(trainer.ref_model.state_dict(), start, atol=0, rtol=0)
    assert trainer.state.log_history[0]["kl"] == pytest.approx(0, abs=1e-6)
