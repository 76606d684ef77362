"""What a training pass needs around the model's own computation, as decorators of `MlaMoeModel`'s methods."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from mla_moe.modeling.batch.preparation import Batch, trains_indexers
from mla_moe.modeling.kernels.backends import as_with_gradients, is_tracing
from mla_moe.modeling.kernels.routing import Routing

RunLayers = Callable[..., tuple[Tensor, list[Routing]]]


def is_learning(model: Any) -> bool:
    return model.training and torch.is_grad_enabled()


def counts_expert_load(run_layers: RunLayers) -> RunLayers:
    """While `model.expert_load` is set, add each real token's choices to it.

    They are counted here and not in the routers, which checkpointing runs twice.
    """

    @functools.wraps(run_layers)
    def run(model: Any, indices: range, batch: Batch, *inputs: Tensor) -> tuple[Tensor, list[Routing]]:
        if (load := model.expert_load) is None or not is_learning(model):
            return run_layers(model, indices, batch, *inputs)
        hidden, routings = run_layers(model, indices, replace(batch, output_routing=True), *inputs)
        for index, routing in zip(model.moe_layers(indices), routings, strict=True):
            chosen = batch.packing.unpack_routing(routing).chosen.to(load.device)
            votes = torch.ones_like(chosen) if batch.counted is None else batch.counted.reshape(-1, 1).expand_as(chosen)
            load[index].index_add_(0, chosen.flatten(), votes.flatten().to(load))
        return hidden, routings if batch.output_routing else []

    return run


def recomputable(run_layers: RunLayers) -> RunLayers:
    """Let reentrant checkpointing repeat the layers exactly, and train them even if their inputs need no gradient."""

    @functools.wraps(run_layers)
    def run(model: Any, indices: range, batch: Batch, hidden: Tensor, *inputs: Tensor) -> Any:
        if not is_learning(model) or is_tracing():
            return run_layers(model, indices, batch, hidden, *inputs)
        checkpointed = (getattr(model.layers[index], "gradient_checkpointing", False) for index in indices)
        if not hidden.requires_grad and any(checkpointed):
            hidden = hidden.detach().requires_grad_()
        with as_with_gradients():
            return run_layers(model, indices, batch, hidden, *inputs)

    return run


def reaches_every_parameter(forward: Callable[..., Any]) -> Callable[..., Any]:
    """DDP waits for every parameter's gradient. So MTP modules and indexers that a loss leaves out get zeros."""

    @functools.wraps(forward)
    def run(model: Any, *args: Any, **kwargs: Any) -> Any:
        output = forward(model, *args, **kwargs)
        if not (is_learning(model) and dist.is_initialized() and model.may_be_under_ddp):
            return output
        unused = [] if kwargs.get("output_routing") and model.config.mtp_loss_weight else [*model.mtp_parameters()]
        if not trains_indexers(model, kwargs):
            unused += [each for name, each in model.named_parameters() if ".indexer." in name]
        # FSDP and ZeRO-3 wait for none, and hold only shards here.
        whole = (each for each in unused if not isinstance(each, DTensor) and each.numel())
        if firsts := [each.flatten()[:1].sum() for each in whole if each.requires_grad]:
            output.last_hidden_state = output.last_hidden_state + 0 * sum(firsts)
        return output

    return run
