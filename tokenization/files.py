"""A model's tokenizer as files that stock transformers opens with no remote code."""

import tempfile
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from mla_moe.configuration.gguf_header import find_gguf
from mla_moe.configuration.settings import encode_settings, read_settings
from mla_moe.tokenization.from_gguf import tokenizer_of
from mla_moe.tokenization.ranks import TIKTOKEN_FILE, convert_tiktoken

TOKENIZER_CONFIG = "tokenizer_config.json"
_TOKENIZER = "tokenizer.json"
TOKENIZER_FILES = (
    _TOKENIZER,
    TOKENIZER_CONFIG,
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "merges.txt",
    "vocab.json",
    "tokenizer.model",
)


def load_tokenizer(source: str | Path, **hub_options: Any) -> PreTrainedTokenizerBase:
    """As `AutoTokenizer`, but it reads tiktoken vocabularies without their code, and heeds `add_bos_token`."""
    if header := find_gguf(source):
        return tokenizer_of(header)
    folder = _local_folder(source, **hub_options)
    if not has_tokenizer(folder):
        raise FileNotFoundError(f"{source} has no tokenizer: no {_TOKENIZER} and no {TOKENIZER_CONFIG}.")
    config = read_settings(folder / TOKENIZER_CONFIG)
    if _needs_code(folder, config):
        with tempfile.TemporaryDirectory() as scratch:
            write_tokenizer(folder, Path(scratch))
            tokenizer = AutoTokenizer.from_pretrained(scratch, trust_remote_code=False)
        tokenizer.name_or_path = str(source)
    else:
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False, **hub_options)
    # transformers 5 drops this setting wherever there is a tokenizer.json, and DeepSeek's declare it only here.
    if config.get("add_bos_token") and tokenizer.encode("")[:1] != [tokenizer.bos_token_id]:
        tokenizer.add_bos_token = True
    return tokenizer


def has_tokenizer(source: str | Path, **hub_options: Any) -> bool:
    if header := find_gguf(source):
        return "tokenizer.ggml.tokens" in header.metadata
    folder = _local_folder(source, **hub_options)
    return any(any(folder.glob(name)) for name in (*TOKENIZER_FILES, TIKTOKEN_FILE))


def write_tokenizer(source: str | Path, folder: Path) -> None:
    """Give `folder` the tokenizer of `source`, a folder, a hub id or a GGUF file, if that has one."""
    if header := find_gguf(source):
        tokenizer_of(header).save_pretrained(folder)
        return
    for name, content in tokenizer_files(_local_folder(source)).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def tokenizer_files(folder: Path) -> dict[str, bytes]:
    """The files by name. A tiktoken vocabulary becomes a `tokenizer.json`, and the config names no remote code."""
    paths = (path for pattern in TOKENIZER_FILES for path in folder.glob(pattern))
    files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    config = read_settings(folder / TOKENIZER_CONFIG)
    if not _needs_code(folder, config):
        return files
    if _TOKENIZER not in files:
        if not (folder / TIKTOKEN_FILE).is_file():
            raise ValueError(f"The tokenizer of {folder} is remote code, with no {_TOKENIZER} or {TIKTOKEN_FILE}.")
        files[_TOKENIZER] = convert_tiktoken(folder, config).to_str().encode()
    config.pop("auto_map", None)
    return files | {TOKENIZER_CONFIG: encode_settings(config | {"tokenizer_class": "PreTrainedTokenizerFast"})}


def _needs_code(folder: Path, config: dict[str, Any]) -> bool:
    return "auto_map" in config or (folder / TIKTOKEN_FILE).is_file()


def _local_folder(source: str | Path, **hub_options: Any) -> Path:
    if Path(source).is_dir():
        return Path(source)
    wanted = [*TOKENIZER_FILES, TIKTOKEN_FILE, "tokenization*.py"]
    return Path(snapshot_download(str(source), allow_patterns=wanted, **hub_options))
