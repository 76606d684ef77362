"""What a conversion has finished so far, kept in its output folder so that it goes on after a kill."""

import hashlib
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from mla_moe.hub_upload.folders import STAGING_PREFIX


class Progress:
    """`identity` is all that the work depends on. What another conversion left in the folder is deleted."""

    def __init__(self, output: Path, identity: object) -> None:
        self.folder = output / f"{STAGING_PREFIX}fit-{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}"
        for other in set(output.glob(f"{STAGING_PREFIX}fit-*")) - {self.folder}:
            shutil.rmtree(other)
        self.folder.mkdir(parents=True, exist_ok=True)

    def save(self, name: str, value: Any) -> None:
        torch.save(value, partial := self.folder / "partial")
        partial.replace(self.folder / name)

    def load(self, name: str, default: Callable[[], Any] | None = None) -> Any:
        """On the CPU. `default` makes the value if none was saved, and then it is."""
        if default and not (self.folder / name).exists():
            self.save(name, default())
        return torch.load(self.folder / name, "cpu")

    def delete(self) -> None:
        shutil.rmtree(self.folder)
