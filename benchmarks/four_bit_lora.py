"""A model in four bits on a laptop: LoRA beside bf16, then chat and LoRA at Moonlight's size. Prints a Markdown table.

The large file repeats the layers and the vocabulary of `lite`'s Q4_K_M file. LoRA is measured as in train.py.
"""

import time
from contextlib import closing
from pathlib import Path

import decode
import gguf
import numpy as np
import train
from four_bit import quantized
from harness import SHAPES, checkpoint, in_own_process, parser
from tables import print_header, print_row
from training_runs import peak_resident_gib

LARGE, LORA = SHAPES["moonlight"], train.WORKS["cpu"]["lora-lite"]


def _grow(source: Path, target: Path) -> None:
    """In Q4_K_M, half of the layers have wider down projections. Of `lite`'s layers 1 and 2, one does."""
    reader, layers = gguf.GGUFReader(source), LARGE["num_hidden_layers"]
    sizes = {"deepseek2.block_count": layers, "deepseek2.vocab_size": LARGE["vocab_size"]}
    with closing(gguf.GGUFWriter(target, "deepseek2")) as writer:
        for key, field in reader.fields.items():
            if not key.startswith(("GGUF.", "general.architecture")):
                writer.add_key_value(key, sizes.get(key, field.contents()), field.types[0])
        for tensor in reader.tensors:
            names, values = [tensor.name], tensor.data
            if tensor.name.startswith("blk."):
                _, layer, rest = tensor.name.split(".", 2)
                copies = {"0": [0], "1": range(1, layers, 2), "2": range(2, layers, 2)}.get(layer, [])
                names = [f"blk.{copy}.{rest}" for copy in copies]
            elif values.ndim == 2:
                values = np.tile(values, (LARGE["vocab_size"] // len(values), 1))
            for name in names:
                writer.add_tensor(name, values, raw_dtype=tensor.tensor_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def chat(file: Path) -> tuple[float, float, float]:
    """Seconds to load, with the import, then tokens per second at context 128, and GiB."""
    start = time.perf_counter()
    decode.model_of("mla-moe", file)
    seconds = time.perf_counter() - start
    speeds = [decode.measure("mla-moe", file, (1, 128), LARGE["vocab_size"], 32)[0] for _ in range(1 + decode.RUNS)]
    return seconds, float(np.median(speeds[1:])), peak_resident_gib()


def print_lora(label: str, source: Path, work: train.Work) -> None:
    speed, memory = in_own_process(train.measure, "mla-moe", source, work, "cpu")
    print_row([label, f"{speed:,.0f}", f"{memory:.1f}"])


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--shapes", nargs="+", choices=["lite", "moonlight"], default=["lite", "moonlight"])
    options.add_argument("--ranks", nargs="+", type=int, default=[8, 16])
    args = options.parse_args()
    folder, large = checkpoint("lite", args.models), args.models / "moonlight-Q4_K_M.gguf"
    file = quantized(folder, "Q4_K_M")
    print_header(["Work", "Tokens/s", "Peak GiB"])
    if "lite" in args.shapes:
        print_lora("`lite`: LoRA on bf16", folder, LORA)
        print_lora("`lite`: LoRA on Q4_K_M", file, LORA)
    if "moonlight" in args.shapes:
        if not large.exists():
            in_own_process(_grow, file, large)
        seconds, speed, memory = in_own_process(chat, large)
        print_row([f"Moonlight's size: decoding, after {seconds:.0f} s to load", f"{speed:,.0f}", f"{memory:.1f}"])
        for rank in args.ranks:
            work = LORA._replace(lora=rank, checkpointing=True)
            print_lora(f"Moonlight's size: LoRA of rank {rank}, with activation checkpointing", large, work)


if __name__ == "__main__":
    main()
