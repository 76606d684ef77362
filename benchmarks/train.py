"""Speed and peak memory of `trainer.train()`, against TRL's `SFTTrainer` on the stock model. Prints a Markdown table.

Both sides get the same dtype and arguments, with AdamW and no activation checkpointing, each in its own process. The
time is the median step after the warm-up. Memory is the process's peak on a CPU. On a GPU it is the peak of the forward
and backward passes, above what lies there between steps: the activations and the gradients. There, each of
our back ends has a row.
"""

import tempfile
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NamedTuple

import datasets
import torch
from harness import in_own_process, load, parser, source_for
from tables import print_header, print_row
from training_runs import QUIET, Meter, bare_tokenizer, peak_resident_gib, train_quietly


class Work(NamedTuple):
    shape: str
    rows: int
    length: int
    dtype: str
    lora: int = 0  # its rank
    mtp: bool = False  # on our side alone: TRL cannot train it
    checkpointing: bool = False
    fp8: bool | None = None  # if set, the weights are fp32, and the products FP8 or bf16


WORKS = {
    "cpu": {
        "sft": Work("small", 4, 512, "float32"),
        "sft-long": Work("small", 1, 4096, "float32"),
        "lora": Work("small", 4, 512, "float32", lora=16),
        "lora-lite": Work("lite", 1, 512, "bfloat16", lora=16),
        "sft-mtp": Work("small", 4, 512, "float32", mtp=True),
        "sft-untuned": Work("untuned", 3, 300, "float32"),
    },
    "cuda": {
        "lora": Work("moonlight", 1, 4096, "bfloat16", lora=16),
        "sft": Work("lite", 1, 4096, "bfloat16"),
    },
}
BACKENDS = {"cpu": ["auto"], "cuda": ["auto", "cuda"]}
WARM_UP_AND_TIMED = {"cpu": (1, 3), "cuda": (3, 7)}


def measure(side: str, source: Path | str, work: Work, device: str, backend: str = "auto") -> tuple[float, float]:
    """Tokens per second, and GiB."""
    model = load(side, source, work.dtype)
    kernels: AbstractContextManager[None] = nullcontext()
    if side == "mla-moe":
        from mla_moe import use_backend
        from mla_moe.trainers import SFTConfig, SFTTrainer

        kernels = use_backend(backend)
        if work.fp8 is not None:
            model.float()
        if work.mtp:
            model.model.add_mtp_module()
    else:
        from trl import SFTConfig, SFTTrainer
    from peft import LoraConfig

    warm_up, timed = WARM_UP_AND_TIMED[device]
    shape = (warm_up + timed) * work.rows, work.length
    ids = torch.randint(3, model.config.vocab_size, shape, generator=torch.manual_seed(0))
    datasets.disable_progress_bars()
    meter = Meter(device == "cuda")
    with tempfile.TemporaryDirectory() as scratch, kernels:
        args = SFTConfig(
            scratch,
            per_device_train_batch_size=work.rows,
            max_length=work.length,
            num_train_epochs=1,
            use_cpu=device == "cpu",
            bf16=work.dtype == "bfloat16",
            activation_checkpointing=work.checkpointing,
            **QUIET,
            **({"fp8": True} if work.fp8 else {}),
        )
        trainer = SFTTrainer(
            model,
            args,
            train_dataset=datasets.Dataset.from_dict({"input_ids": ids.tolist()}),
            processing_class=bare_tokenizer(),
            peft_config=LoraConfig(r=work.lora, target_modules="all-linear") if work.lora else None,
            callbacks=[meter],
        )
        train_quietly(trainer)
    peak = meter.activations / 2**30 if meter.on_gpu else peak_resident_gib()
    return work.rows * work.length / meter.median_step(warm_up), peak


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--works", nargs="+", choices=WORKS["cpu"])
    args = options.parse_args()
    print_header(["Work", "Shape", "Batch", "TRL tokens/s", "Ours", "Faster", "TRL GiB", "Ours", "Smaller"])
    peers = {}
    for name in args.works or WORKS[args.device]:
        work = WORKS[args.device][name]
        source, plain = source_for(work.shape, args), work._replace(mtp=False)
        if plain not in peers:
            peers[plain] = in_own_process(measure, "transformers", source, plain, args.device)
        peer_speed, peer_memory = peers[plain]
        for backend in BACKENDS[args.device]:
            speed, memory = in_own_process(measure, "mla-moe", source, work, args.device, backend)
            speeds = f"{peer_speed:,.0f}", f"{speed:,.0f}", f"{speed / peer_speed:.1f}x"
            memories = f"{peer_memory:.1f}", f"{memory:.1f}", f"{peer_memory / memory:.1f}x"
            label = name if backend == "auto" else f"{name}, on {backend!r}"
            print_row([label, f"{work.shape}, {work.dtype}", f"{work.rows} x {work.length:,}", *speeds, *memories])


if __name__ == "__main__":
    main()
