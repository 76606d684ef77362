"""All that needs a real GPU, as one sequence of parts, the most valuable first.

Each part has a time limit and a log, and a failure does not stop the next. A second run leaves out the parts that have
passed on the same code.
"""

import argparse
import hashlib
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parents[1]
SECONDS_FOR_A_PART = 8 * 60


def pytest(paths: str, keywords: str) -> list[str]:
    return ["-m", "pytest", "-q", "--numprocesses", "4", "-m", "not hub", *paths.split(), "-k", keywords]


def benchmark(name: str, *options: str) -> list[str]:
    return [f"benchmarks/{name}.py", *options]


def decoding(*left_out: str) -> list[str]:
    """Only two copies of the full model fit on one GPU, so we meet one peer at a time."""
    return benchmark("decode", "--device", "cuda", "--new-tokens", "128", "--without", *left_out)


DECODING, TRAINING = (f"tests/modeling/kernels/test_gpu_{name}.py" for name in ("decoding", "training"))
TESTS = {
    "default-model": pytest(f"tests/modeling --ignore {DECODING} --ignore {TRAINING}", "cuda or replay"),
    "default-interfaces": pytest("tests/gpu/test_interfaces.py", "not paged"),
    "default-kernels": pytest(
        "tests/modeling/kernels", "(triton and not compile and not quantized) or flash or default_back_end"
    ),
    "paged-decoding": pytest(f"{DECODING} tests/gpu/test_interfaces.py", "paged or test_gpu_decoding"),
    "quantized-decoding": pytest("tests/modeling/kernels/test_quantized.py", "triton"),
    "fused-experts": pytest(TRAINING, "fused or cannot_take or (whole_model and False)"),
    "fp8-products": pytest(TRAINING, "fp8 or quantising or (whole_model and True)"),
}
TIMINGS = {
    "decoding-against-stock": decoding("transformers static", "mla-moe cuda"),
    "lora": benchmark("train", "--device", "cuda", "--works", "lora"),
    "sft": benchmark("train", "--device", "cuda", "--works", "sft"),
    "grpo": benchmark("grpo", "--device", "cuda", "--works", "long-prompts"),
    "decoding-paged": decoding("transformers", "transformers static"),
    "decoding-against-compiled-stock": decoding("transformers", "mla-moe cuda"),
    "latent-attention": benchmark("latent_attention"),
    "fp8-step": benchmark("fp8_step"),
}


def code_digest() -> str:
    files = sorted(path for folder in ("src", "tests", "benchmarks") for path in (ROOT / folder).rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:16]


def run_part(arguments: list[str], log: Path, seconds: float) -> str:
    with log.open("w") as output:
        command = [sys.executable, "-u", *arguments]
        process = subprocess.Popen(command, cwd=ROOT, stdout=output, stderr=output, start_new_session=True)
    try:
        return "failed" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        return "out of time"
    finally:  # a worker that lived on would hold the GPU's memory
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def run_parts(parts: dict[str, list[str]], folder: Path, seconds: float = SECONDS_FOR_A_PART) -> bool:
    """Whether all have passed."""
    folder.mkdir(parents=True, exist_ok=True)
    code, has_passed = code_digest(), True
    for name, arguments in parts.items():
        record, log = folder / f"{name}.json", folder / f"{name}.log"
        result = json.loads(record.read_text()) if record.exists() else {}
        if (result.get("outcome"), result.get("code")) != ("passed", code):
            record.unlink(missing_ok=True)
            start, outcome = time.monotonic(), run_part(arguments, log, seconds)
            result = {"outcome": outcome, "seconds": round(time.monotonic() - start), "code": code}
            record.write_text(json.dumps(result))
        print(f"{name}: {result['outcome']} in {result['seconds']} s ({log})", flush=True)
        has_passed &= result["outcome"] == "passed"
    return has_passed


def main() -> None:
    parts = TESTS | TIMINGS
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--parts", nargs="+", choices=parts, default=parts)
    options.add_argument("--tests-only", action="store_true")
    options.add_argument("--results", type=Path, default=ROOT / "gpu-results")
    args = options.parse_args()
    chosen = {name: parts[name] for name in args.parts if name in TESTS or not args.tests_only}
    sys.exit(not run_parts(chosen, args.results))


if __name__ == "__main__":
    main()
