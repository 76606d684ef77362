"""Decoding with V3.2's sparse attention, against transformers and against our dense attention. Prints a Markdown table.

No prompt is prefilled: each side's cache is filled with random values, so the chosen keys are scattered evenly.
`generate()` goes on from there, and is timed from its first new token to its last. The dense side has the same weights,
without the indexers. Each side has its own process. A figure is the median of three runs after a warm-up.
"""

import functools
import statistics
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from harness import BEST_DTYPES, SHAPES, Clock, checkpoint, load, own_process, parser
from tables import print_header, print_row
from transformers import AutoConfig, DynamicCache

RUNS = 3
NEW_TOKENS = {"transformers": 3, "mla-moe dense": 32, "mla-moe": 32}


@functools.cache
def model_of(side: str, folder: Path) -> Any:
    options = {}
    if side == "mla-moe dense":
        fields = {name: value for name, value in SHAPES[folder.name].items() if name != "model_type"}
        config = AutoConfig.for_model("deepseek_v3", num_nextn_predict_layers=0, **fields)
        import mla_moe

        options["config"] = mla_moe.MlaMoeConfig.of(config)
    return load(side := side.split()[0], folder, BEST_DTYPES[side], **options)


def filled_cache(side: str, model: Any, context: int) -> DynamicCache:
    config, cache = model.config, DynamicCache(config=model.config)

    def random(width: int) -> torch.Tensor:
        return torch.randn(1, 1, context, width, dtype=model.dtype)

    for index, layer in enumerate(cache.layers):
        beside_rope = config.index_head_dim if side == "mla-moe" else 0
        cache.update(random(config.kv_lora_rank), random(config.qk_rope_head_dim + beside_rope), index)
        if side == "transformers":
            layer.compressed_states["indexer"] = random(config.index_head_dim)[0]
    return cache


def measure(side: str, folder: Path, context: int) -> float:
    torch.manual_seed(0)
    model, clock = model_of(side, folder), Clock()
    ids = torch.randint(3, model.config.vocab_size, (1, context + 1))
    options = {"max_new_tokens": NEW_TOKENS[side] + 1, "do_sample": False, "eos_token_id": None, "streamer": clock}
    model.generate(ids, attention_mask=torch.ones_like(ids), cache=filled_cache(side, model, context), **options)
    return NEW_TOKENS[side] / (clock.times[-1] - clock.times[1])


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--shape", choices=[name for name in SHAPES if "sparse" in name], default="lite-sparse")
    options.add_argument("--contexts", nargs="+", type=int, default=[32768])
    options.add_argument("--without", nargs="+", default=[], help="peers to leave out")
    args = options.parse_args()

    folder, (*peers, ours) = checkpoint(args.shape, args.models), NEW_TOKENS
    sides = [side for side in NEW_TOKENS if side not in args.without]
    print_header(["Context", *NEW_TOKENS, *(f"Over {peer}" for peer in peers)])
    with ExitStack() as stack:
        processes = {side: stack.enter_context(own_process()) for side in sides}
        for context in args.contexts:
            runs = [
                {side: processes[side].submit(measure, side, folder, context).result() for side in sides}
                for _ in range(1 + RUNS)
            ]
            speeds = {side: statistics.median(run[side] for run in runs[1:]) for side in sides}
            cells = [f"{speeds[side]:.3g}" if side in sides else "" for side in NEW_TOKENS]
            cells += [f"{speeds[ours] / speeds[peer]:.2f}x" if peer in sides else "" for peer in peers]
            print_row([f"{context:,}", *cells])


if __name__ == "__main__":
    main()
