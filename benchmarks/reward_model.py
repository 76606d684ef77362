"""Whether a reward model beats chance, 50%, on held-out pairs. Prints a Markdown table.

Each pair sets a sum's right working against working with one fault, made by rule. The faults differ widely in how easy
they are to see, so each also has a row of its own.
"""

import argparse
import random
import tempfile
import time
from dataclasses import replace
from itertools import cycle

import datasets
import torch
from shares import cells, share
from tables import print_header, print_row
from training_runs import PLAIN_CPU, train_quietly

from mla_moe.trainers import RewardConfig, RewardTrainer
from mla_moe.trainers.arithmetic import Problem, problems

FAULTS = ("A wrong result", "A miscopied operand", "A missing step")
BATCH = 8


def faulty_working(problem: Problem, fault: str, rng: random.Random) -> str:
    def another(number: int) -> int:
        return rng.choice([other for other in range(10, max(50, 2 * number)) if other != number])

    if fault == "A miscopied operand":
        place = rng.randrange(3)
        operands = tuple(another(each) if at == place else each for at, each in enumerate(problem.operands))
        return replace(problem, operands=operands).completion[0]["content"]
    working = problem.completion[0]["content"]
    if fault == "A wrong result":
        return working.removesuffix(str(problem.answer)) + str(another(problem.answer))
    return working.splitlines()[0]


def pairs(count: int, held_out: bool) -> list[dict]:
    rng = random.Random(0)
    return [
        {
            "prompt": problem.prompt,
            "chosen": problem.completion,
            "rejected": [{"role": "assistant", "content": faulty_working(problem, fault, rng)}],
            "fault": fault,
        }
        for problem, fault in zip(problems(count, held_out), cycle(FAULTS))
    ]


@torch.no_grad()
def ranks_rightly(trainer: RewardTrainer, pair: dict) -> bool:
    chats = [pair["prompt"] + pair[side] for side in ("chosen", "rejected")]
    inputs = trainer.processing_class.apply_chat_template(chats, padding=True, return_tensors="pt")
    chosen, rejected = trainer.model.eval()(**inputs).logits
    return bool(chosen > rejected)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder from mla-moe convert")
    parser.add_argument("--steps", type=int, default=32, help=f"of {BATCH} pairs")
    parser.add_argument("--held-out", type=int, default=180)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    args = parser.parse_args()
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as scratch:
        config = RewardConfig(
            scratch,
            per_device_train_batch_size=BATCH,
            num_train_epochs=1,
            learning_rate=args.learning_rate,
            warmup_steps=0.1,
            pad_to_multiple_of=None,
            **PLAIN_CPU,
        )
        train = datasets.Dataset.from_list(pairs(args.steps * BATCH, held_out=False))
        trainer = RewardTrainer(args.model, config, train_dataset=train)
        train_quietly(trainer)
    results = [(pair["fault"], ranks_rightly(trainer, pair)) for pair in pairs(args.held_out, held_out=True)]
    print_header(["Fault", "Held-out pairs", "Ranked rightly", "95% interval"])
    for row in ("Any", *FAULTS):
        outcomes = [right for fault, right in results if row in ("Any", fault)]
        print_row([row, len(outcomes), *cells(share(outcomes))])
    print(f"\nTrained on {len(train)} pairs. It took {time.perf_counter() - started:.0f} s in all.")


if __name__ == "__main__":
    main()
