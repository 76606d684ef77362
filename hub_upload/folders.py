"""Output folders that hold a whole model or none, and that are overwritten only on request."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mla_moe.configuration.record import RECORD_FILE
from mla_moe.tokenization.files import TOKENIZER_FILES

_STAGING_PREFIX = ".mla-moe-partial-"
_CONFIGS = ("config.json", "adapter_config.json")
# Left beside a new model, these files of an old one would be loaded with it or in its place.
MODEL_FILES = (
    *_CONFIGS,
    "generation_config.json",
    "model*.safetensors",
    "model.safetensors.index.json",
    "pytorch_model*.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
    "modeling_mla_moe*.py",
)


def refuse_full_folder(folder: Path) -> None:
    if folder.exists() and any(not entry.name.startswith(_STAGING_PREFIX) for entry in folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty. Choose another folder, or pass --overwrite.")


@contextmanager
def model_folder(folder: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a place to write. Its files move into `folder` only if the block succeeds.

    Overwriting replaces the old model's files, and leaves the folder's other files alone.
    """
    if not overwrite:
        refuse_full_folder(folder)
    existed = folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=folder) as staging:
            yield Path(staging)
            # The config goes first and comes last: without it, nothing opens the folder.
            for pattern in (*MODEL_FILES, *TOKENIZER_FILES, RECORD_FILE):
                for old in folder.glob(pattern):
                    old.unlink()
            for new in sorted(filter(Path.is_file, Path(staging).rglob("*")), key=lambda path: path.name in _CONFIGS):
                (place := folder / new.relative_to(staging)).parent.mkdir(parents=True, exist_ok=True)
                new.replace(place)
    finally:
        if not existed and not any(folder.iterdir()):
            folder.rmdir()
