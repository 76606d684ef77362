"""A training step in FP8 against one in bf16, on a GPU, for one layer of V3's width. Prints a Markdown table.

The layer has 32 experts, since V3's 256 would not fit on one GPU with their optimizer. Every side has fp32 weights, and
is measured as in train.py. The ratio is to the faster back end in bf16.
"""

from harness import in_own_process
from tables import print_header, print_row
from train import Work, measure

WORK = Work("v3-layer", 4, 4096, "bfloat16")
SIDES = (False, "auto"), (False, "cuda"), (True, "cuda")

if __name__ == "__main__":
    results = [in_own_process(measure, "mla-moe", WORK.shape, WORK._replace(fp8=fp8), "cuda", on) for fp8, on in SIDES]
    best_bf16 = max(speed for speed, _ in results[:2])
    print_header(["Products", "Back end", "Tokens/s", "Over bf16", "GiB"])
    for (fp8, backend), (speed, memory) in zip(SIDES, results, strict=True):
        print_row(["FP8" if fp8 else "bf16", backend, f"{speed:,.0f}", f"{speed / best_bf16:.2f}x", f"{memory:.1f}"])
