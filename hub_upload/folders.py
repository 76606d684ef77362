"""Output folders that hold a whole model or none, and that are overwritten only on request."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_STAGING_PREFIX = ".mla-moe-partial-"
# Left beside a new model, these files of an old one would be loaded with it or in its place.
_OLD_MODEL_FILES = (
    "config.json",
    "adapter_config.json",
    "generation_config.json",
    "model*.safetensors",
    "model.safetensors.index.json",
    "added_tokens.json",
    "chat_template.jinja",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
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
            for pattern in _OLD_MODEL_FILES:
                for old in folder.glob(pattern):
                    old.unlink()
            for new in sorted(Path(staging).iterdir(), key=lambda path: path.name in _OLD_MODEL_FILES[:2]):
                new.replace(folder / new.name)
    finally:
        if not existed and not any(folder.iterdir()):
            folder.rmdir()
