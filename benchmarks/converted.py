"""The quality of a model from `mla-moe convert --data`, beside its source's. Prints a Markdown table for each part.

`--data` is a folder with wikitext-2/test.txt and gsm8k/test.jsonl. No part uses text that the model was fitted on.
"""

import argparse
import gc
import inspect
import json
import tempfile
import textwrap
from pathlib import Path
from typing import Any

import datasets
import torch
import torch.nn.functional as F
from drafting import OPEN_QUESTIONS
from four_bit import quantized
from harness import gguf_file, load
from tables import print_header, print_row
from torch import Tensor
from training_runs import QUIET, train_quietly
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3ForCausalLM as Stock

from mla_moe.cli import main as command
from mla_moe.evaluation.needle import Haystack, needle_test
from mla_moe.tokenization import encode_chats, load_tokenizer
from mla_moe.trainers.rewards import math_reward

SOURCE = "ibm-granite/granite-3.1-1b-a400m-instruct"


class Benchmark:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.tokenizer = args, load_tokenizer(args.model)
        self.wikitext = (args.data / "wikitext-2" / "test.txt").read_text("utf-8")
        self.problems = list(map(json.loads, (args.data / "gsm8k" / "test.jsonl").read_text("utf-8").splitlines()))

    def model(self, side: str = "converted") -> Any:
        gc.collect()
        name = self.args.model if side == "converted" else self.args.source
        return AutoModelForCausalLM.from_pretrained(name, dtype="bfloat16")

    def rows(self, text: str, count: int, length: int) -> Tensor:
        """Spread evenly over the text."""
        ids = torch.tensor(self.tokenizer.encode(text, verbose=False))
        rows = ids[: len(ids) // length * length].view(-1, length)
        return rows[:: len(rows) // count][:count]

    def chats(self, questions: list[str]) -> Any:
        return encode_chats(self.tokenizer, [[{"role": "user", "content": each}] for each in questions])

    def texts(self) -> dict[str, Tensor]:
        maths = "\n\n".join(f"{each['question']}\n{each['answer']}" for each in self.problems[100:400])
        return {
            "WikiText-2, 12 rows of 512": self.rows(self.wikitext, 12, 512),
            "WikiText-2, 2 rows of 4,096": self.rows(self.wikitext, 2, 4096),
            "Python's own source, 4 rows of 512": self.rows(inspect.getsource(argparse), 4, 512),
            "GSM8K's solutions, 4 rows of 512": self.rows(maths, 4, 512),
        }

    @torch.no_grad()
    def perplexity(self) -> None:
        print_header(["Text", "Model", "Perplexity"])
        for side in self.args.sides:
            model = self.model(side)
            for name, rows in self.texts().items():
                losses = [F.cross_entropy(model(row[None]).logits[0, :-1].float(), row[1:]) for row in rows]
                print_row([name, side, f"{torch.stack(losses).mean().exp():.3f}"])

    def gsm8k(self) -> None:
        """The first 100 problems, with no examples, greedily, in at most 256 tokens."""
        print_header(["GSM8K", "Right of 100", "Cut off"])
        problems = self.problems[:100]
        prompts = self.chats([each["question"] for each in problems])
        answers = [each["answer"].rpartition("#### ")[2] for each in problems]
        for side in self.args.sides:
            ids = self.model(side).generate(**prompts, max_new_tokens=256, do_sample=False)
            replies = self.tokenizer.batch_decode(ids[:, prompts["input_ids"].shape[1] :], skip_special_tokens=True)
            right = sum(math_reward(completions=replies, answer=answers))
            print_row([side, f"{right:.0f}", int((ids[:, -1] != self.tokenizer.pad_token_id).sum())])

    def needle(self) -> None:
        """One trial at each of five depths, in WikiText-2."""
        lengths, haystack = self.args.lengths, Haystack(self.tokenizer, [self.wikitext[:200_000]])
        print_header(["Needles found of 5", *(f"{length:,} tokens" for length in lengths)])
        for side in self.args.sides:
            found = needle_test(self.model(side), haystack, lengths, trials=1)
            print_row([side, *(f"{sum(depths.values()):.0f}" for depths in found.values())])

    @torch.no_grad()
    def formats(self) -> None:
        """The mean KL from our logits in fp32, over one row of 512 tokens. It needs llama.cpp and bitsandbytes."""
        from decode import llama_of
        from gguf_agreement import mean_kl, their_logits

        folder, ids = self.args.model, self.rows(self.wikitext, 1, 512)
        reference = load("mla-moe", folder, "float32")(ids).logits[0]
        print_header(["Weights", "Run by", "KL"])

        def show(weights: str, engine: str, model: Any) -> None:
            logits = their_logits(model, ids[0].tolist()) if engine == "llama.cpp" else model(ids).logits[0]
            print_row([weights, engine, f"{mean_kl(reference, logits):.1e}"])

        show("fp32", "transformers", Stock.from_pretrained(folder, dtype="float32"))
        show("bf16", "mla-moe", self.model())
        for file in (gguf_file(folder), quantized(folder, "Q4_K_M"), gguf_file(folder, "q4_0")):
            show(file.stem, "llama.cpp", llama_of(file, 512, logits_all=True))
            if file.stem != "bf16":
                show(file.stem, "mla-moe", load("mla-moe", folder, "bfloat16", gguf_file=file.name))
        with tempfile.TemporaryDirectory() as scratch:
            command(["convert", str(folder), scratch, "--to", "int4"])
            show("int4", "mla-moe", load("mla-moe", Path(scratch), "bfloat16"))
        nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)
        show("NF4", "mla-moe", load("mla-moe", folder, "bfloat16", quantization_config=nf4))

    def drafts(self) -> None:
        """Greedy replies of at most 96 tokens, with one draft a step."""
        model, options = self.model(), {"use_mtp": True, "num_assistant_tokens": 1, "return_dict_in_generate": True}
        kinds = {"Open-ended chat": OPEN_QUESTIONS, "GSM8K": [each["question"] for each in self.problems[:8]]}
        print_header(["Prompts", "First drafts accepted", "A reply"])
        for name, questions in kinds.items():
            prompts = self.chats(questions)
            output = model.generate(**prompts, **options, max_new_tokens=96, do_sample=False)
            reply = self.tokenizer.decode(output.sequences[2, prompts["input_ids"].shape[1] :], True)
            print_row([name, f"{output.mtp_acceptance:.0%}", textwrap.shorten(reply, 300)])

    def balance(self) -> None:
        """SFT at a learning rate of 0, so that only the routing biases move. The load is that of other rows."""
        from mla_moe.evaluation import score_text
        from mla_moe.trainers import SFTConfig, SFTTrainer

        model, middle = self.model(), len(self.wikitext) // 2
        documents = self.tokenizer.batch_decode(self.rows(self.wikitext[middle:], 8, 256))
        print_header(["Balancing", "Busiest expert over the mean, in the median layer", "In the worst", "Perplexity"])

        def show(name: str) -> None:
            score = score_text(model.eval(), self.tokenizer, documents)
            busiest, loss = score.relative_load().amax(1), torch.tensor(score.figures()["loss"])
            print_row([name, f"{busiest.median():.2f}x", f"{busiest.max():.2f}x", f"{loss.exp():.2f}"])

        show("Before")
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name.endswith("mlp.gate.weight"))
        model.config.mtp_loss_weight = 0
        rows = datasets.Dataset.from_dict({"input_ids": self.rows(self.wikitext[:middle], 40, 128).tolist()})
        with tempfile.TemporaryDirectory() as scratch:
            settings = {"learning_rate": 0, "per_device_train_batch_size": 1, "num_train_epochs": 1, "use_cpu": True}
            args = SFTConfig(scratch, activation_checkpointing=False, **settings, **QUIET)
            train_quietly(SFTTrainer(model, args, train_dataset=rows, processing_class=self.tokenizer))
        show(f"After {len(rows)} steps")


SIDES, PARTS = ["source", "converted"], ["perplexity", "gsm8k", "needle", "formats", "drafts", "balance"]


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("model", type=Path)
    options.add_argument("--source", default=SOURCE)
    options.add_argument("--data", type=Path, required=True)
    options.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    options.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES, help="for the first three parts")
    options.add_argument("--lengths", nargs="+", type=int, default=[1024, 4096], help="of the needle test")
    args = options.parse_args()
    benchmark = Benchmark(args)
    for part in args.parts:
        getattr(benchmark, part)()
        print()


if __name__ == "__main__":
    main()
