"""The paper's recomputation (§3.2.3): backward redoes attention's norms and projections, and saves none of them."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from mla_moe.modeling.compat.torch_internals import CPU_FLASH_ATTENTION
from mla_moe.modeling.kernels.backends import is_tracing

Output = TypeVar("Output")

# On a CPU, attention itself is too dear to redo. On a GPU it costs less than watching every op for it would.
_KEPT = [CPU_FLASH_ATTENTION]
LEAST_CPU_VALUES = 2**18  # with a smaller input, it would save some megabytes a layer, and cost a tenth of the step


def recomputed(function: Callable[[Tensor], Output], x: Tensor) -> Output:
    if is_tracing():  # the compiler makes its own choice of what to save
        return function(x)
    options: dict[str, Any] = {}
    if x.is_cpu:
        if x.numel() < LEAST_CPU_VALUES:
            return function(x)
        options["context_fn"] = functools.partial(create_selective_checkpoint_contexts, _KEPT)
    return checkpoint(function, x, use_reentrant=False, **options)
