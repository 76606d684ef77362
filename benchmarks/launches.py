"""Kernel launches, host waits and bytes copied in a step on a simulated GPU, for us and for the stock stack.

Nothing is timed, and no GPU is needed. The model has 3 layers and 64 experts, in bf16. A CUDA graph is one launch.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from tables import print_header, print_row

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
os.environ |= {"HF_HUB_OFFLINE": "1", "TQDM_DISABLE": "1"}


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--capability", type=int, default=90, help="80 is an A100, and 90 an H100")
    import simulated_kernels
    import simulated_torch

    simulated_torch.install(divmod(options.parse_args().capability, 10), 1)
    simulated_kernels.install()
    import step_counts
    import tiny
    import transformers
    import trl
    from placements import ALIGNED

    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as folder:
        tiny.model(**ALIGNED, n_routed_experts=64, num_nextn_predict_layers=0).bfloat16().save_pretrained(folder)

        def ours():
            return transformers.AutoModelForCausalLM.from_pretrained(folder, device_map=0)

        def stock():
            return tiny.StockForCausalLM.from_pretrained(folder, device_map=0, use_kernels=False)

        sampled = {"do_sample": True, "temperature": 0.7, "top_p": 0.9}
        works = {
            "Decoding": (step_counts.decoding(stock()), step_counts.decoding(ours())),
            "Serving 16 clients": (step_counts.decoding(stock(), 16, **sampled), step_counts.serving(ours())),
            "LoRA": (step_counts.lora(stock, trl), step_counts.lora(ours)),
            "GRPO with LoRA": (step_counts.grpo(stock, trl), step_counts.grpo(ours)),
        }
    print_header(["A step of", "Stock's launches", "Ours", "Stock's waits", "Ours", "Stock's bytes", "Ours"])
    for name, sides in works.items():
        print_row([name, *(f"{count:,.0f}" for pair in zip(*sides, strict=True) for count in pair)])


if __name__ == "__main__":
    main()
