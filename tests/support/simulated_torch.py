"""Has torch report the GPUs of `simulated_cuda`, and put tensors on them.

`install` changes torch for good: call it in a process of its own, before anything has asked torch about devices.
"""

import contextlib
import functools
import threading
import types

import torch
import torch.nn.functional as F
from simulated_cuda import (
    HOST,
    UNDECIDED,
    Graph,
    RawDevice,
    RawTensor,
    Rules,
    gpu_of,
    label_of,
    launch,
    machine,
    place_on,
    setting,
    tensors_in,
    thread,
    transfer,
    wait,
)
from torch import Tensor
from torch.utils._device import _device_constructors

MEMORY = 2**33
_FACTORIES = "arange empty eye full linspace ones rand randint randn randperm zeros"
_FACTORIES += " empty_like full_like ones_like rand_like randn_like zeros_like"


def _index(device):
    if isinstance(device, int):
        return device
    device = torch.device(device)
    return HOST if device.type != "cuda" else thread.device if device.index is None else device.index


def _is_meta(device):
    return not isinstance(device, int) and torch.device(device).type == "meta"


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, target, is_async):
        ctx.source = gpu_of(tensor)
        transfer(tensor, ctx.source, target, is_async)
        with setting(hidden=True):
            return place_on(tensor.clone(), target)

    @staticmethod
    def backward(ctx, grad):
        return _Move.apply(grad, ctx.source, False), None, None


def _to(tensor, *args, copy=False, **kwargs):
    device, dtype, is_async, memory_format = torch._C._nn._parse_to(*_without_index(args), **kwargs | _named(kwargs))
    if args and isinstance(args[0], Tensor):
        device = args[0].device
    cast = RawTensor.to(tensor, dtype=dtype, copy=copy, memory_format=memory_format or torch.preserve_format)
    if device is None:
        return cast
    if _is_meta(device) or tensor.is_meta:
        return RawTensor.to(cast, "meta" if _is_meta(device) else "cpu")
    if label_of(cast) == UNDECIDED:
        place_on(cast, HOST)
    return cast if _index(device) == gpu_of(cast) else _Move.apply(cast, _index(device), is_async)


def _without_index(args):
    return (f"cuda:{args[0]}", *args[1:]) if args and type(args[0]) is int else args


def _named(kwargs):
    return {"device": f"cuda:{kwargs['device']}"} if type(kwargs.get("device")) is int else {}


def _factory(make, copies_data=False):
    @functools.wraps(make)
    def made(*args, device=None, pin_memory=False, **kwargs):
        with setting(in_factory=True):
            if device is None or _is_meta(device):
                return make(*args, **kwargs, **({} if device is None else {"device": device}))
            tensor = make(*args, device="cpu", **kwargs)
        return _to(tensor, device) if copies_data else place_on(tensor, _index(device))

    return made


def _reading(method, allowed=True):
    def read(tensor, *args, **kwargs):
        if gpu_of(tensor) is not HOST:
            if not allowed:
                raise TypeError("A GPU tensor cannot become a NumPy array: call .cpu() first.")
            wait()
        with setting(hidden=True):
            return method(tensor, *args, **kwargs)

    return read


def _patch_tensors():
    Tensor.device = property(
        lambda x: RawTensor.device.__get__(x) if gpu_of(x) is HOST else torch.device("cuda", gpu_of(x))
    )
    Tensor.is_cuda = property(lambda x: gpu_of(x) is not HOST)
    Tensor.is_cpu = property(lambda x: gpu_of(x) is HOST and not x.is_meta)
    Tensor.get_device = lambda x: -1 if gpu_of(x) is HOST else gpu_of(x)
    Tensor.to, Tensor.cpu, Tensor.cuda = _to, lambda x: _to(x, "cpu"), lambda x, device=None: _to(x, device or "cuda")
    Tensor.pin_memory = lambda x: x.clone()
    Tensor.numpy, Tensor.tolist = _reading(RawTensor.numpy, allowed=False), _reading(RawTensor.tolist)
    _device_constructors()  # it caches the real factories, which are what `with torch.device("meta")` will see
    for name in _FACTORIES.split():
        setattr(torch, name, _factory(getattr(torch, name)))
    for name in ("new_empty", "new_full", "new_ones", "new_zeros"):
        setattr(Tensor, name, _factory(getattr(RawTensor, name)))
    torch.tensor, torch.as_tensor = _factory(torch.tensor, True), _factory(torch.as_tensor, True)


class _Current(contextlib.AbstractContextManager):
    def __init__(self, device):
        self.block = setting(device=_index(device))

    def __enter__(self):
        self.block.__enter__()

    def __exit__(self, *details):
        self.block.__exit__(*details)


class _Idle:
    """A stream or an event. The work is done as it is queued, so there is nothing to order."""

    def __init__(self, *_, **__):
        self.record = self.synchronize = self.wait_stream = self.is_capturing = lambda *_: None


