"""What each of two ranks does for test_parallel.py: the trainers but SFT, other precisions and the command."""

import os
from itertools import product
from unittest import mock

import corpora
import datasets
import rank_training
import runs
import tiny
import torch
import torch.distributed as dist
from peft import LoraConfig

from mla_moe import trainers
from mla_moe.cli import main
from mla_moe.modeling.parallel import Layout, distribute, new_placeholder_model
from mla_moe.tokenization.documents import DocumentEncoder
from mla_moe.trainers import parallel
from mla_moe.trainers.pretraining import packing

PRETRAINING = {"max_steps": 3, "optim": "sgd", "learning_rate": 0.1, "warmup_steps": 0, "batch_size": 6}
PRETRAINING |= {"model_init_kwargs": corpora.MODEL | {"num_hidden_layers": 4}, "per_device_train_batch_size": 4}
PRETRAINED = {
    "pipeline": {"pipeline_parallel": 2},
    "tensor": {"tensor_parallel": 2, "save_strategy": "steps", "save_steps": 2},
    "resumed": {"expert_parallel": 2, "sharded_parallel": 2},
}
WITH_REFERENCE = [("GRPO", False), ("GRPO", True), ("DPO", False), ("DPO", True), ("KTO", True), ("RLOO", False)]
LAYOUTS = {"data": {}, "expert and sharded": {"expert_parallel": 2, "sharded_parallel": 2}}
PROMPTS = {"prompt": ["a", "bcd", "ef", "ghijk"]}
_GOOD = [" yes" + prompt for prompt in PROMPTS["prompt"]]
REPLIES = {
    "DPO": {"chosen": _GOOD, "rejected": [" no"] * 4},
    "KTO": {"completion": _GOOD, "label": [True, False, False, False]},
}
PRECISIONS = {
    "bf16": {"sharded_parallel": 2, "model_init_kwargs": {"dtype": "bfloat16"}},
    "bf16, zero-1": {"shard_optimizer": True, "model_init_kwargs": {"dtype": "bfloat16"}},
    "autocast": {"pipeline_parallel": 2, "micro_batches": 4, "bf16": True},
    "fp8": {"expert_parallel": 2, "sharded_parallel": 2, "fp8": True, "fp8_dispatch": True},
}


def pretrain(folder, resume=None, **layout):
    run = corpora.trainer(folder, **PRETRAINING | layout)
    run.train(resume)
    run.save_model()
    run.save_ema(folder / "ema")
    return [log["loss"] for log in run.state.log_history if "loss" in log]


def with_reference(method, model, folder, lora=False, **layout):
    settings = runs.arguments(folder) | rank_training.SGD | {"max_steps": 2, "per_device_train_batch_size": 2} | layout
    options = {"peft_config": LoraConfig(r=2) if lora else None}
    if method in ("GRPO", "RLOO"):
        settings |= {"num_generations": 2, "max_completion_length": 3}
        options["reward_funcs"] = lambda completion_ids, **_: [sum(each) / 50 for each in completion_ids]
    data = datasets.Dataset.from_dict(PROMPTS | REPLIES.get(method, {}))
    args = getattr(trainers, f"{method}Config")(**settings)
    run = getattr(trainers, f"{method}Trainer")(model, args=args, train_dataset=data, **options)
    run.train()
    run.save_model()


def draw(config, folder, layout):
    torch.manual_seed(0)
    distribute(new_placeholder_model(config), layout, torch.device("cpu")).save_pretrained(folder)


def new_adapter(model, folder, **layout):
    """Saves the adapter that a large model would start with. Returns the devices that PEFT made its factors on."""
    devices, distribute = set(), parallel.distribute

    def noting_devices(adapted, *args, **kwargs):
        devices.update(each.device.type for name, each in adapted.named_parameters() if ".lora_" in name)
        torch.manual_seed(dist.get_rank())  # as GRPO does
        return distribute(adapted, *args, **kwargs)

    with mock.patch.multiple(parallel, LARGEST_BUILT_WHOLE=0, distribute=noting_devices):
        adapter = LoraConfig(r=2, modules_to_save=["gate"])
        runs.sft_trainer(model, runs.arguments(folder) | layout, peft_config=adapter).save_model()
    return devices


def packed_rows():
    """Some epochs' rows, and how many documents this process tokenized for them."""
    encoder = mock.Mock(wraps=DocumentEncoder(corpora.tokenizer(), 0.3, 0.3))
    with mock.patch.multiple(packing, WINDOW_TOKENS=1, _ENCODED_AT_ONCE=100):
        stream = packing.RowStream([corpora.source(corpora.documents(50), shards=3)], encoder, 0)
        rows = [row["input_ids"].tolist() for length in (16, 24) for row in stream.take(200, length)]
    return rows, sum(len(call.args[0]) for call in encoder.call_args_list)


def command(model, data, output, *layout):
    rows = 8 // int(os.environ.get("WORLD_SIZE", 1))
    flags = f"--max_steps 1 --optim sgd --learning_rate 0.1 --bf16 false --per_device_train_batch_size {rows}"
    main(list(map(str, ["sft", model, "--data", data, "--output", output, *flags.split(), *layout])))


def sent_in_a_step(model, folder):
    """The bytes of dispatch that this rank sent, on rows with no padding."""
    data = datasets.Dataset.from_dict({"input_ids": tiny.tokens(8, 32).tolist()})
    with mock.patch.object(rank_training, "DATA", data):
        run = rank_training.trainer(model, folder, max_steps=1, expert_parallel=2, activation_checkpointing=True)
    run.train()
    return run.part.dispatcher.within_node.sent


def everything(root, config):
    model, results = str(root / "model"), {}
    for name, layout in PRETRAINED.items():
        resume = str(root / "tensor" / "checkpoint-2") if name == "resumed" else None
        results[name] = pretrain(root / name, resume, **layout)
    for (method, lora), (name, layout) in product(WITH_REFERENCE, LAYOUTS.items()):
        with_reference(method, model, root / f"{method}, {lora}" / name, lora, **layout)
    for name, settings in PRECISIONS.items():
        results[name] = rank_training.train(model, root / name, **rank_training.SGD | settings)[0]
    draw(config, root / "drawn", Layout(expert_parallel=2, tensor_parallel=2))
    results["adapter"] = new_adapter(model, root / "adapter", expert_parallel=2, tensor_parallel=2)
    new_adapter(model, root / "adapter again", pipeline_parallel=2)
    results["rows"] = packed_rows()
    command(model, root / "data.jsonl", root / "command", "--expert_parallel", 2)
    return results | {"sent": sent_in_a_step(root / "even", root / "sent")}
