"""The server's settings, which have the names of the command's flags.

`--help` reads this file, so it and its package import only the standard library.
"""

import math
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Settings:
    """The arguments of `mla-moe serve`. Its `--help` and docs/serving.md describe each."""

    model: str
    name: str | None = None
    dtype: str = "auto"
    host: str = "127.0.0.1"
    port: int = 8000
    cache_gib: float | None = None
    max_context: int | None = None
    max_batch: int = 64
    max_requests: int = 512
    max_body_mib: int = 4
    chunk: int = 1024
    use_mtp: bool | None = None
    prefill_only: bool = False
    prefill_url: list[str] = field(default_factory=list)
    ranks: int | None = None
    dispatch_delay: float = 0.0
    layout: dict[str, Any] = field(default_factory=dict)  # fields of a `Layout`
    adapter: list[tuple[str, str]] = field(default_factory=list)  # each one's name, and its folder or hub id

    def __post_init__(self) -> None:
        if not 0 <= self.port < 2**16:
            raise ValueError(f"--port must be from 0 to 65535, not {self.port}.")
        if self.cache_gib is not None and not 0 < self.cache_gib < math.inf:
            raise ValueError(f"--cache-gib must be a positive number, not {self.cache_gib}.")
        if self.prefill_only and self.prefill_url:
            raise ValueError("A worker is either --prefill-only or has a --prefill-url, not both.")
        if repeated := [name for name in self.model_names if self.model_names.count(name) > 1]:
            raise ValueError(f"The model and each --adapter need names of their own, and {repeated[0]} comes twice.")
        if self.adapter and (self.layout or (self.ranks or 1) > 1):
            raise ValueError(
                "--adapter needs a worker of one process. On several ranks, serve one adapter as the model."
            )

    @property
    def model_names(self) -> list[str]:
        """What requests may name. An adapter's place here is its number."""
        return [self.name or self.model, *(name for name, _ in self.adapter)]