class _IsDevice(type):
    def __instancecheck__(cls, value):
        return isinstance(value, RawDevice)

    def __call__(cls, *args, **kwargs):
        """A bare index would ask for the real accelerator."""
        return RawDevice(*_without_index(args), **kwargs)


def _patch_cuda(capability, devices):
    properties = types.SimpleNamespace(multi_processor_count=8, memory_clock_rate=1.6e6, memory_bus_width=5120)
    answers = {
        "is_available": True,
        "is_initialized": True,
        "is_bf16_supported": True,
        "device_count": devices,
        "get_device_capability": capability,
        "get_device_name": "Simulated GPU",
        "get_device_properties": properties,
        "mem_get_info": (MEMORY, MEMORY),
        "get_rng_state": torch.zeros(1, dtype=torch.uint8),
        "current_stream": _Idle(),
        "stream": contextlib.nullcontext(),
        "StreamContext": contextlib.nullcontext(),
        **dict.fromkeys(["memory_allocated", "memory_reserved", "max_memory_allocated"], 0),
        **dict.fromkeys(["_lazy_init", "empty_cache", "manual_seed", "manual_seed_all", "set_rng_state"]),
        **dict.fromkeys(["reset_peak_memory_stats", "synchronize"]),
    }
    for name, answer in answers.items():
        for module in (torch.cuda, torch.cuda.random):
            setattr(module, name, lambda *_, answer=answer, **__: answer)
    torch.accelerator.current_accelerator = lambda *_, **__: RawDevice("cuda")
    torch.accelerator.device_count, torch.accelerator.is_available = torch.cuda.device_count, torch.cuda.is_available
    torch.accelerator.current_stream = torch.cuda.current_stream
    torch.cuda.current_device = torch.accelerator.current_device_index = lambda: thread.device
    torch.cuda.set_device = lambda device: setattr(thread, "device", _index(device))
    torch.cuda.is_current_stream_capturing = lambda: thread.graph is not None
    torch.device = _IsDevice("device", (), {"__module__": "torch"})
    torch.cuda.device, torch.cuda.CUDAGraph = _Current, Graph
    torch.cuda.Stream = torch.cuda.Event = torch.Event = _Idle


def _patch_autocast():
    """The operators run on the CPU, so its autocast has to stand in. It differs from CUDA's in `rms_norm`."""
    start, is_enabled, dtype, norm = (
        torch.autocast.__init__,
        torch.is_autocast_enabled,
        torch.get_autocast_dtype,
        F.rms_norm,
    )
    torch.autocast.__init__ = lambda self, device_type, *args, **kwargs: start(self, "cpu", *args, **kwargs)
    torch.is_autocast_enabled, torch.get_autocast_dtype = lambda *_: is_enabled("cpu"), lambda *_: dtype("cpu")

    def rms_norm(x, shape, weight=None, eps=None):
        return (
            norm(x.float(), shape, weight.float(), eps)
            if x.is_cuda and is_enabled("cpu")
            else norm(x, shape, weight, eps)
        )

    F.rms_norm = as_one_kernel(rms_norm)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, *leaves):
        ctx.function = function
        ctx.save_for_backward(*leaves)
        with setting(hidden=True):
            return function(*leaves).clone()

    @staticmethod
    def backward(ctx, grad):
        launch("a fused backward pass")
        leaves = [each.detach().requires_grad_() for each in ctx.saved_tensors]
        with setting(hidden=True), torch.enable_grad():
            return None, *torch.autograd.grad(ctx.function(*leaves), leaves, grad)


def as_one_kernel(function):
    """For what is one fused kernel on a GPU, and many operators here."""

    @functools.wraps(function)
    def fused(*args, **kwargs):
        devices = {gpu_of(each) for each in tensors_in(args, kwargs)}
        if devices == {HOST} or thread.hidden:
            return function(*args, **kwargs)
        if len(devices) > 1:
            raise RuntimeError(f"{function.__name__} expects all tensors on one device, and has them on {devices}.")
        launch(function.__name__)
        if thread.graph is not None:
            return thread.graph.record(function, args, kwargs, [])
        places = [place for place, each in enumerate(args) if isinstance(each, Tensor) and each.requires_grad]
        is_cast, dtype = torch.is_autocast_enabled(), torch.get_autocast_dtype()

        def of_leaves(*leaves):
            given = dict(enumerate(args)) | dict(zip(places, leaves, strict=True))
            with torch.autocast("cpu", dtype, is_cast):
                return function(*given.values(), **kwargs)

        return _Fused.apply(of_leaves, *(args[place] for place in places))

    return fused


def install(capability, devices):
    machine.capability = capability
    _patch_tensors()
    _patch_cuda(capability, devices)
    _patch_autocast()
    F.scaled_dot_product_attention = as_one_kernel(F.scaled_dot_product_attention)
    Rules().__enter__()
    # torch keeps its modes for each thread.
    run = threading.Thread._bootstrap_inner

    def run_with_rules(self):
        with Rules():
            run(self)

    threading.Thread._bootstrap_inner = run_with_rules
