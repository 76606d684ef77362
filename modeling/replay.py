"""Replaying a pass without its Python, which costs as much as the kernels in a decoding step, or on a GPU far more."""

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mla_moe.modeling.kernels.dispatch import gpu_kernels, kernels_for
from mla_moe.modeling.layers import is_unhooked, plain_adapters

_STOCK_MODULES = (nn.Embedding, nn.ModuleList, nn.ModuleDict)

Pass = Callable[..., tuple[Tensor, ...]]
Result = TypeVar("Result")


def _replayable_parts(module: Any) -> Iterable[nn.Module | None] | None:
    """The modules that it may call, or None if it is foreign. Adapters run as our own ops on a CPU alone."""
    kind = type(module)
    if kind.__module__.startswith("peft.") or "base_layer" in module._modules:
        if not all(weight.is_cpu for weight in module.parameters()):
            return None
        if kind.__name__ == "ModulesToSaveWrapper":
            return module.children()
        return [module.base_layer] if kind.__name__ == "ParamWrapper" or plain_adapters(module) is not None else None
    is_ours = kind in _STOCK_MODULES or "mla_moe" in kind.__module__  # also as a hub's remote code
    return module._modules.values() if is_ours else None


def replayable_weights(modules: Iterable[nn.Module]) -> list[Tensor] | None:
    """All that the modules hold, or None if a replay would skip the Python of a hook or of a foreign module."""
    weights: list[Tensor | None] = []
    waiting = list(modules)
    while waiting:
        module = waiting.pop()
        if (parts := _replayable_parts(module)) is None or not is_unhooked(module):
            return None
        waiting += (part for part in parts if part is not None)
        weights += [*module._parameters.values(), *module._buffers.values()]
    held = [weight for weight in weights if weight is not None]
    return held if all(type(weight) in (Tensor, nn.Parameter) for weight in held) else None


def _writes_by_torch(tensors: Sequence[Tensor]) -> int:
    return sum(tensor._version for tensor in tensors if not tensor.is_inference())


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
    with _capturing, torch.cuda.stream(stream):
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
        writes = _writes_by_torch(given)
        with backend.Tape([*self._inputs, *given]) as self._tape:
            outputs = function(*self._inputs)
        self._tape.expect(outputs)
        self.is_complete = self._tape.is_complete and writes == _writes_by_torch(given)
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


def recording_for(x: Tensor) -> type[Recording] | None:
    """What can record a pass over a paged cache on the device of `x`."""
    backend = kernels_for(x)
    if backend is not None and gpu_kernels(x, "paged decoding") is not None:
        return _InGraph
    return _OnTape if hasattr(backend, "Tape") else None


class GpuTables:
    """A paged cache's pasts and slots on a GPU, at addresses that a graph can hold."""

    def __init__(self, past: Tensor, slots: Tensor, device: torch.device) -> None:
        self._on_host = past, slots
        self.past, self.slots = past.to(device, copy=True), slots.to(device, copy=True)

    def update(self, slots_changed: bool) -> None:
        self.past.copy_(self._on_host[0])
        if slots_changed:
            self.slots.copy_(self._on_host[1])
