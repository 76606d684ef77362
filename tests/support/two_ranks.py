"""What each of two ranks does for test_distributed.py, under DDP."""

import datasets
import runs
import tiny
import trl
from peft import LoraConfig

from mla_moe.trainers import GRPOConfig, GRPOTrainer

SETTINGS = runs.ONE_SGD_STEP | {"balance_loss_weight": 0.5, "bias_update_speed": 0.01}
# In order, one row to a rank: the second rank gets no targets in its first micro-batch, and two tokens in its next.
ROWS = [runs.ROWS[3], runs.ROWS[0][:1], runs.ROWS[2], runs.ROWS[1]]
UNEVEN = datasets.Dataset.from_dict({"input_ids": [row.tolist() for row in ROWS]})
PAIRS = datasets.Dataset.from_dict({"prompt": ["a", "bc"] * 2, "chosen": ["yes"] * 4, "rejected": ["no"] * 4})


def trainers(model, common):
    in_order = {
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 2,
        "train_sampling_strategy": "sequential",
    }
    yield "uneven", runs.sft_trainer(model, common | SETTINGS | in_order, UNEVEN)
    yield "even", runs.sft_trainer(model, common | SETTINGS | {"per_device_train_batch_size": 4})
    twice = common | {"max_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 1e-3}
    yield "bf16", runs.sft_trainer(tiny.model().bfloat16(), twice)
    yield "lora", runs.sft_trainer(model, twice, peft_config=LoraConfig())
    args = GRPOConfig(**twice, num_generations=2, max_completion_length=3)
    yield "grpo", GRPOTrainer(model, lambda completions, **_: [len(c) for c in completions], args, PAIRS)
    yield "trl sft", trl.SFTTrainer(model, trl.SFTConfig(**twice), train_dataset=runs.DATA)
    yield "trl dpo", trl.DPOTrainer(model, args=trl.DPOConfig(**twice), train_dataset=PAIRS)
    yield "trl reward", trl.RewardTrainer(model, trl.RewardConfig(**twice), train_dataset=PAIRS)


def weights_after_training(model, folder):
    weights = {}
    for name, trainer in trainers(model, runs.arguments(folder)):
        trainer.train()
        weights[name] = trainer.model.state_dict()
    return weights
