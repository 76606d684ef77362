"""What each rank does for test_parallel_generation.py."""

from pathlib import Path
from unittest import mock

import tiny
import torch
import torch.distributed as dist
from generating import generate
from peft import PeftModel

from mla_moe import MlaMoeForCausalLM
from mla_moe.modeling.parallel import Layout, distribute, load_part, loading_hollow, part_of
from mla_moe.modeling.parallel.collectives import AllToAll
from mla_moe.modeling.parallel.plans import local_tensor

LAYOUTS = {
    "data": Layout(),
    "expert": Layout(expert_parallel=4),
    "two nodes": Layout(expert_parallel=4, ranks_per_node=2),
    "tensor": Layout(tensor_parallel=4),
    "sharded": Layout(sharded_parallel=4),
    "expert and sharded": Layout(expert_parallel=2, sharded_parallel=4),
    "tensor and sharded": Layout(tensor_parallel=2, sharded_parallel=2),
    "overlap": Layout(expert_parallel=4, overlap=True),
    "everything": Layout(4, 2, ranks_per_node=2, overlap=True, redundant_experts=4, replace_every=2),
}
# For each batch: its prompts' lengths, and its options. No two need the same passes.
REQUESTS = [
    ([9, 4, 6], {"max_new_tokens": 5, "use_mtp": True, "do_sample": True}),
    ([5], {"max_new_tokens": 3, "use_mtp": False, "prefill_chunk_size": 2}),
    ([3, 7], {"max_new_tokens": 4, "use_mtp": True, "num_assistant_tokens": 2}),
    ([4], {"max_new_tokens": 3, "use_cache": False}),
]
SKEWED_TOKENS = tiny.tokens(8, 64)


def answer(model, batch, seed=0):
    lengths, options = REQUESTS[batch]
    output = generate(model, seed, **tiny.padded([tiny.tokens(n, seed=n) for n in lengths], "left"), **options)
    return output.sequences, output.logits


def in_every_layout(folder):
    answers = {}
    for name, layout in LAYOUTS.items():
        model = load_part(folder, layout)
        mesh = part_of(model).mesh
        batch = mesh.data.get_local_rank()
        answers[name] = batch, answer(model, batch, seed=mesh.tensor.get_local_rank())
    return answers


def adapted(folder, adapter):
    with loading_hollow():
        model = MlaMoeForCausalLM.from_pretrained(folder)
    model = PeftModel.from_pretrained(model, adapter, low_cpu_mem_usage=True)
    distribute(model, LAYOUTS["everything"])
    return [answer(model, 0) for _ in range(2)]  # before and after the experts move


def from_fp8(folder):
    layouts = Layout(expert_parallel=2, redundant_experts=2), Layout(expert_parallel=2, sharded_parallel=4)
    return [answer(model, 3) for model in (load_part(folder, layout) for layout in layouts) for _ in range(2)]


@torch.no_grad()
def traffic(folder):
    """One pass's choices and logits, and the bytes that it sent to the other node."""
    results = {}
    for fp8 in (False, True):
        model = load_part(folder, Layout(expert_parallel=4, ranks_per_node=2, fp8_dispatch=fp8))
        output = model(tiny.tokens(2, 20, seed=dist.get_rank()), output_routing=True, output_trunk=True)
        chosen = torch.cat([routing.chosen for routing in output.trunk.routings])
        results[fp8] = chosen, output.logits, part_of(model).dispatcher.across_nodes.sent
    return results


@torch.no_grad()
def balance(folder):
    model = load_part(folder, Layout(expert_parallel=4, redundant_experts=12))
    part, results = part_of(model), []
    for _ in range(2):
        logits = model(SKEWED_TOKENS.roll(dist.get_rank(), 1)).logits
        results.append((logits, part.rank_loads()))
        part.replace_experts()
    return results


def trace(folder):
    """The order in which a prefill's attention and experts run, and tokens leave and arrive."""
    events = []

    def noting(event, function):
        return lambda *args: (events.append(event), function(*args))[1]

    model = load_part(folder, Layout(expert_parallel=4, overlap=True))
    part_of(model).dispatcher.set_delay(0.001)
    layer = model.model.layers[1]
    for event, module in {"attend": layer.self_attn, "shared": layer.mlp.shared_experts}.items():
        module.register_forward_pre_hook(lambda *_, event=event: events.append(event))
    layer.mlp.experts.register_forward_pre_hook(lambda *_: events.append("experts"))
    spies = {"__init__": noting("leave", AllToAll.__init__), "wait": noting("arrive", AllToAll.wait)}
    with mock.patch.multiple(AllToAll, **spies):
        model.generate(tiny.tokens(2, 5), max_new_tokens=1, use_mtp=True)  # our own loop, despite the hooks
    return events


def errors(folder):
    """One rank has a bad prompt. Then the ranks of a tensor group disagree."""

    def outcome(model, prompt):
        try:
            return model.generate(prompt, max_new_tokens=3)
        except ValueError as error:
            return str(error)

    rank = dist.get_rank()
    alone = outcome(load_part(folder, Layout(expert_parallel=4)), tiny.tokens(1, 4) + 1000 * (rank == 0))
    return alone, outcome(load_part(folder, Layout(tensor_parallel=2)), tiny.tokens(1, 4, seed=rank))


def bytes_read(folder):
    def so_far():
        return int(Path("/proc/self/io").read_text().split()[1])

    before, model = so_far(), load_part(folder, Layout(expert_parallel=2, sharded_parallel=4))
    return so_far() - before, sum(local_tensor(tensor).nbytes for tensor in part_of(model).tensors().values())


def everything(folders):
    return {
        "layouts": in_every_layout(folders["model"]),
        "adapted": adapted(folders["model"], folders["adapter"]),
        "fp8": from_fp8(folders["fp8"]),
        "traffic": traffic(folders["model"]),
        "balance": balance(folders["skewed"]),
        "trace": trace(folders["model"]),
        "errors": errors(folders["model"]),
        "read": bytes_read(folders["wide"]) if Path("/proc/self/io").exists() else None,
    }
