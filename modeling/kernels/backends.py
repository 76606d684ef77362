"""Chooses, call by call, between an op's kernel and its torch reference.

A kernel reads the weights where they lie and keeps no copy, so it always sees the model as it is. It returns None for
an input that it cannot take or would be slower on.
"""

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.util import find_spec
from types import ModuleType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from mla_moe.modeling.compat.torch_internals import is_in_func_transform

logger = logging.getLogger(__name__)

Op = TypeVar("Op", bound=Callable[..., Any])

# The GPU's features, and whether "auto" uses each. Set one once `make test-gpu` has passed with it on a real GPU.
ON_BY_DEFAULT = {
    "decoding": True,
    "paged decoding": False,
    "quantized decoding": False,
    "fused experts": False,
    "FP8 products": False,
}
# The ops whose GPU kernels also run with gradients on, and the feature of each.
_WITH_BACKWARD = {"adapted_experts": "fused experts", "fp8_experts": "FP8 products", "fp8_linear": "FP8 products"}
_WITH_QUANTIZED_WEIGHTS = ("linear", "swiglu", "routed_experts")
BACKENDS = ("auto", "torch", "cuda")
_backend = ContextVar("backend", default="auto")
_will_be_recomputed = ContextVar("will_be_recomputed", default=False)


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Within the block, run ops on the best proven kernel (`"auto"`), or on their references (`"torch"`).

    `"cuda"` adds the GPU's features that are not on by default. Keep a backward pass in the block of its forward pass.
    """
    if name not in BACKENDS:
        raise ValueError(f"Unknown back end {name!r}: choose from {', '.join(BACKENDS)}.")
    if name == "cuda" and (obstacle := _gpu_obstacle(torch.cuda.current_device() if torch.cuda.is_available() else -1)):
        raise RuntimeError(f"The back end 'cuda' cannot run here: {obstacle}.")
    token = _backend.set(name)
    try:
        # On a thread of its own, backward would miss this choice, and recompute with other kernels.
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        _backend.reset(token)


@contextmanager
def as_with_gradients() -> Iterator[None]:
    """Within the block, ops choose their kernels as if gradients were on.

    Reentrant checkpointing runs a layer first without gradients and then with them. Had the two passes rounded
    differently, near-ties would have gone to other experts.
    """
    token = _will_be_recomputed.set(True)
    try:
        yield
    finally:
        _will_be_recomputed.reset(token)


def is_tracing() -> bool:
    """Whether torch is compiling, exporting, tracing or in `torch.func`. It can then see into no kernel."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or is_in_func_transform()


@functools.cache
def _cpu_kernels() -> ModuleType | None:
    # On first use, since importing Numba takes a while. As a hub's remote code, the model may have to do without it.
    try:
        import numba  # noqa: F401
    except ImportError as error:
        logger.warning("mla-moe is running without its CPU kernels, and so more slowly: %s", error)
        return None
    from mla_moe.modeling.kernels import cpu

    return cpu


@functools.cache
def _cuda_kernels() -> ModuleType:
    from mla_moe.modeling.kernels import cuda

    return cuda


@functools.cache
def _capability(device: int) -> tuple[int, int]:
    return (0, 0) if torch.version.hip else torch.cuda.get_device_capability(device)


def capability(x: Tensor) -> tuple[int, int]:
    """The compute capability of the NVIDIA GPU that `x` is on. Anywhere else it is (0, 0)."""
    return _capability(x.get_device()) if x.is_cuda else (0, 0)


@functools.cache
def _gpu_obstacle(device: int) -> str | None:
    if torch.version.hip or not torch.cuda.is_available():
        return "torch finds no NVIDIA GPU"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return f"it needs a GPU from Ampere on, not a {torch.cuda.get_device_name(device)}"
    if not find_spec("triton"):
        return "it needs Triton, which comes with mla-moe's [gpu] extra"
    try:  # Triton builds its launchers with a C compiler and Python's headers, which slim images lack
        with torch.cuda.device(device):
            ones = torch.ones(8, device=torch.device("cuda", device))
            _cuda_kernels().rms_norm(ones, ones, 1.0)
    except Exception as error:
        return f"Triton cannot run a kernel ({type(error).__name__}: {error})"
    return None


@functools.cache
def _has_gpu_kernels(device: int) -> bool:
    if obstacle := _gpu_obstacle(device):
        logger.warning("mla-moe is running without its GPU kernels, and so more slowly: %s.", obstacle)
    return not obstacle


def _is_on_gpu(x: Tensor) -> bool:
    return x.is_cuda and _has_gpu_kernels(x.get_device())


def allows_kernels() -> bool:
    return not is_tracing() and _backend.get() != "torch"


def gpu_kernels(x: Tensor, feature: str) -> ModuleType | None:
    """The GPU's kernels, if `x` is there and this feature of theirs is in use."""
    if allows_kernels() and _is_on_gpu(x) and (ON_BY_DEFAULT[feature] or _backend.get() == "cuda"):
        return _cuda_kernels()
    return None


def cpu_kernels(x: Tensor) -> ModuleType | None:
    """The CPU's kernels, if `x` is there and they are in use."""
    return _cpu_kernels() if x.is_cpu and allows_kernels() else None


def kernels_for(x: Tensor) -> ModuleType | None:
    """The kernels that have no backward pass."""
    if torch.is_grad_enabled() or not allows_kernels() or _will_be_recomputed.get():
        return None
    if _is_on_gpu(x):
        return gpu_kernels(x, "decoding")
    return _cpu_kernels() if x.is_cpu else None


def _allows_weights(x: Tensor, *operands: Any) -> bool:
    are_plain = all(each is None or isinstance(each, Tensor) for each in operands)
    return are_plain or gpu_kernels(x, "quantized decoding") is not None


def accelerated(reference: Op) -> Op:
    """Run the kernel that has the reference's name, for the device of the first argument, where it applies."""
    name = reference.__name__
    feature = _WITH_BACKWARD.get(name)

    @functools.wraps(reference)
    def op(*args: Any) -> Any:
        x = args[0]
        kernels = gpu_kernels(x, feature) if feature and allows_kernels() and _is_on_gpu(x) else kernels_for(x)
        kernel = getattr(kernels, name, None)
        if kernel is None or (name in _WITH_QUANTIZED_WEIGHTS and _is_on_gpu(x) and not _allows_weights(*args)):
            return reference(*args)
        if x.is_cuda and x.get_device() != torch.cuda.current_device():  # Triton launches on the current device
            with torch.cuda.device(x.device):
                return op(*args)
        return reference(*args) if (result := kernel(*args)) is None else result

    return cast(Op, op)


def accelerated_dequantize(reference: Op) -> Op:
    """The same, for a format's `dequantize` method."""

    @functools.wraps(reference)
    def dequantize(weight: Any, dtype: torch.dtype) -> Tensor:
        kernels = cpu_kernels(weight.tensors[0])
        return reference(weight, dtype) if not kernels or (out := kernels.dequantize(weight, dtype)) is None else out

    return cast(Op, dequantize)
