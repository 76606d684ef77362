"""Replaying a pass without its Python, which costs as much as the kernels in a decoding step, or on a GPU far more."""

import functools
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mla_moe.modeling.batch.preparation import Batch, prepare_batch
from mla_moe.modeling.cache.paged import PagedCache, PagedView
from mla_moe.modeling.compat.torch_internals import count_writes, is_unhooked, own_tensors
from mla_moe.modeling.kernels.backends import gpu_kernels, kernels_for
from mla_moe.modeling.kernels.routing import Routing
from mla_moe.modeling.lora.factors import has_active_dropout, plain_adapters

_MAX_TOKENS = 128  # beyond this, Python is a small part of a pass
_WHOLE = "whole model"
_STOCK_MODULES = (nn.Embedding, nn.Linear, nn.ModuleList, nn.ModuleDict)

Pass = Callable[..., tuple[Tensor, ...]]
Result = TypeVar("Result")


def replayable(run_layers: Callable[..., tuple[Tensor, list[Routing]]]) -> Callable[..., tuple[Tensor, list[Routing]]]:
    """Decorates the model's loop over layers: on a paged cache, a pass that is like an earlier one is replayed."""

    @functools.wraps(run_layers)
    def run(model: Any, indices: range, batch: Batch, *inputs: Tensor) -> tuple[Tensor, list[Routing]]:
        view, is_plain = batch.cache_view, not (batch.is_inspected or batch.forced_experts or batch.is_recorded)
        if not (is_plain and isinstance(view, PagedView)):
            return run_layers(model, indices, batch, *inputs)

        def flat_pass(*tensors: Tensor) -> tuple[Tensor, ...]:
            hidden, routings = run_layers(model, indices, replace(batch, rotation=tensors[-1]), *tensors[:-1])
            return hidden, *chain(*routings)

        key, layers = (indices, batch.output_routing), (model.layers[index] for index in indices)
        outputs = _replayed(view.cache, key, layers, flat_pass, *inputs, batch.rotation)
        return outputs[0], [Routing(*outputs[start : start + 3]) for start in range(1, len(outputs), 3)]

    return run


def replayed_step(model: Any, cache: PagedCache, ids: Tensor) -> tuple[Tensor, ...] | None:
    """A decode step's logits and hidden states, with the final norm and the head on the CPU's tape too.

    That also saves the wrappers and output classes of `forward`, so it gives None where anything could miss that call.
    """
    if model.part is not None or not ids.is_cpu or _weights(cache, _WHOLE, [model], ids.device) is None:
        return None
    backbone = model.base_model
    if not all(map(is_unhooked, (model, backbone, backbone.norm, model.lm_head))):  # a hook may have come since
        return None
    hidden = backbone.embed(ids)
    batch = prepare_batch(backbone, hidden, cache=cache)

    def step(hidden: Tensor, rotation: Tensor) -> tuple[Tensor, ...]:
        trunk, own = range(model.config.num_hidden_layers), replace(batch, rotation=rotation, is_recorded=True)
        hidden = backbone.norm(backbone.run_layers(trunk, own, hidden)[0])
        return model.compute_logits(hidden), hidden

    return _replayed(cache, _WHOLE, [model], step, hidden, batch.rotation)


def _replayed(
    cache: PagedCache, key: Hashable, modules: Iterable[nn.Module], function: Pass, *inputs: Tensor
) -> tuple[Tensor, ...]:
    """The results of `function`, which runs `modules`: from its recording under `key`, or else by recording it."""
    rows, tokens = inputs[0].shape[:2]
    if (recording := cache.recordings.get((key, tokens))) is not None:
        return recording.replay(function, *inputs) if recording.is_complete else function(*inputs)
    if rows * tokens > _MAX_TOKENS or cache.longest == tokens or (kind := _recording_for(inputs[0])) is None:
        return function(*inputs)
    if (weights := _weights(cache, key, modules, inputs[0].device)) is None:
        return function(*inputs)
    given = [*weights, *cache.pool.all_tensors(), *cache.host_tables]
    recording = cache.recordings[key, tokens] = kind(function, inputs, given)
    return recording.results()


def _weights(cache: PagedCache, key: Hashable, modules: Iterable[nn.Module], device: torch.device) -> Any:
    if key not in (known := cache.pool.replayable_weights):
        known[key] = replayable_weights(modules, device)
    return known[key]


def _called_modules(module: Any) -> Iterable[nn.Module] | None:
    """The modules that it may call, or None if its own Python must run."""
    kind = type(module)
    if not kind.__module__.startswith("peft.") and not hasattr(module, "base_layer"):
        is_ours = kind in _STOCK_MODULES or "mla_moe" in kind.__module__  # also as a hub's remote code
        return module.children() if is_ours and "dispatcher" not in vars(module) else None
    if not all(weight.is_cpu for weight in module.parameters()):
        return None
    if kind.__name__ == "ModulesToSaveWrapper":
        return module.children()
    is_plain_lora = (names := plain_adapters(module)) is not None and not has_active_dropout(module, names)
    return [module.base_layer] if is_plain_lora or kind.__name__ == "ParamWrapper" else None


