"""What the serving benchmarks share: a checkpoint with a tokenizer, and servers as processes on loopback."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
import numpy as np
import torch
from harness import SHAPES, checkpoint, in_own_process, load
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast


def servable(shape: str, root: Path) -> Path:
    """The shape's weights, with words that are one token each. It has no end token, so every reply is full."""
    folder, source = root / f"{shape}-served", checkpoint(shape, root)
    if not (folder / "model.safetensors").exists():
        backend = Tokenizer(models.WordLevel({f"w{each}": each for each in range(SHAPES[shape]["vocab_size"])}, "w0"))
        backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        template = "{% for message in messages %}{{ message.content }} {% endfor %}"
        PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template).save_pretrained(folder)
        config = json.loads((source / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": None}))
        (folder / "model.safetensors").symlink_to((source / "model.safetensors").resolve())
    return folder


def _write_adapter(model: Path, folder: Path, seed: int) -> None:
    from peft import LoraConfig, get_peft_model

    base = load("mla-moe", model, "auto")
    torch.manual_seed(seed)
    get_peft_model(base, LoraConfig(r=16, lora_alpha=1, init_lora_weights=False)).save_pretrained(folder)


def adapters_for(model: Path, count: int) -> list[Path]:
    """Random adapters of rank 16, on every projection and expert."""
    folders = [model.with_name(f"{model.name}-adapter-{number}") for number in range(count)]
    for seed, folder in enumerate(folders):
        if not folder.exists():
            in_own_process(_write_adapter, model, folder, seed)
    return folders


def words(random: np.random.Generator, count: int, vocabulary: int) -> str:
    return " ".join(f"w{token}" for token in random.integers(3, vocabulary, count))


@contextmanager
def server(program: str, model: Path, *flags: object, threads: int | None = None) -> Iterator[str]:
    """Run `program serve`, and yield its URL once it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    module = {"mla-moe": "mla_moe", "transformers": "transformers.cli.transformers"}[program]
    command = [sys.executable, "-m", module, "serve", model, "--host", "127.0.0.1", "--port", port, *flags]
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    environment = os.environ | offline | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    with subprocess.Popen(list(map(str, command)), env=environment, stdout=subprocess.DEVNULL) as process:
        try:
            while not _is_healthy(url := f"http://127.0.0.1:{port}"):
                if process.poll() is not None:
                    raise RuntimeError(f"{program} serve ended with {process.returncode}.")
                time.sleep(0.2)
            yield url
        finally:
            process.terminate()


def _is_healthy(url: str) -> bool:
    with suppress(httpx2.TransportError):
        return httpx2.get(f"{url}/health", trust_env=False).is_success
    return False
