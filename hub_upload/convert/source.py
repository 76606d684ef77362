"""The model to convert: a checkpoint or GGUF file of the family, or a LoRA adapter and its base."""

import shutil
from pathlib import Path

from huggingface_hub import snapshot_download
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME

from mla_moe.configuration import MlaMoeConfig
from mla_moe.configuration.gguf_header import find_gguf, is_gguf_path
from mla_moe.configuration.quantization import settings_of
from mla_moe.hub_upload.convert.adapter import Adapter, check_mergeable
from mla_moe.hub_upload.convert.gguf_source import GgufCheckpoint
from mla_moe.hub_upload.convert.merging import MergingReader
from mla_moe.loading import ModelSource
from mla_moe.modeling.checkpoint.reader import CheckpointReader
from mla_moe.modeling.checkpoint.shards import existing, shards_in
from mla_moe.modeling.quantization import FORMATS, format_of
from mla_moe.modeling.quantization.interface import WeightFormat
from mla_moe.tokenization.files import has_tokenizer, write_tokenizer

_COPIED = ("LICENSE*", "generation_config.json")


class Source(ModelSource):
    """`name` is a folder, a hub id or a GGUF file. Constructing this reads only configs."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        if self.is_adapter:
            check_mergeable(name, self.adapter_settings)
        self.is_family = isinstance(self.config, MlaMoeConfig)

    def open(self, target: WeightFormat | None = None) -> CheckpointReader:
        """The tensors, to be quantized to `target` if that is given. `config` then describes them, unquantized."""
        method, format = settings_of(self.config).get("quant_method"), format_of(self.config)
        if method and format is None:
            readable = " or ".join(kind.title for kind in FORMATS.values())
            raise ValueError(
                f"{self.base} is quantised with {method}. Only unquantised or {readable} weights can be converted."
            )
        if format and type(target) is type(format) and not self.is_adapter:
            raise ValueError(f"{self.name} is {format.title} already.")
        reader = self._open_base(target)
        if method:
            del self.config.quantization_config
        if not self.is_adapter:
            return reader
        file = existing(_local(self.name, ADAPTER_SAFE_WEIGHTS_NAME), ADAPTER_SAFE_WEIGHTS_NAME)
        return MergingReader(reader, Adapter(self.name, CheckpointReader(file), self.adapter_settings), self.config)

    def _open_base(self, target: WeightFormat | None) -> CheckpointReader:
        if header := find_gguf(self.base):
            return GgufCheckpoint(header, self.config, target)
        reader = CheckpointReader(shards_in(_local(self.base, "model*.safetensors", SAFE_WEIGHTS_INDEX_NAME)), target)
        reader.check_quantized(self.base)
        return reader

    def tokenizer_source(self) -> str | None:
        return next((name for name in (self.name, self.base) if has_tokenizer(name)), None)

    def other_files(self) -> dict[str, Path]:
        """The licences and the generation settings, by name. An adapter's own come before its base's."""
        folders = (_local(name, *_COPIED) for name in (self.base, self.name) if not is_gguf_path(name))
        files = (file for folder in folders for pattern in _COPIED for file in folder.glob(pattern))
        return {file.name: file for file in files if file.is_file()}

    def copy_other_files(self, folder: Path) -> None:
        """Those, and the tokenizer."""
        if tokenizer := self.tokenizer_source():
            write_tokenizer(tokenizer, folder)
        for name, file in self.other_files().items():
            shutil.copyfile(file, folder / name)


def _local(name: str, *patterns: str) -> Path:
    return Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=list(patterns)))
