"""What each rank does for parallel/test_training.py. One process does the same, with no layout."""

import os
import signal

import datasets
import pytest
import runs
import scaled
import tiny
from peft import LoraConfig
from torch.testing import assert_close
from transformers import TrainerCallback

STEP_ROWS = 8
ROWS = [tiny.tokens(1 + index * 7 % 11, seed=index).tolist() for index in range(3 * STEP_ROWS)]  # some have no target
DATA = datasets.Dataset.from_dict({"input_ids": ROWS})
SGD = {"optim": "sgd", "learning_rate": 0.1}
ADAMW = {"learning_rate": 1e-3, "adam_epsilon": 1e-3, "weight_decay": 0.1, "save_strategy": "steps", "save_steps": 2}
LORA = {"r": 2, "init_lora_weights": False, "modules_to_save": ["gate"]}
LOGGED = ("loss", "cross_entropy", "mtp_loss", "balance_loss", "expert_overload")


def trainer(model, folder, lora=False, **settings):
    """Every layout takes the same eight rows in a step."""
    sharing = settings.get("tensor_parallel", 1) * settings.get("pipeline_parallel", 1)
    batches = int(os.environ.get("WORLD_SIZE", 1)) // sharing * settings.get("gradient_accumulation_steps", 1)
    common = {
        "max_steps": 3,
        "per_device_train_batch_size": STEP_ROWS // batches,
        "train_sampling_strategy": "sequential",
        "activation_checkpointing": False,
        "balance_loss_weight": 0.5,
        "bias_update_speed": 0.01,
    }
    options = {"peft_config": LoraConfig(**LORA) if lora else None, "eval_dataset": DATA.select([3])}
    return runs.sft_trainer(str(model), runs.arguments(folder) | common | settings, DATA, **options)


def train(model, folder, resume=None, **settings):
    """Saves the result in `folder`. Returns each step's log, and then the validation loss."""
    run = trainer(model, folder, **settings)
    run.train(resume and str(resume))
    run.save_model()
    return [log for log in run.state.log_history if "loss" in log], run.evaluate()["eval_loss"]


def assert_same_run(folder, result, expected_folder, expected):
    """The results are those of `train`."""
    (logs, validation_loss), (expected_logs, expected_loss) = result, expected
    for key in LOGGED:
        assert [log[key] for log in logs] == pytest.approx([log[key] for log in expected_logs], abs=5e-5), key
    assert [log["grad_norm"] for log in logs] == pytest.approx([log["grad_norm"] for log in expected_logs], rel=1e-4)
    assert validation_loss == pytest.approx(expected_loss, abs=5e-5)
    assert_close(scaled.stored(folder), scaled.stored(expected_folder), atol=5e-5, rtol=0)


def train_each(model, root, settings_by_name):
    return {name: train(model, root / name, **settings) for name, settings in settings_by_name.items()}


class _Killer(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 2 and args.process_index == args.world_size - 1:
            os.kill(os.getpid(), signal.SIGKILL)


def train_until_killed(model, folder, settings):
    run = trainer(model, folder, **settings)
    run.add_callback(_Killer())
    run.train()
