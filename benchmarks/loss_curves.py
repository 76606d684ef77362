"""Whether our SFT follows TRL's, and whether bf16 weights follow fp32, on a real model. Prints a Markdown table.

Every run takes the same steps on the same problems, with the MTP and balance losses off.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import datasets
from harness import in_own_process, load
from tables import print_header, print_row
from training_runs import PLAIN_CPU, train_quietly

STEPS, LEARNING_RATE, LAST = 50, 5e-6, 10


def losses(side: str, dtype: str, args: argparse.Namespace) -> list[float]:
    model = load(side, args.model, dtype)
    if side == "mla-moe":
        from mla_moe.trainers import SFTConfig, SFTTrainer

        added_off = {"mtp_loss_weight": 0, "balance_loss_weight": 0, "bias_update_speed": 0}
    else:
        from trl import SFTConfig, SFTTrainer

        added_off = {}
    datasets.disable_progress_bars()
    problems = datasets.Dataset.from_json(str(args.data)).select(range(STEPS))
    chats = [
        {"messages": [{"role": "user", "content": each["question"]}, {"role": "assistant", "content": each["answer"]}]}
        for each in problems
    ]
    with tempfile.TemporaryDirectory() as scratch:
        config = SFTConfig(
            scratch,
            per_device_train_batch_size=1,
            max_steps=STEPS,
            learning_rate=LEARNING_RATE,
            lr_scheduler_type="constant",
            logging_steps=1,
            **PLAIN_CPU,
            **added_off,
        )
        trainer = SFTTrainer(model, config, train_dataset=datasets.Dataset.from_list(chats))
        train_quietly(trainer)
    return [log["loss"] for log in trainer.state.log_history[:STEPS]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder from mla-moe convert")
    parser.add_argument("data", type=Path, help="GSM8K's train.jsonl")
    args = parser.parse_args()
    print_header(["Trainer", "Weights", "First loss", f"Mean of the last {LAST}", "Largest gap to TRL in fp32"])
    reference = None
    for dtype in ("float32", "bfloat16"):
        for side in ("transformers", "mla-moe"):
            curve = in_own_process(losses, side, dtype, args)
            reference = reference or curve
            gap = max(abs(ours - theirs) for ours, theirs in zip(curve, reference, strict=True))
            figures = curve[0], statistics.mean(curve[-LAST:]), gap
            print_row(["TRL" if side == "transformers" else side, dtype, *(f"{figure:.4f}" for figure in figures)])


if __name__ == "__main__":
    main()
