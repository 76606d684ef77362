"""Stage 1 from a teacher's right answers: python examples/distill.py STUDENT OUTPUT --teacher TEACHER"""

import argparse
from pathlib import Path

import torch

from mla_moe.tokenization import load_tokenizer
from mla_moe.trainers import SFTConfig, SFTTrainer
from mla_moe.trainers.arithmetic import problems
from mla_moe.trainers.distillation import Distiller, ReplyLog, SampleEncoder
from mla_moe.trainers.responders import LocalModel, Sampling
from mla_moe.trainers.rewards import math_reward

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("student", help="a folder from mla-moe convert")
parser.add_argument("output")
parser.add_argument("--teacher", required=True, help="any model that can do sums")
parser.add_argument("--problems", type=int, default=400)
flags = parser.parse_args()

records = [{"prompt": each.prompt, "answer": each.answer} for each in problems(flags.problems, held_out=False)]
gpu = torch.cuda.is_available()
teacher = LocalModel.from_pretrained(flags.teacher, Sampling(max_new_tokens=256), "cuda" if gpu else "cpu")
encoder = SampleEncoder(load_tokenizer(flags.student))
log = ReplyLog(Path(flags.output, "replies.jsonl"), flags.teacher)  # a second run asks nothing again
distiller = Distiller(teacher, [math_reward], encoder, log, attempts=2)
samples = distiller.samples(records)
print(distiller.verdicts)

args = SFTConfig(flags.output, learning_rate=3e-4, num_train_epochs=1, use_cpu=not gpu, bf16=gpu, save_strategy="no")
trainer = SFTTrainer(flags.student, args, train_dataset=encoder.dataset(samples))
trainer.train()
trainer.save_model()
