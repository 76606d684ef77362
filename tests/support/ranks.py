"""Runs a function on several ranks over loopback. They are forked from a process that has done the imports."""

import multiprocessing
import os
import tempfile
from datetime import timedelta
from pathlib import Path

import tiny
import torch
import torch.distributed as dist

# Four heads and five layers, so that tensor groups divide it and four stages are uneven.
FIELDS = {
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "num_hidden_layers": 5,
    "num_nextn_predict_layers": 1,
    "attention_bias": True,
}

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["mla_moe.trainers.sft", "mla_moe.trainers.grpo", "mla_moe.modeling.kernels.cpu", "peft"]
)


def saved(folder, **fields):
    tiny.model(**FIELDS | fields).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def with_shallow_model(root):
    saved(root / "model", num_hidden_layers=2)
    return root


def _rank(rank, count, folder, function, args):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "OMP_NUM_THREADS": 1}
    os.environ.update({name: str(value) for name, value in place.items()}, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", (folder / "store").as_uri(), timedelta(seconds=900), count, rank)
    torch.save(function(*args), folder / str(rank))
    dist.barrier()


def start(count, folder, function, *args):
    """`function` must be importable, so it cannot lie in a test's own file."""
    processes = [_CONTEXT.Process(target=_rank, args=(rank, count, folder, function, args)) for rank in range(count)]
    for process in processes:
        process.start()
    return processes


def exit_codes(processes, seconds):
    for process in processes:
        process.join(seconds)
        seconds = seconds if process.exitcode is not None else 0
    codes = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    return codes


def run(count, function, *args):
    """Each rank's result."""
    with tempfile.TemporaryDirectory() as folder:
        assert exit_codes(start(count, Path(folder), function, *args), 900) == [0] * count
        return [torch.load(Path(folder, str(rank)), weights_only=False) for rank in range(count)]


def _apart(file, function, args):
    torch.set_num_threads(1)
    torch.save(function(*args), file)


def run_apart(function, *args):
    """Its result, from a process that has joined no job."""
    with tempfile.TemporaryDirectory() as folder:
        (process := _CONTEXT.Process(target=_apart, args=(file := Path(folder, "result"), function, args))).start()
        assert exit_codes([process], 900) == [0]
        return torch.load(file, weights_only=False)
