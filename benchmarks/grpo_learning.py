"""Whether GRPO lifts held-out accuracy over its SFT start, on the demo's arithmetic. Prints a Markdown table.

A reply is greedy, and right if its last number is. The gain's interval is over the same problems, pair by pair.
"""

import argparse
import statistics
import tempfile
import time
from typing import Any

import datasets
import torch
from shares import paired_gain
from tables import print_header, print_row
from training_runs import PLAIN_CPU, train_quietly
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

from mla_moe.trainers import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
from mla_moe.trainers.arithmetic import correct_answer, marks, problems

SFT_BATCH, PROMPTS, GROUP, LONGEST_REPLY = 8, 8, 8, 32


class Curve(TrainerCallback):
    def __init__(self, tokenizer: Any, held_out: int, stop_after: int) -> None:
        self.stop_after = stop_after
        self.tokenizer, self.problems = tokenizer, problems(held_out, held_out=True)
        self.started = time.process_time()

    def on_train_begin(self, *_: Any, model: Any, **__: Any) -> None:
        print_header(["Step", "Training reward", "Held-out accuracy", "Gain, with its 95% interval", "Core minutes"])
        self.first = marks(model, self.tokenizer, self.problems, LONGEST_REPLY)
        self._print(0, "", self.first)

    def on_log(self, _: Any, state: Any, control: Any, *, model: Any, logs: dict[str, float], **__: Any) -> None:
        control.should_training_stop |= state.global_step >= self.stop_after
        if "reward" in logs:
            self._print(
                state.global_step, f"{logs['reward']:.2f}", marks(model, self.tokenizer, self.problems, LONGEST_REPLY)
            )

    def _print(self, step: int, reward: str, now: list[bool]) -> None:
        gain, low, high = (f"{100 * each:+.1f}" for each in paired_gain(self.first, now))
        interval = f"{gain} ({low} to {high})" if step else ""
        print_row(
            [step, reward, f"{statistics.mean(now):.1%}", interval, f"{(time.process_time() - self.started) / 60:.0f}"]
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a converted chat model")
    parser.add_argument("--sft-steps", type=int, default=25)
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--stop-after", type=int, default=60, help="steps of that schedule to run")
    parser.add_argument("--every", type=int, default=20, help="steps between evaluations")
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    parser.add_argument("--held-out", type=int, default=400)
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    curve, shown = Curve(tokenizer, options.held_out, options.stop_after), options.sft_steps * SFT_BATCH
    train = problems(shown + options.steps * PROMPTS, held_out=False)
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as scratch:
        common = PLAIN_CPU | {"output_dir": scratch, "use_cpu": not torch.cuda.is_available(), "num_train_epochs": 1}
        worked = datasets.Dataset.from_list(
            [{"prompt": each.prompt, "completion": each.completion} for each in train[:shown]]
        )
        args = SFTConfig(per_device_train_batch_size=SFT_BATCH, learning_rate=3e-4, warmup_steps=0.1, **common)
        trainer = SFTTrainer(model, args, train_dataset=worked, processing_class=tokenizer)
        train_quietly(trainer)
        trainer.optimizer.state.clear()

        bare = datasets.Dataset.from_list([{"prompt": each.prompt, "answer": each.answer} for each in train[shown:]])
        args = GRPOConfig(
            per_device_train_batch_size=PROMPTS * GROUP,
            num_generations=GROUP,
            max_completion_length=LONGEST_REPLY,
            learning_rate=options.learning_rate,
            logging_steps=options.every,
            **common,
        )
        trainer = GRPOTrainer(model, correct_answer, args, bare, processing_class=tokenizer, callbacks=[curve])
        train_quietly(trainer)


if __name__ == "__main__":
    main()
