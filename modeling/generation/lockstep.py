"""Where a parallelized model's ranks agree on each pass, so that their collectives match."""

import functools
from collections.abc import Callable
from typing import Any


def in_lockstep(method: Callable[..., Any]) -> Callable[..., Any]:
    """While the model has a `lockstep`, its method of the same name gets this one, and decides when it runs."""

    @functools.wraps(method)
    def run(model: Any, *args: Any, **kwargs: Any) -> Any:
        if model.lockstep is None:
            return method(model, *args, **kwargs)
        return getattr(model.lockstep, method.__name__)(functools.partial(method, model), *args, **kwargs)

    return run
