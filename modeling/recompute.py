"""The paper's recomputation (§3.2.3): backward redoes attention's norms and projections, and saves none of them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

# On a CPU, attention itself is too dear to redo. On a GPU it costs less than watching every op for it would.
_KEPT = [torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default]
LEAST_CPU_VALUES = 2**18  # with a smaller input, it would save some megabytes a layer, and cost a tenth of the step


def recomputed(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    options: dict[str, Any] = {}
    if x.is_cpu:
        if x.numel() < LEAST_CPU_VALUES:
            return function(x)
        options["context_fn"] = functools.partial(create_selective_checkpoint_contexts, _KEPT)
    return checkpoint(function, x, use_reentrant=False, **options)
