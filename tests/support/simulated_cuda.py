"""Simulated NVIDIA GPUs, for finding misplaced tensors and counting launches and host waits where there is none.

A "GPU tensor" is a CPU tensor whose storage carries a device index, so its values and its autograd are real. Every
operator passes through `Rules`, which refuses what CUDA refuses. `simulated_torch` puts it in place.
"""

import contextlib
import re
import sys
import threading
import types
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten, RawTensor, RawDevice = torch.ops.aten, torch._C.TensorBase, torch.device

HOST = None
UNDECIDED = "undecided"  # a temporary of a C++ composite operator, which asked for the device that it really runs on

_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_READING = {aten._local_scalar_dense, aten.equal, aten.is_nonzero, aten.nonzero, aten.masked_select, aten.bincount}
_READING |= {aten._unique2, aten.unique_dim, aten.unique_consecutive}
_ON_ANY_DEVICES = re.compile(r"\.set_$|_has_compatible_shallow_copy_type|_foreach_|_fused_")


@dataclass
class Counts:
    launches: Counter = field(default_factory=Counter)  # by operator. A graph's replay is one.
    waits: Counter = field(default_factory=Counter)  # by the line that made the host wait
    copies: list = field(default_factory=list)  # the bytes of each copy between devices
    largest: int = 0  # the most elements in any tensor that an operator made on a GPU


class _Thread(threading.local):
    device = 0
    hidden = False  # inside something that is counted and recorded as a whole
    in_factory = False
    graph = None  # the one that is being captured


thread, machine = _Thread(), types.SimpleNamespace(capability=None, counts=Counts())


@contextlib.contextmanager
def counting():
    machine.counts = counts = Counts()
    try:
        yield counts
    finally:
        machine.counts = Counts()


@contextlib.contextmanager
def setting(**values):
    before = {name: getattr(thread, name) for name in values}
    vars(thread).update(values)
    try:
        yield
    finally:
        vars(thread).update(before)


def label_of(tensor):
    if RawTensor.is_meta.__get__(tensor) or not torch._C._has_storage(tensor):
        return HOST
    return getattr(RawTensor.untyped_storage(tensor), "simulated_device", HOST)


def gpu_of(tensor):
    return HOST if (label := label_of(tensor)) == UNDECIDED else label


def place_on(tensor, device):
    if not tensor.is_meta:
        RawTensor.untyped_storage(tensor).simulated_device = device
    return tensor


def tensors_in(*trees):
    return [each for each in tree_leaves(trees) if isinstance(each, Tensor) and not each.is_meta]


def _caller():
    frames = (sys._getframe(1),)
    while frames[-1].f_back and "/mla_moe/" not in frames[-1].f_code.co_filename:
        frames += (frames[-1].f_back,)
    if "/mla_moe/" not in (file := frames[-1].f_code.co_filename):
        return "another library"
    return f"{file.rpartition('/mla_moe/')[2]}:{frames[-1].f_lineno}"


def wait():
    if not thread.hidden:
        if thread.graph is not None:
            raise RuntimeError("The host waits for a stream that is being captured.")
        machine.counts.waits[_caller()] += 1


def launch(name, count=1):
    if not thread.hidden and thread.graph is None:
        machine.counts.launches[name] += count


def transfer(tensor, source, target, is_async):
    if thread.graph is not None and HOST in (source, target) and not thread.hidden:
        raise RuntimeError("A captured copy reads or writes host memory, which a replay would not find.")
    if not thread.hidden:
        machine.counts.copies.append(tensor.nbytes)
    if target is HOST or (source is HOST and not is_async):
        wait()


