"""A checkpoint with a LoRA adapter merged in, one tensor at a time, so that every output format can be written."""

import torch
from torch import Tensor

from mla_moe.configuration import MlaMoeConfig
from mla_moe.hub_upload.convert.adapter import Adapter, Change
from mla_moe.modeling.checkpoint.layout import MTP_COPIES
from mla_moe.modeling.checkpoint.reader import CheckpointReader
from mla_moe.modeling.quantization import split_suffix

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"


def shared_by_mtp(reader: CheckpointReader, config: MlaMoeConfig) -> dict[str, str]:
    """The MTP layers' stored embeddings and heads for which a model uses its own, each with the name of that."""
    shared = {}
    for depth in range(config.num_nextn_predict_layers):
        for name, original in MTP_COPIES.items():
            copy = f"layers.{config.num_hidden_layers + depth}.{name}"
            stored = original if original in reader.slices else EMBEDDING  # the head is tied to that
            if copy in reader.slices and (
                reader.shape(copy) != reader.shape(stored) or torch.equal(reader.tensor(copy), reader.tensor(stored))
            ):
                shared[copy] = original
    return shared


class MergingReader(CheckpointReader):
    """It seems to hold the merged model unquantized. `config` is changed to describe that model."""

    def __init__(self, base: CheckpointReader, adapter: Adapter, config: MlaMoeConfig) -> None:
        super().__init__([], base.format)
        self._base, self._adapter = base, adapter
        self._replaced, self._changes = adapter.replacements(), dict[str, Change]()
        self.slices = {name: each for name, each in base.slices.items() if not split_suffix(name)[1]}
        self.full_names = {name: base.full_names[name] for name in self.slices}

        changes = list(adapter.changes(config, self.slices))
        adapted = {*self._replaced, *(name for name, _, _ in changes)}
        self._copies = shared_by_mtp(base, config) if adapted & {EMBEDDING, HEAD} else {}
        if config.tie_word_embeddings and adapted & {EMBEDDING, HEAD}:  # PEFT adapts the two separately
            config.tie_word_embeddings = False
            self.slices[HEAD], self.full_names[HEAD] = self.slices[EMBEDDING], HEAD
        if unknown := sorted(adapted - self.slices.keys()):
            raise ValueError(f"{adapter.name} changes {unknown[0]}, which its base model's files do not hold.")
        for name in self._replaced.keys() - {EMBEDDING, HEAD}:
            self._check_shape(name, self.shape(name), base.plain_shape(name))
        for name, shape, change in changes:
            self._check_shape(name, shape, self.shape(name))
            self._changes[name] = change
        if adapted & {EMBEDDING, HEAD}:  # training may have added tokens
            config.vocab_size = self.shape(EMBEDDING)[0]
            for name in (EMBEDDING, HEAD):
                self._check_shape(name, self.shape(name), (config.vocab_size, config.hidden_size))

    def _check_shape(self, name: str, shape: tuple[int, ...], wanted: tuple[int, ...]) -> None:
        if shape != wanted:
            raise ValueError(f"{self._adapter.name} is for a {name} of shape {shape}, and its base needs {wanted}.")

    def _stored(self, name: str) -> tuple[CheckpointReader, str]:
        """Where a tensor is before any factors are added."""
        if name in self._replaced:
            return self._adapter.file, self._replaced[name]
        return self._base, name if name in self._base.slices else EMBEDDING

    def shape(self, name: str) -> tuple[int, ...]:
        reader, key = self._stored(self._copies.get(name, name))
        return reader.plain_shape(key)

    def stored_format(self, name: str) -> None:
        return None

    def tensor(self, name: str) -> Tensor:
        """In the base's dtype, or bf16 if that is quantized. But rounding a router would change its choices."""
        reader, key = self._stored(name := self._copies.get(name, name))
        if name in self._changes and name.endswith("mlp.gate.weight"):
            return self.read(name, torch.float32)
        stored = reader.read(key, torch.bfloat16) if reader.stored_format(key) else reader.tensor(key)
        return self.read(name, stored.dtype) if name in self._changes else stored

    def read(self, name: str, dtype: torch.dtype) -> Tensor:
        name = self._copies.get(name, name)
        reader, key = self._stored(name)
        tensor = reader.read(key, torch.float32)
        if name in self._changes and not (tensor := self._changes[name](tensor)).isfinite().all():
            raise ValueError(f"Merging {self._adapter.name} gives {name} a value that is not finite.")
        return tensor.to(dtype)
