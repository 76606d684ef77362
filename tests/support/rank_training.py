"""What each rank does for parallel/test_training.py. One process does the same, with no layout."""

import os
import signal
from typing import NamedTuple
from unittest import mock

import datasets
import pytest
import runs
import scaled
import tiny
import torch
from peft import LoraConfig
from torch.testing import assert_close
from transformers import TrainerCallback

from mla_moe.modeling.parallel import dualpipe
from mla_moe.modeling.parallel.collectives import AllToAll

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


class Result(NamedTuple):
    logs: list  # of each step
    validation_loss: float
    state_size: int  # the numbers in this rank's optimizer
    deferred: int  # calls for weight gradients that were put off
    most_in_flight: int  # all-to-alls


def train(model, folder, resume=None, **settings):
    """Saves the model in `folder`."""
    run, in_flight, deferred = trainer(model, folder, **settings), [0], []

    def counting(change, function):
        return lambda *args: (in_flight.append(in_flight[-1] + change), function(*args))[1]

    def run_all(queue, run_all=dualpipe._run_all):
        deferred.append(len(queue))
        run_all(queue)

    spies = {"__init__": counting(1, AllToAll.__init__), "wait": counting(-1, AllToAll.wait)}
    with mock.patch.multiple(AllToAll, **spies), mock.patch.object(dualpipe, "_run_all", run_all):
        run.train(resume and str(resume))
    run.save_model()
    logs, states = [log for log in run.state.log_history if "loss" in log], getattr(run.optimizer, "state", {})
    size = sum(each.numel() for state in states.values() for each in state.values() if torch.is_tensor(each))
    return Result(logs, run.evaluate()["eval_loss"], size, sum(deferred), max(in_flight))


def assert_same_run(folder, result, expected_folder, expected):
    (logs, validation_loss), (expected_logs, expected_loss) = result[:2], expected[:2]
    for key in LOGGED:
        assert [log[key] for log in logs] == pytest.approx([log[key] for log in expected_logs], abs=5e-5), key
    assert [log["grad_norm"] for log in logs] == pytest.approx([log["grad_norm"] for log in expected_logs], rel=1e-4)
    assert validation_loss == pytest.approx(expected_loss, abs=5e-5)
    assert_close(scaled.stored(folder), scaled.stored(expected_folder), atol=5e-5, rtol=0)


def train_each(model, root, settings_by_name):
    return {name: train(folder=root / name, **{"model": model} | own) for name, own in settings_by_name.items()}


class _Killer(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 2 and args.process_index == args.world_size - 1:
            os.kill(os.getpid(), signal.SIGKILL)


def train_until_killed(model, folder, settings):
    run = trainer(model, folder, **settings)
    run.add_callback(_Killer())
    run.train()
