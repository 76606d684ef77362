import datasets
import pytest
import tiny
from runs import ONE_SGD_STEP, sft
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from mla_moe.trainers import GRPOConfig, GRPOTrainer

PROMPTS = datasets.Dataset.from_dict({"prompt": ["one", "three", "fourteen", "x"]})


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
    sft(model, common | ONE_SGD_STEP)
    start = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    trainer = grpo(model, **common, **ONE_SGD_STEP)
    trainer.train()
    assert_close(trainer.ref_model.state_dict(), start, atol=0, rtol=0)
    assert trainer.state.log_history[0]["kl"] == pytest.approx(0, abs=1e-6)
