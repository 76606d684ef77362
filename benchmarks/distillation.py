"""Whether a distilled student beats its start on held-out sums. Prints a Markdown table.

The student learns from the teacher's kept answers alone: the original answers are left out, so the gain is the
teacher's doing. A reply counts if its last number is right, whatever its format.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from harness import load
from shares import cells, gain, share
from tables import print_header, print_row
from training_runs import PLAIN_CPU, train_quietly
from transformers import AutoTokenizer, set_seed

from mla_moe.trainers import SFTConfig, SFTTrainer
from mla_moe.trainers.arithmetic import Problem, is_correct, problems
from mla_moe.trainers.distillation import Distiller, ReplyLog, SampleEncoder
from mla_moe.trainers.responders import LocalModel, Sampling
from mla_moe.trainers.rewards import math_reward

# Room for the wordy replies before training, so that those are scored fairly.
SCORING = Sampling(max_new_tokens=128, temperature=0, batch_size=100)


def outcomes(responder: LocalModel, test: list[Problem]) -> list[bool]:
    return [is_correct(reply.text, test[place].answer) for place, reply in responder([each.prompt for each in test])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("student", type=Path, help="a folder from mla-moe convert")
    parser.add_argument("teacher", help="a model that can do the sums, such as the result of mla-moe demo")
    parser.add_argument("--problems", type=int, default=400, help="to put to the teacher, once each")
    parser.add_argument("--held-out", type=int, default=100)
    args = parser.parse_args()
    started = time.perf_counter()
    set_seed(0)
    test = problems(args.held_out, held_out=True)
    student, tokenizer = load("mla-moe", args.student, "float32"), AutoTokenizer.from_pretrained(args.student)
    teacher = LocalModel.from_pretrained(args.teacher, SCORING)
    scores = {"Teacher": outcomes(teacher, test), "Start": outcomes(LocalModel(student, tokenizer, SCORING), test)}

    records = [{"prompt": each.prompt, "answer": each.answer} for each in problems(args.problems, False, seed=1)]
    with tempfile.TemporaryDirectory() as scratch:
        encoder, log = SampleEncoder(tokenizer), ReplyLog(Path(scratch, "replies.jsonl"))
        # No system prompt: a teacher this small has learnt only the task's own.
        distiller = Distiller(teacher, [math_reward], encoder, log, attempts=1, system_prompt="")
        taught = [sample for sample in distiller.samples(records) if sample.kind == "teacher"]
        if not taught:
            sys.exit(f"None of the teacher's replies can be kept: {dict(distiller.verdicts)}")
        config = SFTConfig(
            scratch,
            per_device_train_batch_size=8,
            num_train_epochs=1,
            learning_rate=3e-4,
            warmup_steps=0.1,
            mtp_loss_weight=0,  # it is detached, and costs time
            **PLAIN_CPU,
        )
        trainer = SFTTrainer(student, config, train_dataset=encoder.dataset(taught), processing_class=tokenizer)
        train_quietly(trainer)
    scores["Distilled"] = outcomes(LocalModel(student, tokenizer, SCORING), test)

    print_header(["Model", f"Right, of {len(test)} held-out problems", "95% interval"])
    for name, right in scores.items():
        print_row([name, *cells(share(right))])
    print_row(["Gain", *cells(gain(scores["Start"], scores["Distilled"]))])
    print(f"\nKept {len(taught)} of {len(records)} replies. It took {time.perf_counter() - started:.0f} s in all.")


if __name__ == "__main__":
    main()
