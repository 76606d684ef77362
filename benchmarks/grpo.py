"""Seconds and peak memory of a GRPO step, against TRL on the stock model. Prints a Markdown table.

Both sides get the same weights, AdamW, beta 0.04 and the same arguments, each in its own process. No completion ends
early. A CPU trains `small` in fp32, and a GPU `lite` in bf16. Memory is measured as in train.py.
"""

import tempfile
from pathlib import Path

import datasets
import torch
from harness import checkpoint, load, number_tokenizer, parser
from tables import print_header, print_row
from training_runs import COMPARISON, Meter, compared_with_trl, plain_arguments, train_quietly

GROUP = 8
WORKS = {"long-prompts": (2, 256, 64), "long-completions": (1, 32, 256)}  # prompts, their length, and a completion's


def measure(side: str, folder: Path, work: tuple[int, int, int], steps: int, on_gpu: bool) -> tuple[float, float]:
    model = load(side, folder, "bfloat16" if on_gpu else "float32")
    prompts, prompt_length, completion_length = work
    if side == "mla-moe":
        from mla_moe.trainers import GRPOConfig, GRPOTrainer
    else:
        from trl import GRPOConfig, GRPOTrainer

    tokenizer = number_tokenizer(vocabulary := model.config.vocab_size)
    ids = torch.randint(3, vocabulary, ((1 + steps) * prompts, prompt_length), generator=torch.manual_seed(0))
    data = datasets.Dataset.from_dict({"prompt": [" ".join(map(str, row)) for row in ids.tolist()]})
    assert len(tokenizer.encode(data[0]["prompt"])) == prompt_length

    def odd_share(completion_ids: list[list[int]], **_: object) -> list[float]:
        return [sum(token % 2 for token in own) / len(own) for own in completion_ids]

    meter = Meter(on_gpu)
    with tempfile.TemporaryDirectory() as scratch:
        args = GRPOConfig(
            scratch,
            per_device_train_batch_size=prompts * GROUP,
            num_generations=GROUP,
            max_completion_length=completion_length,
            generation_kwargs={"eos_token_id": None},
            beta=0.04,
            loss_type="grpo",
            num_train_epochs=1,
            **plain_arguments(on_gpu),
        )
        trainer = GRPOTrainer(model, odd_share, args, data, processing_class=tokenizer, callbacks=[meter])
        train_quietly(trainer)
    return meter.median_step(), meter.gib()


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--works", nargs="+", choices=WORKS, default=WORKS)
    options.add_argument("--steps", type=int, default=3, help="timed, after one more")
    args = options.parse_args()
    on_gpu = args.device == "cuda"
    folder = checkpoint("lite" if on_gpu else "small", args.models)
    print_header(["Prompts", "Completions of each", *COMPARISON])
    for work in map(WORKS.get, args.works):
        cells = compared_with_trl(measure, folder, work, args.steps, on_gpu)
        print_row([f"{work[0]} x {work[1]}", f"{GROUP} x {work[2]}", *cells])


if __name__ == "__main__":
    main()
