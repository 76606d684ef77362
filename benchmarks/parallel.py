"""Several single-threaded CPU processes over loopback. Each part prints a Markdown table.

speed    `trainer.train()` on two processes against one, with the same rows in each batch.
memory   `mla-moe plan` against the peak of live tensors, on the fullest rank.
overlap  `generate()` with a delay injected into dispatch and combine, in one micro-batch and in two.
"""

import argparse
import os
import statistics
import tempfile
import time
import weakref
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import datasets
import torch
import torch.distributed as dist
from harness import SHAPES, checkpoint, parser
from peft import LoraConfig
from tables import print_header, print_row
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from training_runs import QUIET, Meter, bare_tokenizer, train_quietly
from transformers import logging

from mla_moe import MlaMoeConfig, MlaMoeForCausalLM
from mla_moe.modeling.parallel import Layout, load_part, part_of
from mla_moe.modeling.parallel.estimate import Workload
from mla_moe.modeling.parallel.planning import Planner
from mla_moe.trainers import SFTConfig, SFTTrainer

SPEED_WORK = Workload(rows=4, length=256, activation_checkpointing=False, dtype="float32")
SPEED_LAYOUTS = {"data": {}, "ZeRO-1": {"shard_optimizer": True}}
SPEED_LAYOUTS |= {name: {f"{name}_parallel": 2} for name in ("expert", "sharded", "tensor", "pipeline")}
# `small` at a quarter of its width, with MTP: few enough weights for activations to matter.
NARROW = SHAPES["small"] | {"vocab_size": 4096, "hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 6}
NARROW |= {"moe_intermediate_size": 64, "n_routed_experts": 32, "num_experts_per_tok": 4, "num_attention_heads": 4}
NARROW |= {"num_key_value_heads": 4, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32}
PLAIN = {"rows": 4, "length": 256, "activation_checkpointing": False, "dtype": "float32"}
MEMORY_CASES: list[tuple[int, dict[str, int], dict[str, Any]]] = [
    (1, {}, {}),
    (2, {}, {}),
    (2, {"sharded_parallel": 2}, {}),
    (2, {"shard_optimizer": True}, {}),
    (2, {"tensor_parallel": 2}, {}),
    (2, {"expert_parallel": 2}, {}),
    (2, {"pipeline_parallel": 2}, {"rows": 8}),
    (2, {"expert_parallel": 2}, {"task": "lora"}),
    (2, {"expert_parallel": 2}, {"task": "generate"}),
    (2, {"expert_parallel": 2, "sharded_parallel": 2}, {"activation_checkpointing": True, "dtype": "bfloat16"}),
    (4, {"expert_parallel": 2, "pipeline_parallel": 2}, {"activation_checkpointing": True}),
    (2, {"pipeline_parallel": 2, "defer_weight_gradients": True}, {"activation_checkpointing": True}),
    (4, {"expert_parallel": 4, "sharded_parallel": 2, "tensor_parallel": 2}, {"gradient_accumulation_steps": 2}),
]


def _rank(rank: int, count: int, scratch: Path, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
    torch.set_num_threads(1)
    if count > 1:
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "OMP_NUM_THREADS": 1}
        os.environ.update({name: str(value) for name, value in place.items()}, GLOO_SOCKET_IFNAME="lo")
        dist.init_process_group("gloo", (scratch / "store").as_uri(), world_size=count, rank=rank)
    torch.save(function(*args), scratch / str(rank))
    if count > 1:
        dist.barrier()


def on_ranks(count: int, function: Callable[..., Any], *args: Any) -> list[Any]:
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.start_processes(_rank, (count, Path(scratch), function, args), count, start_method="fork")
        return [torch.load(Path(scratch, str(rank))) for rank in range(count)]


def _train(folder: Path, layout: dict[str, int], work: Workload, steps: int, callbacks: list[Any]) -> None:
    rows = steps * work.rows * work.gradient_accumulation_steps * int(os.environ.get("WORLD_SIZE", 1))
    words = MlaMoeConfig.from_pretrained(folder).vocab_size
    ids = torch.randint(3, words, (rows, work.length), generator=torch.manual_seed(0)).tolist()
    with tempfile.TemporaryDirectory() as scratch:
        args = SFTConfig(
            scratch,
            max_steps=steps,
            per_device_train_batch_size=work.rows,
            gradient_accumulation_steps=work.gradient_accumulation_steps,
            activation_checkpointing=work.activation_checkpointing,
            model_init_kwargs={"dtype": work.dtype},
            use_cpu=True,
            bf16=False,
            **QUIET | layout,
        )
        options = {"callbacks": callbacks, "peft_config": LoraConfig(r=work.lora_r) if work.task == "lora" else None}
        data = datasets.Dataset.from_dict({"input_ids": ids})
        train_quietly(SFTTrainer(str(folder), args, train_dataset=data, processing_class=bare_tokenizer(), **options))


def _seconds_per_step(folder: Path, layout: dict[str, int]) -> float:
    _train(folder, layout, SPEED_WORK, 4, [meter := Meter(on_gpu=False)])
    return meter.median_step()


def speed(args: argparse.Namespace) -> None:
    print_header(["Processes", "Layout", "Tokens/s", "Faster"])
    folder, rates = checkpoint("small", args.models), []
    for count, name, layout in (1, "", {}), *((2, *each) for each in SPEED_LAYOUTS.items()):
        tokens = (1 if name in ("tensor", "pipeline") else count) * SPEED_WORK.rows * SPEED_WORK.length
        rates.append(tokens / max(on_ranks(count, _seconds_per_step, folder, layout)))
        print_row([count, name, f"{rates[-1]:,.0f}", f"{rates[-1] / rates[0]:.2f}x"])


class _LiveTensors(TorchDispatchMode):
    """The peak bytes of all storages that any op has seen and that are still alive."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}
        self.total = self.peak = 0

    def note(self, storage: torch.UntypedStorage) -> None:
        if (key := id(storage)) not in self.sizes:
            weakref.finalize(storage, self._forget, key)
        self.total += storage.nbytes() - self.sizes.get(key, 0)
        self.sizes[key], self.peak = storage.nbytes(), max(self.peak, self.total)

    def _forget(self, key: int) -> None:
        self.total -= self.sizes.pop(key)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        for each in tree_leaves((args, result)):
            if isinstance(each, torch.Tensor) and not (each.is_meta or isinstance(each, DTensor)):
                self.note(each.untyped_storage())
        return result


def _peak_bytes(folder: Path, layout: dict[str, int], work: Workload) -> int:
    tensors, resize = _LiveTensors(), torch.UntypedStorage.resize_
    torch.UntypedStorage.resize_ = lambda storage, size: (resize(storage, size), tensors.note(storage))  # as FSDP frees
    with tensors:
        if work.task == "generate":
            model = load_part(folder, Layout(**layout), dtype=work.dtype)
            model.generate(torch.randint(3, 999, (work.rows, work.length - 4)), max_new_tokens=4, use_mtp=True)
        else:
            _train(folder, layout, work, 2, [])
    return tensors.peak


def _write_narrow(folder: Path) -> None:
    torch.manual_seed(0)
    MlaMoeForCausalLM(MlaMoeConfig(**NARROW, num_nextn_predict_layers=1)).save_pretrained(folder)


def memory(args: argparse.Namespace) -> None:
    print_header(["Processes", "Layout", "Workload", "Planned MiB", "Measured", "Error"])
    on_ranks(1, _write_narrow, folder := args.models / "narrow")
    for count, layout, changes in MEMORY_CASES:
        work = Workload(**PLAIN | changes)
        planned = sum(Planner(MlaMoeConfig.from_pretrained(folder), work).plan(Layout(**layout), count).memory.values())
        measured = max(on_ranks(count, _peak_bytes, folder, layout, work))
        names = (
            ", ".join(f"{name.removesuffix('_parallel')} {value}" for name, value in each.items())
            for each in (layout, changes)
        )
        print_row(
            [count, *names, f"{planned / 2**20:.0f}", f"{measured / 2**20:.0f}", f"{planned / measured - 1:+.0%}"]
        )


def _prefill_seconds(folder: Path, overlap: bool, delays: list[float]) -> list[float]:
    model = load_part(folder, Layout(expert_parallel=2, overlap=overlap), dtype="float32")
    prompts, medians = torch.randint(3, 999, (2, 256), generator=torch.manual_seed(dist.get_rank())), []
    for delay in delays:
        part_of(model).dispatcher.set_delay(delay)
        ends = []
        for _ in range(4):
            model.generate(prompts, max_new_tokens=1)
            ends.append(time.perf_counter())
        medians.append(statistics.median(end - start for start, end in pairwise(ends)))
    return medians


def overlap(args: argparse.Namespace) -> None:
    print_header(["Delay ms", "One micro-batch ms", "Two"])
    delays = [0.0, 0.01, 0.02]
    columns = [
        on_ranks(2, _prefill_seconds, checkpoint("small", args.models), each, delays)[0] for each in (False, True)
    ]
    for row in zip(delays, *columns, strict=True):
        print_row([f"{1000 * seconds:.0f}" for seconds in row])


def main() -> None:
    parts = {"speed": speed, "memory": memory, "overlap": overlap}
    options = parser(__doc__)
    options.add_argument("parts", nargs="+", choices=parts)
    args = options.parse_args()
    torch.set_num_threads(1)  # a pool of threads would not survive the forks
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    datasets.disable_progress_bars()
    for name in args.parts:
        parts[name](args)


if __name__ == "__main__":
    main()
