"""Every command's flags and help. This imports only the standard library, so that `--help` answers at once."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from mla_moe.cli.serve import add_flags

DEMO_SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MODEL = "folder or hub id, of a model or an adapter; or a GGUF file"
_PROBLEMS = "records with a prompt, and an answer or tests for the rule rewards"
_DATA = "a file (JSON Lines, JSON, CSV, TSV, Excel, Parquet, text; perhaps gzipped), a folder or a hub id"
_TEXTS = "files, folders or hub ids, of plain text or of records with a text column"
_REWARDS = "--reward_funcs takes math, code, think_format, boxed_format, or your own as module.function."


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _model(text: str) -> str:
    """For a mistyped folder, transformers would ask the Hub, and then blame the connection."""
    folder = Path(text)
    if folder.suffix.lower() == ".gguf" and not folder.is_dir():
        if not folder.is_file():
            raise argparse.ArgumentTypeError(f"there is no file {text}")
        return text
    if not (any(folder.glob("*config.json")) if folder.exists() else re.fullmatch(r"[\w-][\w.-]*/[\w.-]+", text)):
        raise argparse.ArgumentTypeError(f"{text} is neither a folder with a config.json nor a hub id like OWNER/NAME")
    return text


def _mapping(text: str) -> tuple[str, str]:
    ours, _, theirs = text.partition("=")
    if not (ours and theirs):
        raise argparse.ArgumentTypeError(f"{text!r} is not OURS=YOURS, as in prompt=Question")
    return ours, theirs


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See {self.prog} --help.\n")


def _parser() -> argparse.ArgumentParser:
    summary, example = "The DeepSeek-V3 recipe for the Hugging Face stack.", "example: mla-moe demo --output my-model"
    parser = _Parser(prog="mla-moe", description=summary, epilog=example, allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, example: str) -> argparse.ArgumentParser:
        epilog = f"example: mla-moe {name} {example}"
        return commands.add_parser(name, help=summary, description=summary, epilog=epilog, allow_abbrev=False)

    demo = command("demo", "Convert a small real model, train it with SFT and GRPO, and generate.", "--output my-model")
    demo.add_argument("--output", type=Path, default=Path("demo-model"), help="folder to write (%(default)s)")
    demo.add_argument("--source", default=DEMO_SOURCE, help="dense chat model to start from (%(default)s)")
    demo.add_argument("--sft-steps", type=_positive, default=50, help="(%(default)s)")
    demo.add_argument("--grpo-steps", type=_positive, default=6, help="(%(default)s)")
    demo.add_argument("--draft-steps", type=_positive, default=1200, help="(%(default)s)")
    demo.add_argument("--held-out", type=_positive, default=100, help="test problems (%(default)s)")

    summary = "Convert a model to DeepSeek-V3; fit its MTP module; change its format; or merge an adapter."
    convert = command("convert", summary, f"{DEMO_SOURCE} my-model")
    convert.add_argument("source", type=_model, help=_MODEL)
    convert.add_argument("output", type=Path, help="folder to write, or a file that ends in .gguf")
    convert.add_argument("--data", help=f"text or chats to fit a smaller cache on, or prompts for --mtp: {_DATA}")
    convert.add_argument("--kv-lora-rank", type=_positive, help="the latent's width (512, or half the source's cache)")
    convert.add_argument("--context", type=_positive, help="longest rows to fit on and measure (4096)")
    convert.add_argument("--tokens", type=_positive, help="of the data to fit on (20480, or 16 x the hidden size)")
    convert.add_argument("--own-texts", type=int, help="chats that the model writes to fit on (48; 768 for --mtp)")
    convert.add_argument("--steps", type=int, help="optimizer steps (80 for each layer; 1200 for --mtp)")
    convert.add_argument("--mtp", action="store_true", help="fit an MTP module to a V3 model's own replies")
    convert.add_argument("--experts", type=_positive, help="routed experts for a dense source (8; none with --data)")
    convert.add_argument("--top-k", type=_positive, help="routed experts per token (2)")
    to = "q8_0 and q4_0 are for a .gguf file (bf16, but fp8 from an unquantised model to a folder)"
    convert.add_argument("--to", choices=["bf16", "fp8", "int4", "q8_0", "q4_0"], help=to)
    convert.add_argument("--power-of-two-scales", action="store_true", help="for FP8, as in DeepSeek-V3.1")

    summary = "Print the records as the trainers read them, as JSON Lines."
    shown = command("data", summary, "problems.csv --columns question=Task --limit 3")
    shown.add_argument("source", help=_DATA)
    shown.add_argument(
        "--for", dest="trainer", choices=["sft", "reward", "dpo", "grpo"], help="(the first form that fits)"
    )
    shown.add_argument("--limit", type=_positive, help="records to print (default: all)")

    def training(
        name: str, summary: str, example: str, config: str, data: str, more: str = ""
    ) -> argparse.ArgumentParser:
        trainer = command(name, summary, f"demo-model {example} --output tuned --max_steps 20")
        trainer.description = (
            f"{summary} Every field of {config} is a flag too (--learning_rate 1e-5). So is every field of TRL's "
            f"ModelConfig (--dtype, --use_peft, --lora_r, --load_in_4bit). {more}"
        )
        trainer.add_argument("model", type=_model, help=_MODEL)
        trainer.add_argument("--data", required=True, help=f"{data}: {_DATA}")
        return trainer

    sft = training(
        "sft", "Fine-tune a model.", "--data chats.jsonl", "SFTConfig", "texts, chats, or prompts with replies"
    )
    reward = training("reward", "Train a reward model.", "--data pairs.jsonl", "RewardConfig", "preference pairs")
    dpo = training("dpo", "Tune a model on preferences.", "--data pairs.jsonl", "DPOConfig", "preference pairs")
    grpo = training(
        "grpo",
        "Train a model on rewards.",
        "--data problems.jsonl",
        "GRPOConfig",
        _PROBLEMS,
        f"{_REWARDS} It also takes a reward model's folder, and judge: the model itself, or the one at --judge.",
    )
    distill = training(
        "distill",
        "Fine-tune a model on a teacher's right answers.",
        "--data problems.jsonl --teacher big-model",
        "SFTConfig",
        _PROBLEMS,
        "--teacher is a folder, a hub id, or the URL of an OpenAI-compatible endpoint. A URL needs --teacher_model, "
        f"and --teacher_key_env may name the variable that holds its key. {_REWARDS}",
    )

    pretrain = command(
        "pretrain",
        "Train a tokenizer and a model from raw text.",
        "--preset tiny --data corpus.txt --tokens 1000000 --output my-model",
    )
    pretrain.description = (
        f"{pretrain.description} --preset is tiny, small, 16b or 671b, and its schedules scale to --tokens. --extend "
        "MODEL lengthens a pre-trained model's context. Every other field of PretrainConfig is a flag too "
        "(--learning_rate 1e-3)."
    )
    pretrain.add_argument("--data", nargs="+", action="extend", required=True, help=_TEXTS)
    pretrain.add_argument("--weights", type=float, nargs="+", help="each source's share (default: by size)")
    pretrain.add_argument("--tokenizer", help="folder or hub id (default: train one)")
    pretrain.add_argument("--memory-map", "--memory_map", action="store_true", help="cache the text and shuffle it all")

    for trainer in (sft, reward, dpo, grpo, pretrain):
        trainer.add_argument("--eval-data", "--eval_data", help="held-out data of the same kind, to validate on")
    for trainer in (sft, reward, dpo, grpo, distill, pretrain):
        trainer.add_argument("--output", type=Path, required=True, help="folder to write")
        trainer.add_argument("--config", type=Path, metavar="FILE.yaml", help="settings, which flags override")
        trainer.add_argument("--resume", action="store_true", help="continue the run that the folder holds")
        trainer.set_defaults(settings=[])

    scores = command("eval", "Score a model on text, tasks or a needle test.", "my-model --text test.txt --json")
    scores.add_argument("model", type=_model, help=_MODEL)
    scores.add_argument("--text", nargs="+", action="extend", help=f"for bits per byte: {_TEXTS}")
    scores.add_argument("--max-length", type=_positive, help="tokens in a window (default: the context, up to 4096)")
    scores.add_argument("--tasks", nargs="+", action="extend", help="lm-eval's names, such as mmlu gsm8k humaneval")
    scores.add_argument("--task-data", type=Path, metavar="DIR", help="read the tasks' splits from here")
    scores.add_argument("--task-configs", type=Path, metavar="DIR", help="more tasks, as lm-eval's YAML files")
    scores.add_argument("--shots", type=int, help="examples in a prompt (default: the task's)")
    scores.add_argument("--limit", type=_positive, help="problems of each task (default: all)")
    scores.add_argument("--chat", action="store_true", help="put tasks and needles in the chat template")
    scores.add_argument("--needle", type=_positive, nargs="*", metavar="LENGTH", help="(default: up to the context)")
    scores.add_argument("--haystack", help="text to hide needles in (default: a repeated sentence)")
    scores.add_argument("--batch-size", type=_positive, default=8, help="(%(default)s)")
    scores.add_argument("--dtype", choices=["auto", "bfloat16", "float32"], default="auto", help="(%(default)s)")
    scores.add_argument("--pictures", type=Path, metavar="DIR", help="draw losses, expert load and needles here")
    scores.add_argument("--json", dest="as_json", action="store_true", help="print JSON in place of a table")

    for reader in (shown, sft, reward, dpo, grpo, distill, pretrain, scores):
        mapping: dict[str, Any] = {"type": _mapping, "nargs": "+", "action": "extend", "default": []}
        reader.add_argument("--columns", metavar="OURS=YOURS", help="the data's names for our columns", **mapping)

    upload = command("upload", "Publish a model or an adapter on the Hugging Face Hub.", "tuned my-name/my-model")
    upload.add_argument("model", type=Path, help="folder to publish")
    upload.add_argument("repo", nargs="?", help="hub id to create or update")
    upload.add_argument("--dry-run", type=Path, metavar="DIR", help="write what would be sent here, and send nothing")
    upload.add_argument("--public", action="store_true", help="make a new repo public")
    upload.add_argument("--base-model", help="hub id of the model that this one was made from (default: as recorded)")
    upload.add_argument("--license", dest="licence", help="the Hub's name for the licence (default: the base model's)")

    for writer in (demo, convert, sft, reward, dpo, grpo, distill, pretrain, upload):
        writer.add_argument("--overwrite", action="store_true", help="replace the model that the folder holds")

    summary = "Compute a parallel layout's memory, traffic and bubble, and find the smallest layout that fits."
    plan = command("plan", summary, "671b --devices 2048 --pipeline_parallel 8 --expert_parallel 64 --rows 60")
    plan.description = (
        f"{summary} The layout's fields are flags too (--expert_parallel, --tensor_parallel, --sharded_parallel, "
        "--pipeline_parallel and others). So are --task (train, lora or generate), --rows, --length, --dtype, "
        "--gradient_accumulation_steps, --activation_checkpointing and --lora_r."
    )
    plan.add_argument("model", help="folder, hub id, config file or pre-training preset")
    plan.add_argument("--devices", type=_positive, help="(the fewest that the layout needs)")
    plan.add_argument("--memory", type=float, default=80, help="GiB of each device (%(default)s)")
    plan.add_argument("--json", action="store_true", help="print JSON, in bytes")
    plan.set_defaults(settings=[])

    chat = command("chat", "Talk to a model. Ctrl-D ends the chat.", "demo-model")
    chat.add_argument("model", type=_model, help=_MODEL)
    chat.add_argument("--system", help="system prompt")
    chat.add_argument("--max-new-tokens", type=_positive, default=1024, help="longest reply (%(default)s)")
    chat.add_argument("--dtype", choices=["auto", "bfloat16", "float32"], default="auto", help="(%(default)s)")

    add_flags(command("serve", "Serve a model to OpenAI's clients.", "demo-model --port 8000"), _model, _positive)
    return parser


def parse(argv: Sequence[str] | None) -> dict[str, Any]:
    parser = _parser()
    known, unknown = parser.parse_known_args(argv)
    options = vars(known)
    if "settings" in options:
        options["settings"] = unknown  # the fields of dataclasses that take seconds to import
    elif unknown:
        parser.exit(2, f"mla-moe: {unknown[0]} is not known. See mla-moe {known.command} --help.\n")
    if "columns" in options:
        options["columns"] = dict(options["columns"])
    return options
