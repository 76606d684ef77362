"""Whether FP8 training ends at the loss of bf16 training, for a small model on real text. Prints a Markdown table.

The model reads bytes. For one seed, both runs have the same first weights and the same batches, fp32 master weights and
bf16 autocast, and differ in `fp8` alone. Both are evaluated in bf16.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import datasets
import torch
from tables import print_header, print_row
from training_runs import QUIET, bare_tokenizer, train_quietly
from transformers import logging

from mla_moe import MlaMoeConfig, MlaMoeForCausalLM
from mla_moe.trainers import SFTConfig, SFTTrainer

ROWS, LENGTH, HELD_OUT_ROWS = 8, 128, 512
SHAPE = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 128}
SHAPE |= {"num_hidden_layers": 2, "first_k_dense_replace": 1, "num_nextn_predict_layers": 0}
SHAPE |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 4, "q_lora_rank": None, "kv_lora_rank": 96}
SHAPE |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 32}


def rows_of(file: Path, limit: int | None = None) -> datasets.Dataset:
    text = file.read_bytes()
    starts = range(0, len(text) - LENGTH, LENGTH)[:limit]
    return datasets.Dataset.from_dict({"input_ids": [list(text[start : start + LENGTH]) for start in starts]})


def held_out_loss(fp8: bool, seed: int, args: argparse.Namespace) -> float:
    torch.manual_seed(seed)
    model = MlaMoeForCausalLM(MlaMoeConfig(**SHAPE))
    with tempfile.TemporaryDirectory() as scratch:
        config = SFTConfig(
            scratch,
            fp8=fp8,
            bf16=True,
            seed=seed,
            per_device_train_batch_size=ROWS,
            max_steps=args.steps,
            learning_rate=2e-3,
            warmup_steps=args.steps // 10,
            adam_beta2=0.95,
            weight_decay=0.1,
            bias_update_speed=0.001,
            use_cpu=not torch.cuda.is_available(),
            activation_checkpointing=False,
            **QUIET,
        )
        trainer = SFTTrainer(
            model,
            config,
            train_dataset=rows_of(args.train),
            eval_dataset=rows_of(args.held_out, HELD_OUT_ROWS),
            processing_class=bare_tokenizer(),
        )
        train_quietly(trainer)
        return trainer.evaluate()["eval_loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="a text file")
    parser.add_argument("held_out", type=Path, help="another")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    logging.set_verbosity_error()
    datasets.disable_progress_bars()

    def report(name: object, bf16: float, fp8: float) -> None:
        print_row([name, f"{bf16:.4f}", f"{fp8:.4f}", f"{fp8 / bf16 - 1:+.2%}"])

    print_header(["Seed", "bf16", "FP8", "FP8 over bf16"])
    pairs = []
    for seed in range(args.seeds):
        pairs.append([held_out_loss(fp8, seed, args) for fp8 in (False, True)])
        report(seed, *pairs[-1])
    columns = list(zip(*pairs, strict=True))
    report("Mean", *map(statistics.mean, columns))
    print_row(["Range over mean", *(f"{(max(each) - min(each)) / statistics.mean(each):.2%}" for each in columns), ""])


if __name__ == "__main__":
    main()
