"""The paper's ablations at toy size: balancing, MTP, and context extension. Prints Markdown tables, and draws pictures.

Each figure is the mean over the seeds, with the lowest and the highest. The needle pictures are means too, and the
others show the first seed.
"""

import argparse
import random
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import datasets
import torch
from tables import print_header, print_row
from training_runs import QUIET, train_quietly
from transformers import PreTrainedModel, PreTrainedTokenizerBase, logging

from mla_moe.evaluation import Haystack, needle_test, score_text
from mla_moe.evaluation.pictures import draw_expert_load, draw_losses, draw_needles
from mla_moe.tokenization.training import SMALLEST_VOCABULARY, train_tokenizer
from mla_moe.trainers.pretraining import PretrainConfig, PretrainTrainer, Source, read_source

# Changes to the `tiny` preset.
TEXT_MODEL = {
    "vocab_size": 1024,
    "hidden_size": 64,
    "intermediate_size": 128,
    "moe_intermediate_size": 32,
    "n_routed_experts": 16,
    "num_attention_heads": 2,
    "kv_lora_rank": 32,
    "initializer_range": 0.0625,
}
TEXT_RUN = {"tokens": 500_000, "max_length": 128, "learning_rate": 5e-3}
NO_MTP = {"model_init_kwargs": TEXT_MODEL | {"num_nextn_predict_layers": 0}}
ARMS = {
    "No balancing": NO_MTP | {"bias_update_speed": 0, "balance_loss_weight": 0},
    "Auxiliary loss": NO_MTP | {"bias_update_speed": 0, "balance_loss_weight": 0.01},
    "Bias": NO_MTP,
    "Bias, with MTP": {"model_init_kwargs": TEXT_MODEL},
}
HELD_OUT_PASSAGES, PROMPTS, PROMPT_TOKENS, NEW_TOKENS = 4, 16, 32, 64

NEEDLE_MODEL = TEXT_MODEL | {
    "num_hidden_layers": 2,
    "intermediate_size": 64,
    "moe_intermediate_size": 16,
    "n_routed_experts": 4,
    "kv_lora_rank": 48,
    "num_nextn_predict_layers": 0,
    "initializer_range": 0.1,
}
FIRST_LENGTH, STAGES, SHORTEST_DRILL, DIGITS, NEEDLE_TRIALS = 64, [4, 8], 24, 2, 40
NEEDLE_RUN = {"max_length": FIRST_LENGTH, "batch_size": 32, "per_device_train_batch_size": 32, "fim_rate": 0}
NEEDLE_BASE = {"tokens": 1_500_000, "learning_rate": 3e-3}
# An extension runs at a thirtieth of `learning_rate`, so this is 1e-3.
NEEDLE_EXTENSION = {"tokens": 800_000, "learning_rate": 0.03, "extension_stages": STAGES}


def trained(source: Source, tokenizer: PreTrainedTokenizerBase | None, seed: int, **settings: Any) -> PretrainTrainer:
    with tempfile.TemporaryDirectory() as scratch:
        quiet = {"use_cpu": True, **QUIET, "ema_decay": 0}
        trainer = PretrainTrainer(PretrainConfig(scratch, seed=seed, **quiet, **settings), [source], tokenizer)
        train_quietly(trainer)
    trainer.model.eval()
    return trainer


def spread(values: Sequence[float], style: str) -> str:
    return f"{statistics.fmean(values):{style}} ({min(values):{style}} to {max(values):{style}})"


def acceptance(model: PreTrainedModel, prompts: torch.Tensor, **sampling: Any) -> float:
    options = {"use_mtp": True, "return_dict_in_generate": True, "max_new_tokens": NEW_TOKENS, **sampling}
    return float(model.generate(prompts, attention_mask=torch.ones_like(prompts), **options).mtp_acceptance)


