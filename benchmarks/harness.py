"""What the benchmarks share: seeded models of the shapes in shapes.json, and a fresh process for each side."""

import argparse
import json
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, TypeVar

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerFast, logging

SHAPES = json.loads(Path(__file__).with_name("shapes.json").read_text())
SHAPES["real-vocabulary"] = SHAPES["small"] | {"vocab_size": 129280}
SHAPES["smollm-vocabulary"] = SHAPES["small"] | {"vocab_size": 49152}
SHAPES["tiny"] = SHAPES["small"] | {
    **{"vocab_size": 1000, "hidden_size": 64, "intermediate_size": 128, "moe_intermediate_size": 32},
    **{"num_hidden_layers": 2, "num_attention_heads": 2, "kv_lora_rank": 32, "q_lora_rank": 32},
    **{"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1},
}
# On a CPU, transformers misreads or refuses FP8 matrices with partial blocks. These shapes have none.
SHAPES["small-blocks"] = SHAPES["small"] | {"qk_rope_head_dim": 128, "q_lora_rank": 256}
SHAPES["lite-blocks"] = SHAPES["lite"] | {"qk_rope_head_dim": 128, "num_hidden_layers": 2}
# llama.cpp quantizes only rows of whole blocks, and `untuned` has none. Here each of its widths is rounded up.
SHAPES["untuned-blocks"] = SHAPES["untuned"] | {
    **{"hidden_size": 1024, "intermediate_size": 3008, "moe_intermediate_size": 384},
    **{"kv_lora_rank": 288, "q_lora_rank": 416, "qk_nope_head_dim": 96, "qk_rope_head_dim": 64, "v_head_dim": 96},
}
# With V3.2's indexer, and the query latent that it reads.
SHAPES["lite-sparse"] = SHAPES["lite"] | {"model_type": "deepseek_v32", "q_lora_rank": 1536}
SHAPES["tiny-sparse"] = SHAPES["tiny"] | {"model_type": "deepseek_v32"}
# Without bf16 instructions, transformers is faster in fp32.
_HAS_BF16 = any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
BEST_DTYPES = {"transformers": "bfloat16" if _HAS_BF16 else "float32", "mla-moe": "bfloat16"}
Result = TypeVar("Result")


def own_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def in_own_process(function: Callable[..., Result], *args: Any) -> Result:
    with own_process() as process:
        return process.submit(function, *args).result()


class Clock:
    """A streamer that notes when the prompt and each later token arrive."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def _random_model(shape: str, device: str) -> PreTrainedModel:
    fields = {"max_position_embeddings": 131072, "num_nextn_predict_layers": 0, **SHAPES[shape]}
    fields = {"model_type": "deepseek_v3", "num_key_value_heads": fields["num_attention_heads"], **fields}
    config = AutoConfig.for_model(**fields)
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def _write_checkpoint(shape: str, folder: Path) -> None:
    _random_model(shape, "cpu").save_pretrained(folder)


def checkpoint(shape: str, root: Path) -> Path:
    """One bf16 folder of weights with std 0.02, written by stock transformers, for every side to load."""
    folder = root / shape
    if not (folder / "model.safetensors").exists():
        in_own_process(_write_checkpoint, shape, folder)
    return folder


def _write_gguf(folder: Path, file: Path) -> None:
    from mla_moe.cli import main

    with redirect_stdout(None):
        main(["convert", str(folder), str(file), "--to", file.stem])


def gguf_file(folder: Path, to: str = "bf16") -> Path:
    """A checkpoint's weights for llama.cpp, written once, beside them."""
    if not (file := folder / f"{to}.gguf").exists():
        in_own_process(_write_gguf, folder, file)
    return file


def source_for(shape: str, args: argparse.Namespace) -> Path | str:
    return shape if args.device == "cuda" else checkpoint(shape, args.models)


def parser(description: str | None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options.add_argument("--models", type=Path, default=Path(tempfile.gettempdir(), "mla-moe-benchmarks"))
    return options


def load(
    side: str, source: Path | str, dtype: str, auto_class: Any = AutoModelForCausalLM, **options: Any
) -> PreTrainedModel:
    """`source` is a checkpoint folder for the CPU, or a shape to build on the GPU, in bf16."""
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    if side == "mla-moe":
        import mla_moe  # noqa: F401
    if isinstance(source, Path):
        return auto_class.from_pretrained(source, dtype=dtype, **options)
    return _random_model(source, "cuda")


def number_tokenizer(vocabulary: int) -> PreTrainedTokenizerFast:
    """Each plain token's text is its id. A chat is its messages' texts."""
    words = Tokenizer(models.WordLevel({str(n) if n > 2 else f"<{n}>": n for n in range(vocabulary)}, "<0>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<1>", pad_token="<2>", chat_template=template)
