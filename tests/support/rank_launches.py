"""What each rank does for test_launches.py: training under the launch files that TRL ships."""

import os
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import rank_trainers
import rank_training
import trl
from accelerate import DistributedType, PartialState
from accelerate.commands import launch
from accelerate.state import AcceleratorState, GradientState
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

ON_GLOO = {"use_cpu": False}  # which accelerate would take for plain DDP
ADAMW = rank_training.ADAMW | {"gradient_accumulation_steps": 2}
LORA = rank_training.SGD | {"lora": True, "activation_checkpointing": True}


@contextmanager
def launched(name, *flags):
    """As in a process of `accelerate launch`. It shards only on accelerators, so gloo is passed off as theirs."""
    file, variables = Path(trl.__file__).parent / "accelerate_configs" / f"{name}.yaml", {}
    command = ["--config_file", str(file), "--num_processes", "2", "--main_process_port", "0", *flags, "script.py"]
    with mock.patch.object(launch, "_run_torchrun", lambda _: variables.update(os.environ)):
        launch.launch_command(launch.launch_command_parser().parse_args(command))
    variables |= {"ACCELERATE_TORCH_DEVICE": "cpu", "DS_ACCELERATOR": "cpu"}
    backend = mock.patch.object(PartialState, "_prepare_backend", return_value=("gloo", DistributedType.MULTI_GPU))
    bf16 = mock.patch("transformers.training_args.is_torch_bf16_gpu_available", return_value=True)
    with mock.patch.dict(os.environ, variables), backend, bf16:
        if name.startswith("zero"):
            import deepspeed

            deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled
        _forget()
        try:
            yield
        finally:
            _forget()


def _forget():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    unset_hf_deepspeed_config()


def everything(root, name, jobs):
    """In fp32, but for the job that keeps the file's own bf16. Each saves its result under `root / name`."""
    model, out, results = str(root / "model"), root / name, {}
    run = {
        "adamw": lambda folder: rank_training.train(model, folder, **ADAMW | ON_GLOO),
        "resumed": lambda folder: rank_training.train(model, folder, out / "adamw/checkpoint-2", **ADAMW | ON_GLOO),
        "lora": lambda folder: rank_training.train(model, folder, **LORA | ON_GLOO),
        "bf16": lambda folder: rank_training.train(model, folder, **ADAMW | ON_GLOO, bf16=True),
        "dpo": lambda folder: rank_trainers.with_reference("DPO", model, folder, **ON_GLOO),
    }
    for job in jobs:
        with launched(name, *([] if job == "bf16" else ["--mixed_precision", "no"])):
            results[job] = run[job](out / job)
    if "dpo" in jobs:
        rank_trainers.with_reference("DPO", model, out / "dpo under ddp")
    return results