def balancing_and_mtp(args: argparse.Namespace) -> None:
    source = read_source(args.data / "valid.txt")
    held_out = [text for text, _ in read_source(args.data / "test.txt").documents()][:HELD_OUT_PASSAGES]
    histories, loads = {}, {}
    print_header(["Run", "Validation loss", "Worst overload", "Drafts accepted, greedy", "Drafts accepted, sampled"])
    for name, settings in ARMS.items():
        results = []
        for seed in args.seeds:
            trainer = trained(source, None, seed, **TEXT_RUN, **settings)
            model, tokenizer = trainer.model, trainer.processing_class
            score = score_text(model, tokenizer, held_out)
            histories.setdefault(name, trainer.state.log_history)
            loads.setdefault(name, score.relative_load())
            results.append([score.figures()["loss"], score.figures()["expert_overload"]])
            if model.config.num_nextn_predict_layers:
                ids = torch.tensor(tokenizer.encode(held_out[0]))
                prompts = ids.unfold(0, PROMPT_TOKENS, len(ids) // PROMPTS)[:PROMPTS]
                results[-1] += [acceptance(model, prompts), acceptance(model, prompts, do_sample=True, top_k=0)]
        columns = zip(zip(*results, strict=True), (".3f", ".2f", ".0%", ".0%"), strict=False)
        print_row([name, *(spread(*column) for column in columns), "", ""][:5])
    draw_losses(histories, args.pictures / "losses.png")
    draw_expert_load(loads, model.config.first_k_dense_replace, args.pictures / "experts.png")


def drills(haystack: Haystack, shortest: int, longest: int, tokens: int, rng: random.Random) -> Source:
    """Answered needle tests of random lengths and depths: a toy model learns no retrieval from ordinary text."""
    count = 2 * tokens // (shortest + longest)
    trials = [haystack.trial(rng.randint(shortest, longest), rng.random(), rng) for _ in range(count)]
    prompts = haystack.tokenizer.batch_decode([trial.prompt for trial in trials], skip_special_tokens=True)
    texts = [f"{prompt} {trial.number}" for prompt, trial in zip(prompts, trials, strict=True)]
    return Source("drills", datasets.Dataset.from_dict({"text": texts}).to_iterable_dataset())


def context_extension(args: argparse.Namespace) -> None:
    # Trained on such prompts, the tokenizer has a token for each of their words and numbers.
    as_bytes = Haystack(train_tokenizer([], SMALLEST_VOCABULARY), digits=DIGITS)
    sample = drills(as_bytes, 200, 400, 1_000_000, random.Random(0))
    tokenizer = train_tokenizer((text for text, _ in sample.documents()), 512)
    haystack, lengths = Haystack(tokenizer, digits=DIGITS), [FIRST_LENGTH * multiple for multiple in (1, 2, *STAGES)]
    found: dict[str, list[Any]] = {"Before the extension": [], "After": []}
    for seed in args.seeds:
        rng = random.Random(f"drills {seed}")
        model = {"model_init_kwargs": NEEDLE_MODEL | {"vocab_size": len(tokenizer)}}
        source = drills(haystack, SHORTEST_DRILL, FIRST_LENGTH, NEEDLE_BASE["tokens"], rng)
        base = trained(source, tokenizer, seed, **NEEDLE_RUN, **NEEDLE_BASE, **model)
        with tempfile.TemporaryDirectory() as folder:
            base.save_model(folder)
            source = drills(haystack, SHORTEST_DRILL, lengths[-1], NEEDLE_EXTENSION["tokens"], rng)
            extended = trained(source, None, seed, **NEEDLE_RUN, **NEEDLE_EXTENSION, extend=folder)
        for tests, tested in zip(found.values(), (base.model, extended.model), strict=True):
            tests.append(needle_test(tested, haystack, lengths, trials=NEEDLE_TRIALS, batch_size=20, seed=seed))
    print_header(["Needles found", *(f"{length} tokens" for length in lengths)])
    for name, tests in found.items():
        shares = ([statistics.fmean(test[length].values()) for test in tests] for length in lengths)
        print_row([name, *(spread(values, ".1%") for values in shares)])
    means = {
        name: {n: {depth: statistics.fmean(test[n][depth] for test in tests) for depth in tests[0][n]} for n in lengths}
        for name, tests in found.items()
    }
    draw_needles(means, args.pictures / "needle.png")


def main() -> None:
    experiments = {"balancing": balancing_and_mtp, "needle": context_extension}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with WikiText-2's valid.txt and test.txt")
    parser.add_argument("--only", choices=experiments)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--pictures", type=Path, default=Path(__file__).parents[1] / "docs" / "pictures")
    args = parser.parse_args()
    args.pictures.mkdir(parents=True, exist_ok=True)
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    for name, experiment in experiments.items():
        if args.only in (None, name):
            experiment(args)
            print()


if __name__ == "__main__":
    main()
