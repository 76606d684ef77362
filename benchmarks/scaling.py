"""Seconds and peak memory on `small`, at a usual size and at ten times that. Prints a Markdown table.

Each row has its own process. Time is the median of three runs after a warm-up. Memory is the rise of the process's peak
over that of the same call at a tenth of the size, and so leaves out the weights and any optimizer's state.
"""

import gc
import resource
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path

import interfaces_calls as calls
from harness import checkpoint, in_own_process, parser
from tables import print_header, print_row

# The call; its usual rows, tokens and new tokens; and which of those grows.
CASES: dict[str, tuple[Callable[[calls.Job], calls.Call], tuple[int, int, int], str]] = {
    "prompt": (calls.generating, (1, 1000, 1), "tokens"),
    "new-tokens": (calls.generating, (1, 32, 128), "new_tokens"),
    "batch": (calls.generating, (10, 200, 16), "rows"),
    "own-loop": (calls.own_loop, (1, 32, 32), "new_tokens"),
    "score-text": (calls.scoring, (10, 150, 0), "rows"),
    "training-length": (partial(calls.training, kind="plain"), (1, 256, 0), "tokens"),
    "training-packed": (calls.packed_backward, (10, 64, 0), "rows"),
}


def measure(name: str, folder: Path) -> list[tuple[float, float]]:
    """Seconds and the peak in MiB, at each size."""
    prepare, sizes, growing = CASES[name]
    job, results = calls.Job("mla-moe", folder, *sizes), []
    for size in (getattr(job, growing) * tenths // 10 for tenths in (1, 10, 100)):
        seconds = [*map(calls.seconds_of, [prepare(job._replace(**{growing: size}))] * 4)]
        results.append((statistics.median(seconds[1:]), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024))
        gc.collect()
    return results


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    args = options.parse_args()
    print_header(["What grows", "Usual rows x tokens + new ones", "Seconds", "At 10x", "Growth", "MiB", "At 10x"])
    for name in args.cases:
        (_, least), (seconds, peak), (longer, higher) = in_own_process(measure, name, checkpoint("small", args.models))
        times = f"{seconds:.2f}", f"{longer:.2f}", f"{longer / seconds:.1f}x"
        print_row(
            [name, "{} x {:,} + {}".format(*CASES[name][1]), *times, f"{peak - least:,.0f}", f"{higher - least:,.0f}"]
        )


if __name__ == "__main__":
    main()
