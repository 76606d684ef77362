"""An optimizer on a rank's shards, and its state as a torch distributed checkpoint, from which any layout resumes.

It sees plain tensors that share the shards' memory, since our master weights and bf16 moments work on their bits.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from transformers import TrainerCallback

from mla_moe.modeling.compat.torch_internals import local_region
from mla_moe.modeling.parallel import Part
from mla_moe.modeling.parallel.adapter_files import PEFT_PREFIX
from mla_moe.modeling.parallel.checkpoints import read_shards
from mla_moe.modeling.parallel.fsdp import reshard_root
from mla_moe.modeling.parallel.gradients import average_gradient, clip_gradients
from mla_moe.modeling.parallel.plans import local_tensor
from mla_moe.modeling.parallel.zero import OptimizerSlice
from mla_moe.trainers.compat import overriding

FOLDER = "optimizer-pieces"

States = Mapping[str, dict[str, Any]]  # by the weight's name


def names_of(model: nn.Module) -> dict[Tensor, str]:
    """Each trained weight's name, as `Part.tensors` has it."""
    return {each: name.removeprefix(PEFT_PREFIX) for name, each in model.named_parameters() if each.requires_grad}


def names_by_group(model: nn.Module, decayed: Collection[str]) -> list[list[str]]:
    """The weights of a whole model, as the `Trainer` orders them in its optimizer."""
    decayed, names = {name.removeprefix(PEFT_PREFIX) for name in decayed}, names_of(model).values()
    return [[name for name in names if (name in decayed) == wanted] for wanted in (True, False)]


def _placed_like(shard: Tensor, local: Tensor) -> Tensor:
    if not (isinstance(shard, DTensor) and local.ndim):  # a count of steps has no shape
        return local
    return DTensor.from_local(local, shard.device_mesh, shard.placements, shape=shard.shape, stride=shard.stride())


class OptimizedShards(TrainerCallback):
    """Runs `create`, which makes an optimizer from the `named_parameters` of `model`, on the shards of `part`.

    Attributes:
        shards: What this rank updates of each trained weight: its shard, or under ZeRO-1 a slice of that.
        names: Those names, by the optimizer's own parameters.
    """

    def __init__(self, model: nn.Module, part: Part, create: Callable[[], Optimizer]) -> None:
        self.part, mesh, prefix = part, part.mesh, "" if model is part.model else PEFT_PREFIX
        self.weights = {name: weight for name, weight in part.tensors().items() if weight.requires_grad}
        sliced = self.weights if mesh.layout.shard_optimizer and mesh.world.size() > 1 else {}
        self.slices = {name: OptimizerSlice(name, weight, mesh) for name, weight in sliced.items()}
        self.shards = self.weights | {name: each.tensor for name, each in self.slices.items()}
        self.names: dict[Tensor, str] = {nn.Parameter(local_tensor(each)): name for name, each in self.shards.items()}
        self.grads: dict[str, Tensor] = {}
        with overriding(model, named_parameters=lambda: [(prefix + name, each) for each, name in self.names.items()]):
            self.optimizer = create()
        self.optimizer.register_step_pre_hook(self._take_gradients)

    def finish_gradients(self, max_norm: float) -> Tensor:
        """Average the gradients over the ranks, and clip them. Returns their norm before clipping."""
        mesh, left_out = self.part.mesh, "replicate" if self.slices else None
        reshard_root(self.part.model)
        for name, weight in self.weights.items():
            if weight.grad is not None:
                grad = average_gradient(name, weight.grad, mesh, left_out)
                self.grads[name] = self.slices[name].reduce_scatter(grad) if self.slices else grad
        return clip_gradients(list(self.grads.values()), max_norm, mesh)

    def _take_gradients(self, *_: Any) -> None:
        self._updated = [name for name in self.slices if name in self.grads]
        for plain, name in self.names.items():
            weight, grad = self.weights[name], self.grads.pop(name, None)
            # A step is skipped by dropping the weights' own gradients.
            plain.grad = None if weight.grad is None or grad is None else local_tensor(grad).contiguous()
            weight.grad = None

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        self.optimizer.zero_grad()
        for name in self._updated:
            self.slices[name].all_gather()

    def save(self, checkpoint: Path) -> None:
        tensors = {
            f"{self.names[weight]}/{key}": _placed_like(self.shards[self.names[weight]], value)
            for weight, state in self.optimizer.state.items()
            for key, value in state.items()
        }
        dcp.save(tensors, checkpoint_id=checkpoint / FOLDER)

    def cut_states(self, file: Path, groups: Sequence[Sequence[str]]) -> States:
        """From the file of a run that had no layout."""
        saved = torch.load(file, "cpu", weights_only=True, mmap=True)
        if [len(group["params"]) for group in saved["param_groups"]] != list(map(len, groups)):
            raise ValueError(f"{file} belongs to other weights than those that are being trained.")
        names = [name for group in groups for name in group]
        return {
            names[index]: {
                key: (value.view(shard.shape)[local_region(shard)] if value.ndim else value).clone()
                for key, value in state.items()
            }
            for index, state in saved["state"].items()
            if (shard := self.shards.get(names[index])) is not None
        }


def read_states(checkpoint: Path, shards: Mapping[str, Tensor] | None = None) -> States:
    """The local states for `shards`, or with none the whole ones."""
    storage, tensors = dcp.FileSystemReader(checkpoint / FOLDER), {}
    entries: dict[str, Any] = storage.read_metadata().state_dict_metadata
    for entry, stored in entries.items():
        name, dtype = entry.partition("/")[0], stored.properties.dtype
        if shards is None or (name in shards and not stored.size):
            tensors[entry] = torch.empty(stored.size, dtype=dtype)
        elif name in shards:
            tensors[entry] = _placed_like(shards[name], torch.empty_like(local_tensor(shards[name]), dtype=dtype))
    read_shards(tensors, storage)
    states = defaultdict[str, dict[str, Tensor]](dict)
    for entry, value in tensors.items():
        name, _, key = entry.partition("/")
        states[name][key] = local_tensor(value)
    return states


def restore(optimizer: Optimizer, names: Mapping[Tensor, str], states: States, rates: Sequence[float]) -> None:
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    state = {
        index: {key: each.view(weight.shape) if each.ndim else each for key, each in states[names[weight]].items()}
        for index, weight in enumerate(weights)
        if names[weight] in states
    }
    groups = [group | {"lr": rate} for group, rate in zip(optimizer.state_dict()["param_groups"], rates, strict=True)]
    optimizer.load_state_dict({"state": state, "param_groups": groups})
