"""Preference tuning of a real model by the commands alone: SFT with LoRA, DPO on that adapter, merge, and chat.

The model is SmolLM2, converted, with an MTP module that is first trained to draft. The problems are GSM8K's shortest.
A preferred reply gives its steps and then the answer, and a rejected one has the same lines with the answer first. SFT
sees both orders equally often. Prints a Markdown table.

Tuning changes what a model writes, and some texts are easier to draft. So acceptance is also taken on fixed texts:
how often the draft is the model's own likeliest token, along the held-out preferred replies.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from tables import print_header, print_row

from mla_moe.loading import ModelSource
from mla_moe.tokenization import encode_chats

Pair = dict[str, list[dict[str, str]]]

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
LONGEST_RECORD, LONGEST_REPLY = 330, 64  # in characters, and in tokens
TRAINING = "--num_train_epochs 1 --per_device_train_batch_size 4 --activation_checkpointing false --save_strategy no"


def pairs_in(file: Path) -> list[Pair]:
    pairs = []
    for record in map(json.loads, file.read_text().splitlines()):
        steps, number = re.sub("<<.*?>>", "", record["answer"]).split("\n#### ")
        answer = f"The answer is {number}."
        if len(record["question"] + steps) <= LONGEST_RECORD:
            replies = {"chosen": f"{steps}\n{answer}", "rejected": f"{answer}\n{steps}"}
            pair = {name: [{"role": "assistant", "content": text}] for name, text in replies.items()}
            pairs.append({"prompt": [{"role": "user", "content": record["question"]}], **pair})
    return pairs


def in_both_orders(pairs: list[Pair]) -> list[Pair]:
    return [
        {"prompt": pair["prompt"], "completion": pair["rejected" if number % 2 else "chosen"]}
        for number, pair in enumerate(pairs)
    ]


def command(*words: object, typed: str = "") -> str:
    line = [sys.executable, "-m", "mla_moe", *map(str, words)]
    return subprocess.run(line, input=typed, stdout=subprocess.PIPE, text=True, check=True).stdout


def train(name: str, model: Path, records: list[Pair], output: Path, flags: str) -> None:
    if not output.exists():
        (data := output.with_suffix(".jsonl")).write_text("".join(json.dumps(each) + "\n" for each in records))
        command(name, model, "--data", data, "--output", output, *TRAINING.split(), *flags.split())


def scored_reply(model: Any, tokenizer: Any, pair: Pair, name: str, **options: Any) -> tuple[Any, int]:
    """The model's output with labels on one reply, and the reply's length."""
    start = encode_chats(tokenizer, [pair["prompt"]])["input_ids"].shape[1]
    ids = tokenizer.apply_chat_template(pair["prompt"] + pair[name], return_tensors="pt")["input_ids"]
    labels = ids.masked_fill(torch.arange(ids.shape[1]) < start, -100)
    return model(input_ids=ids, labels=labels, logits_to_keep=1, **options), ids.shape[1] - start


@torch.no_grad()
def scores(folder: Path, pairs: list[Pair]) -> list[str]:
    source = ModelSource(str(folder))
    model, tokenizer = source.model(), source.tokenizer()

    def surprise(pair: Pair, name: str) -> float:
        output, length = scored_reply(model, tokenizer, pair, name)
        return output.loss.item() * length

    def acceptance(**sampling: Any) -> float:
        torch.manual_seed(0)
        prompts = encode_chats(tokenizer, [pair["prompt"] for pair in pairs])
        drafting = {"use_mtp": True, "num_assistant_tokens": 1, "return_dict_in_generate": True}
        return model.generate(**prompts, **drafting, **sampling, max_new_tokens=LONGEST_REPLY).mtp_acceptance

    accuracy = statistics.mean(surprise(pair, "chosen") < surprise(pair, "rejected") for pair in pairs)
    own = acceptance(do_sample=False), acceptance(do_sample=True, temperature=0.7)
    outputs, lengths = zip(
        *(scored_reply(model.train(), tokenizer, pair, "chosen", mtp_only=True) for pair in pairs), strict=True
    )
    fixed = statistics.fmean([each.mtp_accuracy.item() for each in outputs], lengths)
    return [f"{each:.1%}" for each in (accuracy, fixed, *own)]


def run(folder: Path, train_pairs: list[Pair], held_out: list[Pair], args: argparse.Namespace) -> None:
    converted, base, tuned, aligned, merged = (folder / name for name in ("converted", "base", "sft", "dpo", "merged"))
    for_sft, for_dpo = train_pairs[: args.sft], train_pairs[args.sft : args.sft + args.dpo]
    if not converted.exists():
        command("convert", SOURCE, converted)
    train("sft", converted, in_both_orders(train_pairs[-args.drafts :]), base, "--mtp_only --learning_rate 1e-3")
    train("sft", base, in_both_orders(for_sft), tuned, "--use_peft --learning_rate 5e-4")
    train("dpo", tuned, for_dpo, aligned, "--learning_rate 5e-5")
    if not merged.exists():
        command("convert", aligned, merged)
    print_header(["Model", "Held-out preference accuracy", "Drafts accepted: fixed texts", "Greedy", "Sampled"])
    for name, model in {"The adapter after SFT": tuned, "After DPO, merged": merged}.items():
        print_row([name, *scores(model, held_out)])
    question = held_out[0]["prompt"][0]["content"]
    print(f"\n> {question}\n{command('chat', merged, '--max-new-tokens', 2 * LONGEST_REPLY, typed=question)}")


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("gsm8k", type=Path, help="a folder with train.jsonl and test.jsonl")
    options.add_argument("--output", type=Path, help="keep the stages here, and skip those that are there")
    for name, default in {"drafts": 480, "sft": 128, "dpo": 64, "held-out": 64}.items():
        options.add_argument(f"--{name}", type=int, default=default, help="records")
    args = options.parse_args()
    train_pairs, test_pairs = (pairs_in(args.gsm8k / f"{split}.jsonl") for split in ("train", "test"))
    with tempfile.TemporaryDirectory() as scratch:
        (folder := args.output or Path(scratch)).mkdir(exist_ok=True)
        run(folder, train_pairs, test_pairs[: args.held_out], args)


if __name__ == "__main__":
    main()