class Rules(TorchDispatchMode):
    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        kwargs, kind = kwargs or {}, operator.overloadpacket
        inputs = tensors_in(args, kwargs)
        # A number on the host may join any operator.
        devices = {label_of(each) for each in inputs if each.ndim or label_of(each) is not HOST} - {UNDECIDED}
        if kind is aten.copy_:
            target, source = label_of(args[0]), label_of(args[1]) if isinstance(args[1], Tensor) else UNDECIDED
            if target == UNDECIDED:
                place_on(args[0], source)
            elif source not in (target, UNDECIDED):
                transfer(args[1], source, target, is_async=any(args[2:]))
            devices = {gpu_of(args[0])}
        elif kind in _INDEXING:
            devices = self._indexing(*args[:3])
        elif len(devices) > 1 and not (thread.hidden or _ON_ANY_DEVICES.search(str(kind))):
            raise RuntimeError(f"{operator} expects all tensors on one device, and has them on {devices}.")
        gpu = next((each for each in devices if each is not HOST), HOST)

        if operator is aten.addmm.dtype_out:  # a CPU lacks it
            result = torch.addmm(*(RawTensor.to(each, args[3]) for each in args[:3]), **kwargs)
        elif operator is aten.histc.default:  # and this for integers
            result = operator(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
        elif thread.graph is not None and gpu is not HOST and not (thread.hidden or operator.is_view):
            result = thread.graph.record(operator, args, kwargs, _written(operator, args, kwargs))
        else:
            result = operator(*args, **kwargs)
        if not operator.is_view:
            is_temporary = not devices and not thread.in_factory and (not inputs or UNDECIDED in map(label_of, inputs))
            for output in tensors_in(result):
                if label_of(output) is HOST and not any(output is each for each in inputs):
                    place_on(output, UNDECIDED if is_temporary else gpu)
                elif label_of(output) == UNDECIDED and devices:
                    place_on(output, gpu)
            if gpu is not HOST:
                self._count(operator, args, result)
        return result

    @staticmethod
    def _indexing(tensor, indices, values=None):
        device, indices = label_of(tensor), [each for each in indices if each is not None]
        if device == UNDECIDED:
            return {label_of(each) for each in tensors_in(indices, values)} - {UNDECIDED}
        if any(gpu_of(each) not in (HOST, device) for each in indices) and not thread.hidden:
            raise RuntimeError(f"Indices must be on the host or on the device of their tensor, {device}.")
        if values is not None and values.ndim and label_of(values) not in (device, UNDECIDED) and not thread.hidden:
            raise RuntimeError(f"The values are on {gpu_of(values)}, and the tensor to put them in on {device}.")
        if device is not HOST and any(
            each.dtype == torch.bool or (gpu_of(each) is HOST and each.numel()) for each in indices
        ):
            wait()
        return {device}

    @staticmethod
    def _count(operator, args, result):
        kind = operator.overloadpacket
        if kind in _READING:
            wait()
        if kind is aten._grouped_mm and not (machine.capability[0] in (9, 10) and args[0].dtype == torch.bfloat16):
            wait()  # there torch reads the offsets, and multiplies group by group
            launch("grouped_mm's loop", len(args[2]))
        elif "empty" not in str(kind):
            launch(str(kind))
        if not thread.hidden:
            machine.counts.largest = max([machine.counts.largest, *(each.numel() for each in tensors_in(result))])


def _written(operator, args, kwargs):
    given = dict(zip((each.name for each in operator._schema.arguments), args, strict=False)) | kwargs
    names = (each.name for each in operator._schema.arguments if each.alias_info and each.alias_info.is_write)
    return tensors_in([given.get(name) for name in names])


class Graph:
    """Replays the very operators that were captured, on the very tensors. As on a GPU, capturing changes nothing."""

    def capture_begin(self, *_, **__):
        thread.graph, self.steps, self.overwritten = self, [], []

    def record(self, function, args, kwargs, written):
        with setting(hidden=True):
            self.overwritten += [(each, each.clone()) for each in written]
            result = function(*args, **kwargs)
        self.steps.append((function, args, kwargs, result))
        return result

    def capture_end(self):
        thread.graph = None
        with setting(hidden=True), torch.no_grad():
            for tensor, before in reversed(self.overwritten):
                tensor.copy_(before)

    def pool(self):
        return None

    def replay(self):
        launch("graph")
        with setting(hidden=True), torch.no_grad():
            for function, args, kwargs, result in self.steps:
                for output, new in zip(tensors_in(result), tensors_in(function(*args, **kwargs)), strict=True):
                    if output is not new:
                        output.copy_(new)
