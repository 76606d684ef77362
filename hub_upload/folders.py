"""Output folders that hold a whole model or none, and that are overwritten only on request."""

import filecmp
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from transformers.utils import ADAPTER_CONFIG_NAME

from mla_moe.configuration.ownership import CONFIG_FILES, WEIGHT_FILES, list_files_in_record, matching, our_files
from mla_moe.configuration.record import RECORD_FILE
from mla_moe.configuration.replacement import replacing
from mla_moe.configuration.settings import read_settings
from mla_moe.tokenization.files import TOKENIZER_FILES

STAGING_PREFIX = ".mla-moe-partial-"
# Left beside a new model, these files of an old one would be loaded with it or in its place.
MODEL_FILES = (*CONFIG_FILES, *WEIGHT_FILES, "generation_config.json")
# The others are not read where there is a tokenizer.json.
LOADED_TOKENIZER_FILES = tuple({*TOKENIZER_FILES} - {"vocab.json", "merges.txt", "tokenizer.model"})


def refuse_full_folder(folder: Path) -> None:
    if folder.exists() and any(not entry.name.startswith(STAGING_PREFIX) for entry in folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty. Choose another folder, or pass --overwrite.")


def _with_base_models(source: str) -> list[str]:
    """`source`, and if it is an adapter's folder, what that is loaded on."""
    chain = []
    while source and source not in chain:
        chain.append(source)
        source = read_settings(Path(source, ADAPTER_CONFIG_NAME)).get("base_model_name_or_path") or ""
    return chain


def protect_input(output: Path, source: str | Path | None, role: str, also_written: tuple[str, ...] = ()) -> None:
    """Refuse an output folder where writing would change `source`: a file, a folder, or an adapter with its base.

    `also_written` has patterns for what the command writes there besides a model.
    """
    output = output.resolve()
    written = _in_the_way(output) | our_files(output) | matching(output, also_written)
    for depth, name in enumerate(_with_base_models(str(source or ""))):
        path = Path(name).resolve()
        # A folder's files may be links into the output.
        read = {path, *path.parents, *(file.resolve() for file in path.glob("*"))}
        if path.exists() and (path == output or read & written):
            what = f"the base model of {source}" if depth else role
            raise ValueError(f"{output} {'is' if path == output else 'holds'} {what}. Choose another folder.")


def _in_the_way(folder: Path) -> set[Path]:
    return matching(folder, (*MODEL_FILES, *LOADED_TOKENIZER_FILES, RECORD_FILE))


@contextmanager
def model_folder(folder: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a place to write. Its files move into `folder` only if the block succeeds.

    Of the folder's old files, ours are deleted, others in the new model's way are set aside, and the rest stay.
    """
    if not overwrite:
        refuse_full_folder(folder)
    existed = folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=folder) as staging:
            yield Path(staging)
            _move_in(Path(staging), folder)
    finally:
        if not existed and not any(folder.iterdir()):
            folder.rmdir()


@contextmanager
def model_file(file: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a place to write a model that is one file. That becomes `file` only if the block succeeds."""
    if file.is_dir():
        raise IsADirectoryError(f"{file} is a folder. Choose another name for the file.")
    if os.path.lexists(file) and not overwrite:
        raise FileExistsError(f"{file} exists. Choose another name, or pass --overwrite.")
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=file.parent) as staging:
        yield (partial := Path(staging, "partial"))
        partial.replace(file)


def _move_in(staging: Path, folder: Path) -> None:
    list_files_in_record(staging)
    staged = {folder / file.relative_to(staging): file for file in staging.rglob("*") if file.is_file()}
    ours = our_files(folder)
    ours |= {place for place, file in staged.items() if place.is_file() and filecmp.cmp(place, file, shallow=False)}
    models = {folder, *(place.parent for place in staged if place.name in CONFIG_FILES)}
    cleared = ours.union(staged, *map(_in_the_way, models))
    # The config goes first and comes last: without it, nothing opens the folder.
    with replacing(folder, sorted(cleared, key=lambda path: path.name not in CONFIG_FILES), ours):
        for place in sorted(staged, key=lambda path: path.name in CONFIG_FILES):
            place.parent.mkdir(parents=True, exist_ok=True)
            staged[place].replace(place)
    for emptied in {file.parent for file in ours} - {folder}:
        with suppress(OSError):
            emptied.rmdir()
