"""Whether our SFT follows TRL's, and whether bf16 weights follow fp32, on a real model. Prints a Markdown table.

With `--lora-on`, whether LoRA on quantized copies of the model follows LoRA on bf16. Every run takes the same steps on
the same problems, with the MTP and balance losses off.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import datasets
from harness import in_own_process, load
from peft import LoraConfig
from tables import print_header, print_row
from training_runs import PLAIN_CPU, train_quietly

STEPS, LAST = 50, 10
LEARNING_RATE, LORA_LEARNING_RATE = 5e-6, 2e-4


def losses(side: str, source: Path, dtype: str, data: Path, lora: bool = False) -> list[float]:
    model = load(side, source, dtype)
    if side == "mla-moe":
        from mla_moe.trainers import SFTConfig, SFTTrainer

        added_off = {"mtp_loss_weight": 0, "balance_loss_weight": 0, "bias_update_speed": 0}
    else:
        from trl import SFTConfig, SFTTrainer

        added_off = {}
    datasets.disable_progress_bars()
    problems = datasets.Dataset.from_json(str(data)).select(range(STEPS))
    chats = [
        {"messages": [{"role": "user", "content": each["question"]}, {"role": "assistant", "content": each["answer"]}]}
        for each in problems
    ]
    with tempfile.TemporaryDirectory() as scratch:
        config = SFTConfig(
            scratch,
            per_device_train_batch_size=1,
            max_steps=STEPS,
            learning_rate=LORA_LEARNING_RATE if lora else LEARNING_RATE,
            lr_scheduler_type="constant",
            logging_steps=1,
            **PLAIN_CPU,
            **added_off,
        )
        adapter = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear") if lora else None
        trainer = SFTTrainer(model, config, train_dataset=datasets.Dataset.from_list(chats), peft_config=adapter)
        train_quietly(trainer)
    return [log["loss"] for log in trainer.state.log_history[:STEPS]]


def print_lora_curves(args: argparse.Namespace) -> None:
    starts = range(0, STEPS, LAST)
    print_header(["LoRA on", "First loss", *(f"Steps {start + 1} to {start + LAST}" for start in starts)])
    for source in (args.model, *args.lora_on):
        curve = in_own_process(losses, "mla-moe", source, "bfloat16", args.data, True)
        figures = curve[0], *(statistics.mean(curve[start : start + LAST]) for start in starts)
        print_row([source.name, *(f"{figure:.3f}" for figure in figures)])


def print_sft_curves(args: argparse.Namespace) -> None:
    print_header(["Trainer", "Weights", "First loss", f"Mean of the last {LAST}", "Largest gap to TRL in fp32"])
    reference = None
    for dtype in ("float32", "bfloat16"):
        for side in ("transformers", "mla-moe"):
            curve = in_own_process(losses, side, args.model, dtype, args.data)
            reference = reference or curve
            gap = max(abs(ours - theirs) for ours, theirs in zip(curve, reference, strict=True))
            figures = curve[0], statistics.mean(curve[-LAST:]), gap
            print_row(["TRL" if side == "transformers" else side, dtype, *(f"{figure:.4f}" for figure in figures)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder from mla-moe convert")
    parser.add_argument("data", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--lora-on", nargs="+", type=Path, help="GGUF files or int4 folders, converted from the model")
    args = parser.parse_args()
    (print_lora_curves if args.lora_on else print_sft_curves)(args)


if __name__ == "__main__":
    main()
