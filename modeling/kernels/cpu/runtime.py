"""Compiling and launching the kernels: the disk cache, threads, and which tensors a kernel may be given.

Tensors reach a kernel as addresses, which costs a tenth of making NumPy views. So a launcher checks every shape.
"""

import hashlib
import logging
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from numba.core import event
from torch import Tensor, nn

logger = logging.getLogger(__name__)

# A value of the type that a kernel reads each dtype as. NumPy has no bf16, so that is read as its bits.
STORAGE = {torch.float32: np.float32(0), torch.bfloat16: np.uint16(0)}

# Infinities and NaNs keep their meaning.
_FAST_MATH = {"reassoc", "contract", "nsz", "arcp"}
_NO_AUTOMATIC_LOOPS = dict.fromkeys(
    ("comprehension", "reduction", "inplace_binop", "setitem", "numpy", "stencil", "fusion"), False
)
# Numba's cache notices a change only in a function's own file, not in what it calls.
_SOURCE_DIGEST = hashlib.sha256(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    + bytes(numba.config.BOUNDSCHECK or 0)
).hexdigest()[:12]


def helper(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call."""
    return numba.njit(
        function, fastmath=_FAST_MATH, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True
    )


def threaded_helper(function: Callable[..., Any]) -> Any:
    """Compile a helper whose `prange` loops, and nothing else, run on threads."""
    return numba.njit(function, parallel=dict(_NO_AUTOMATIC_LOOPS), error_model="numpy", no_cfunc_wrapper=True)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile an entry point on first use, and keep it on disk."""
    function.__qualname__ += f"_{_SOURCE_DIGEST}"
    return numba.njit(function, cache=True, fastmath=_FAST_MATH, error_model="numpy", no_cfunc_wrapper=True)


class _CompilationNotice(event.Listener):
    shown = False

    def on_start(self, started: Any) -> None:
        if not self.shown and started.data["dispatcher"].py_func.__module__.startswith(__package__):
            self.shown = True
            logger.warning(
                "mla-moe is compiling its CPU kernels. This takes some seconds, once: they are kept on disk."
            )

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _CompilationNotice())


class _Threads(threading.local):
    requested = 0


_threads = _Threads()
# Numba's fallback thread pool aborts the process if two Python threads enter it.
_pool = threading.Lock()
_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    # OpenMP's threads do not survive a fork, so a child takes the references.
    os.register_at_fork(after_in_child=_note_fork)


def launch(compiled: Any, *args: Any) -> None:
    """Call a threaded kernel, with torch's thread count as its last argument."""
    threads = torch.get_num_threads()
    with _pool:
        if threads != _threads.requested:
            numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
            torch.set_num_threads(threads)  # Numba resets it when it starts the OpenMP pool that the two share
            _threads.requested = threads
        compiled(*args, threads)


def readable(dtype: torch.dtype, *tensors: Tensor) -> bool:
    """Whether each tensor is plain, contiguous CPU memory of this dtype."""
    for tensor in tensors:
        kind = type(tensor)
        if not (
            (kind is Tensor or kind is nn.Parameter)
            and tensor.dtype is dtype
            and tensor.is_cpu
            and tensor.is_contiguous()
        ):
            return False
    return not _forked
