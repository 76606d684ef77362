"""Seconds and peak memory of a DPO step, against TRL on the stock model. Prints a Markdown table.

Both sides get the same weights, AdamW and the same arguments, each in its own process, with no activation
checkpointing. A CPU trains `small` in fp32, and a GPU `lite` in bf16. Memory is measured as in train.py.
"""

import tempfile
from pathlib import Path

import datasets
import torch
from harness import checkpoint, load, number_tokenizer, parser
from tables import print_header, print_row
from training_runs import COMPARISON, Meter, compared_with_trl, plain_arguments, train_quietly

PAIRS, PROMPT, REPLY = 4, 384, 128


def measure(side: str, folder: Path, steps: int, on_gpu: bool) -> tuple[float, float]:
    model = load(side, folder, "bfloat16" if on_gpu else "float32")
    if side == "mla-moe":
        from mla_moe.trainers import DPOConfig, DPOTrainer
    else:
        from trl import DPOConfig, DPOTrainer

    def texts(length: int) -> list[str]:
        ids = torch.randint(3, model.config.vocab_size, ((1 + steps) * PAIRS, length))
        return [" " + " ".join(map(str, row)) for row in ids.tolist()]

    torch.manual_seed(0)
    datasets.disable_progress_bars()
    # A reply also gets an end token.
    data = {"prompt": texts(PROMPT), "chosen": texts(REPLY - 1), "rejected": texts(REPLY - 1)}
    inputs = {"train_dataset": datasets.Dataset.from_dict(data), "callbacks": [meter := Meter(on_gpu)]}
    with tempfile.TemporaryDirectory() as scratch:
        args = DPOConfig(scratch, per_device_train_batch_size=PAIRS, num_train_epochs=1, **plain_arguments(on_gpu))
        train_quietly(
            DPOTrainer(model, args=args, processing_class=number_tokenizer(model.config.vocab_size), **inputs)
        )
    return meter.median_step(), meter.gib()


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--steps", type=int, default=3, help="timed, after one more")
    args = options.parse_args()
    on_gpu = args.device == "cuda"
    print_header(COMPARISON)
    print_row(compared_with_trl(measure, checkpoint("lite" if on_gpu else "small", args.models), args.steps, on_gpu))


if __name__ == "__main__":
    main()
