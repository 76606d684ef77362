"""Seconds and peak memory of whole commands, from start to exit, against the stock stack's. Prints a Markdown table.

MODEL is a converted chat model, and each line of PROBLEMS has `question` and `answer`. Where the stock stack has no
command, its side is the shortest script that does the job. Each run has an empty cache of data sets and a new output
folder. A figure is the median of the runs after a warm-up, and memory is that of the largest process.
"""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

from tables import print_header, print_row

_DATA = "import sys, datasets; datasets.load_dataset('json', data_dir=sys.argv[1])['train'].to_json(sys.stdout.buffer)"
_CHAT = """import sys, transformers
chat, turns = transformers.pipeline('text-generation', sys.argv[1]), []
for line in sys.stdin:
    turns = chat([*turns, dict(role='user', content=line)], max_new_tokens=64)[0]['generated_text']
"""
_COPY = (
    "import sys, transformers as t; t.AutoModelForCausalLM.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2])"
)
_QUESTIONS = "Why is the sky blue?\nTell me more.\nAnd at sunset?\n"
_SAME = "--use_cpu --dtype bfloat16 --max_steps 2 --save_strategy no"
_GROUPS = "--num_generations 4 --max_completion_length 32 --beta 0.04 --reward_funcs think_format"


def _training(command: str, data: str, flags: str = "") -> tuple[str, str]:
    theirs = flags.replace("think_format", "think_format_reward")
    return (
        f"trl {command} --model_name_or_path {{model}} --dataset_name {data} --output_dir out {_SAME} {theirs}",
        f"mla-moe {command} {{model}} --data {data} --output out {_SAME} {flags}",
    )


# The peer's command, and ours. A folder's name gives its kind of record, and how many there are.
CASES = {
    "help": ("trl sft --help", "mla-moe sft --help"),
    "data": (f"python -c {shlex.quote(_DATA)} ../chats-7000", "mla-moe data ../chats-7000"),
    "data-10x": (f"python -c {shlex.quote(_DATA)} ../chats-70000", "mla-moe data ../chats-70000"),
    "sft": _training("sft", "../chats-7000"),
    "sft-10x": _training("sft", "../chats-70000"),
    "reward": _training("reward", "../pairs-7000", "--per_device_train_batch_size 4"),
    "grpo": _training("grpo", "../prompts-7000", _GROUPS),
    "chat": (f"python -c {shlex.quote(_CHAT)} {{model}}", "mla-moe chat {model} --max-new-tokens 64"),
    "convert": (f"python -c {shlex.quote(_COPY)} {{model}} out", "mla-moe convert {model} out --to fp8"),
    "upload": (f"python -c {shlex.quote(_COPY)} {{model}} out", "mla-moe upload {model} --dry-run out"),
}


def write_data(problems: Path, root: Path) -> None:
    records = list(map(json.loads, problems.read_text("utf-8").splitlines()))

    def turn(role: str, content: str) -> list[dict[str, str]]:
        return [{"role": role, "content": content}]

    kinds = {
        "chats": lambda prompt, reply: {"prompt": prompt, "completion": reply},
        "pairs": lambda prompt, reply: {"prompt": prompt, "chosen": reply, "rejected": turn("assistant", "No idea.")},
        "prompts": lambda prompt, _: {"prompt": prompt},
    }
    for kind, count in [*((kind, 7000) for kind in kinds), ("chats", 70000)]:
        (folder := root / f"{kind}-{count}").mkdir()
        with (folder / "train.jsonl").open("w") as file:
            for record in islice(cycle(records), count):
                print(
                    json.dumps(kinds[kind](turn("user", record["question"]), turn("assistant", record["answer"]))),
                    file=file,
                )


def measure(command: str, root: Path) -> tuple[float, float]:
    program, *words = shlex.split(command)
    with tempfile.TemporaryDirectory(dir=root) as folder, Path(folder, "log").open("w+") as log:
        environment = os.environ | {"HF_DATASETS_CACHE": folder, "HF_HUB_OFFLINE": "1"}
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": log}
        start = time.perf_counter()
        with subprocess.Popen(
            [Path(sys.executable).with_name(program), *words], cwd=folder, env=environment, **streams
        ) as process:
            process.stdin.write(_QUESTIONS.encode())
            process.stdin.close()
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise RuntimeError(f"{command} failed: {Path(log.name).read_text()[-2000:]}")
        return time.perf_counter() - start, usage.ru_maxrss / 2**10


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("model", type=Path)
    options.add_argument("problems", type=Path)
    options.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    options.add_argument("--runs", type=int, default=3)
    args = options.parse_args()
    print_header(["Case", "Stock seconds", "Ours", "Faster", "Stock MiB", "Ours"])
    with tempfile.TemporaryDirectory() as root:
        write_data(args.problems, Path(root))
        for name in args.cases:
            commands = [command.replace("{model}", shlex.quote(str(args.model.resolve()))) for command in CASES[name]]
            runs = [[measure(command, Path(root)) for command in commands] for _ in range(1 + args.runs)]
            (peer, peer_memory), (own, memory) = (
                map(statistics.median, zip(*side, strict=True)) for side in zip(*runs[1:] or runs, strict=True)
            )
            print_row(
                [name, f"{peer:.1f}", f"{own:.2f}", f"{peer / own:.1f}x", f"{peer_memory:,.0f}", f"{memory:,.0f}"]
            )


if __name__ == "__main__":
    main()
