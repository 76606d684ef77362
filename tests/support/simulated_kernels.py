"""Our GPU kernels on `simulated_cuda`. Each launcher runs and decides for itself, and its reference gives the values.

The kernels' own arithmetic is tested apart, in Triton's interpreter.
"""

import dataclasses
import functools

import flash
import simulated_cuda as cuda
import torch
from simulated_torch import as_one_kernel
from torch.nn.attention import varlen


def _launch(kernel, *args, **_):
    """Stands in for `kernel[grid](...)`."""
    devices = {cuda.gpu_of(each) for each in cuda.tensors_in(args)}
    if devices != {cuda.thread.device}:
        raise RuntimeError(f"Triton launches on device {cuda.thread.device}, and the tensors are on {devices}.")
    cuda.launch(f"triton {kernel.fn.__name__}")


def _with_reference_values(launcher, op):
    from mla_moe import use_backend
    from mla_moe.modeling.kernels.metadata import AttentionMetadata

    def reference(*args):
        # A kernel reads the metadata's tensors, and nothing that was worked out from them before.
        args = [dataclasses.replace(x, _mask=None, _keys=None) if isinstance(x, AttentionMetadata) else x for x in args]
        with use_backend("torch"), torch._C.DisableTorchFunction():
            return op(*args)

    @functools.wraps(launcher)
    def kernel(*args):
        if (graph := cuda.thread.graph) is not None:
            with cuda.setting(graph=None, hidden=True):
                if launcher(*args) is None:
                    return None
            return graph.record(reference, args, {}, args[:1] if launcher.__name__ == "store" else [])
        if launcher(*args) is None:
            return None
        with cuda.setting(hidden=True):
            return reference(*args)

    return kernel


def install():
    from triton.runtime.jit import KernelInterface
    from trl.kernels import chunked_logprob
    from trl.trainer import utils

    from mla_moe.modeling import kernels
    from mla_moe.modeling.kernels import cuda as launchers

    KernelInterface.__getitem__ = lambda kernel, _: functools.partial(_launch, kernel)
    for name in {*launchers.__all__} & {*kernels.__all__}:
        setattr(launchers, name, _with_reference_values(getattr(launchers, name), getattr(kernels, name)))
    varlen.varlen_attn = as_one_kernel(flash.varlen_attn)
    utils._use_triton = chunked_logprob._use_triton = lambda _: False
