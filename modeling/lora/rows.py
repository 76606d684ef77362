"""Tells the layers of a model that holds several adapters which one each row of the current pass has."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

from mla_moe.modeling.kernels.mixed_lora import RowAdapters

Result = TypeVar("Result")

_adapters = ContextVar[RowAdapters]("adapters")


def row_adapters() -> RowAdapters:
    return _adapters.get()


def names_row_adapters(run_layers: Callable[..., Result]) -> Callable[..., Result]:
    """Decorates the model's loop over layers. A cached row belongs to one adapter, so the numbers are the cache's."""

    @functools.wraps(run_layers)
    def run(model: Any, indices: range, batch: Any, *inputs: Any) -> Result:
        if not model.mixes_adapters:
            return run_layers(model, indices, batch, *inputs)
        token = _adapters.set(RowAdapters([row.adapter for row in batch.cache_view.rows]))
        try:
            return run_layers(model, indices, batch, *inputs)
        finally:
            _adapters.reset(token)

    return run