def replayable_weights(modules: Iterable[nn.Module], device: torch.device) -> list[Tensor] | None:
    """All that the modules hold, or None if a replay would skip the Python of a hook or foreign module, or a copy."""
    weights: list[Tensor] = []
    waiting = list(modules)
    while waiting:
        module = waiting.pop()
        if (called := _called_modules(module)) is None or not is_unhooked(module):
            return None
        waiting += called
        weights += own_tensors(module)
    return weights if all(type(each) in (Tensor, nn.Parameter) and each.device == device for each in weights) else None


class _Captures(threading.local):
    """Each device's last graph and its stream. The next graph takes over its memory pool, or each would add one."""

    def __init__(self) -> None:
        self.last: dict[torch.device, tuple[torch.cuda.CUDAGraph, torch.cuda.Stream]] = {}


_captures = _Captures()
_capturing = threading.Lock()


def capture(function: Callable[[], Result], device: torch.device) -> tuple[torch.cuda.CUDAGraph, Result]:
    """`function` as a CUDA graph, and the tensors that a replay fills. Another graph's replay may overwrite them."""
    last, stream = _captures.last.get(device) or (None, torch.cuda.Stream(device))
    graph = torch.cuda.CUDAGraph()
    # Not `torch.cuda.graph`, which first waits for the device and empties the allocator's cache.
    with _capturing, torch.cuda.device(device), torch.cuda.stream(stream):
        graph.capture_begin(None if last is None else last.pool(), capture_error_mode="thread_local")
        try:
            result = function()
        finally:
            graph.capture_end()
    _captures.last[device] = graph, stream
    return graph, result


class _HostReads(TorchFunctionMode):
    """Notes whether Python reads a tensor's values, as some references do. A graph cannot hold that."""

    happened = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.happened |= func in (Tensor.tolist, Tensor.item, Tensor.__int__, Tensor.__bool__, Tensor.__index__)
        return func(*args, **(kwargs or {}))


class Recording:
    """One run of a pass, to be repeated on other inputs. `given` are the other tensors that it reads."""

    is_complete: bool  # whether a replay would do all that the pass does

    def __init__(self, function: Pass, inputs: Sequence[Tensor], given: Sequence[Tensor]) -> None:
        self._inputs = [each.contiguous().clone() for each in inputs]
        self._outputs = self._record(function, given)

    def results(self) -> tuple[Tensor, ...]:
        return tuple([output.clone() for output in self._outputs])

    def replay(self, function: Pass, *inputs: Tensor) -> tuple[Tensor, ...]:
        for place, each in zip(self._inputs, inputs, strict=True):
            place.copy_(each)
        return self._repeat(function)

    def _record(self, function: Pass, given: Sequence[Tensor]) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def _repeat(self, function: Pass) -> tuple[Tensor, ...]:
        raise NotImplementedError


class _OnTape(Recording):
    def _record(self, function: Pass, given: Sequence[Tensor]) -> tuple[Tensor, ...]:
        backend = kernels_for(self._inputs[0])
        assert backend is not None
        writes = count_writes(given)
        with backend.Tape([*self._inputs, *given]) as self._tape:
            outputs = function(*self._inputs)
        self._tape.expect(outputs)
        self.is_complete = self._tape.is_complete and writes == count_writes(given)
        return outputs

    def _repeat(self, function: Pass) -> tuple[Tensor, ...]:
        self._tape.replay()
        return self.results()


class _InGraph(Recording):
    """A capture costs as much as a few steps, so it waits until the pass comes a second time."""

    is_complete = True
    _graph: torch.cuda.CUDAGraph | None = None

    def _record(self, function: Pass, given: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return function(*self._inputs)

    def _repeat(self, function: Pass) -> tuple[Tensor, ...]:
        if self._graph is not None:
            self._graph.replay()
            return self.results()
        with _HostReads() as reads:
            outputs = function(*self._inputs)
        self.is_complete = not reads.happened
        if self.is_complete:
            self._graph, self._outputs = capture(lambda: function(*self._inputs), self._inputs[0].device)
        return outputs


def _recording_for(x: Tensor) -> type[Recording] | None:
    """What can record a pass over a paged cache on the device of `x`."""
    backend = kernels_for(x)
    if backend is not None and gpu_kernels(x, "paged decoding") is not None:
        return _InGraph
    return _OnTape if hasattr(backend, "Tape") else None
