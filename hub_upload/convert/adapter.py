"""A PEFT LoRA file, read as what it does to each tensor of a checkpoint in the released layout."""

import math
import re
from collections.abc import Callable, Container, Iterator
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from mla_moe.configuration import MlaMoeConfig
from mla_moe.modeling.checkpoint.layout import STACKS
from mla_moe.modeling.checkpoint.reader import CheckpointReader, missing_tensors_error
from mla_moe.modeling.lora.factors import INITS_THAT_READ_NO_WEIGHT
from mla_moe.modeling.parallel.adapter_files import PEFT_PREFIX

# With any of these, an adapter is more than a product added to each weight.
_VARIANTS = (
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "lora_bias"),
    *("monteclora_config", "trainable_token_indices", "use_bdlora", "use_qalora"),
)
_USE_PEFT = "Load it with PEFT, and call merge_and_unload()."
_FACTOR = re.compile(r"(.*)\.lora_(?:[AB]\.weight|embedding_[AB]|magnitude_vector)")

Change = Callable[[Tensor], Tensor]  # from a weight to the adapted one, in fp32


def check_mergeable(name: str, settings: dict[str, Any]) -> None:
    """`settings` is the content of the adapter's config."""
    if settings.get("peft_type") != "LORA":
        raise ValueError(f"{name} is an adapter of the type {settings.get('peft_type')}, not LoRA. {_USE_PEFT}")
    refused = [field for field in _VARIANTS if settings.get(field)]
    if settings.get("init_lora_weights", True) not in INITS_THAT_READ_NO_WEIGHT:  # the others change the base too
        refused.append("init_lora_weights")
    if settings.get("task_type") not in (None, "CAUSAL_LM"):
        refused.append("task_type")
    if refused:
        raise ValueError(f"{name} has {refused[0]}={settings[refused[0]]!r}, which convert cannot merge. {_USE_PEFT}")


class Adapter:
    """Names are a checkpoint's, without the `model.` prefix. Only the factors that are in use are in memory."""

    def __init__(self, name: str, file: CheckpointReader, settings: dict[str, Any]) -> None:
        self.name, self.file, self.settings = name, file, settings
        # A layer's two stacks serve one expert after another.
        self._read = lru_cache(2)(self._read_factors)

    def replacements(self) -> dict[str, str]:
        """The file's key for each tensor that it holds whole, as it does those of `modules_to_save`."""
        # Of a resized embedding that is also in `modules_to_save`, PEFT writes the wrapper's two copies as well.
        whole = (key for key in self.file.slices if not re.search(r"\.(modules_to_save|original_module)\.", key))
        return {_checkpoint_name(key): key for key in whole if not _FACTOR.fullmatch(key)}

    def changes(self, config: MlaMoeConfig, stored: Container[str]) -> Iterator[tuple[str, tuple[int, ...], Change]]:
        """Each adapted matrix's name and shape, and what is done to it. `stored` has the names in the base's files."""
        for layer in dict.fromkeys(match[1] for key in self.file.slices if (match := _FACTOR.fullmatch(key))):
            module = _checkpoint_name(layer)
            if f"{layer}.lora_embedding_A" in self.file.slices:
                (_, words), (width, _) = self._shapes(layer, "lora_embedding_A", "lora_embedding_B")
                yield f"{module}.weight", (words, width), partial(self._adapt_embedding, layer)
                continue
            (_, inputs), (outputs, _) = self._shapes(layer, "lora_A.weight", "lora_B.weight")
            if not module.endswith(".experts"):
                yield f"{module}.weight", (outputs, inputs), partial(self._adapt_linear, layer)
                continue
            # The keys do not say which stack a wrapper is for.
            is_gate_up = (outputs, inputs) == (2 * config.moe_intermediate_size, config.hidden_size)
            stack, experts = "gate_up_proj" if is_gate_up else "down_proj", config.n_routed_experts
            if f"{module}.{stack}" in stored:
                yield f"{module}.{stack}", (experts, outputs, inputs), partial(self._adapt_stack, layer, stack)
                continue
            for expert in range(experts):
                for part, projection in enumerate(STACKS[stack]):
                    shape = (outputs // len(STACKS[stack]), inputs)
                    change = partial(self._adapt_expert, layer, stack, experts, expert, part)
                    yield f"{module}.{expert}.{projection}.weight", shape, change

    def _shapes(self, layer: str, *factors: str) -> list[tuple[int, ...]]:
        keys = [f"{layer}.{factor}" for factor in factors]
        if absent := [key for key in keys if key not in self.file.slices]:
            raise missing_tensors_error(self.name, absent)
        a, b = shapes = [self.file.shape(key) for key in keys]
        if not (len(a) == len(b) == 2 and a[0] == b[1] > 0):
            raise ValueError(f"The factors of {layer} in {self.name} have the shapes {a} and {b}, which do not fit.")
        return shapes

    def _read_factors(self, layer: str, *factors: str) -> list[Tensor]:
        return [self.file.read(f"{layer}.{factor}", torch.float32) for factor in factors]

    def _scale(self, layer: str, rank: int, parameter: str = "") -> float:
        """PEFT matches its patterns against a module's name, or a parameter's if that is what it targets."""
        target = layer.removeprefix(PEFT_PREFIX).replace(".base_layer", "") + (parameter and f".{parameter}")
        patterns = (self.settings.get("alpha_pattern") or {}).items()
        matching = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", target))
        alpha = next(matching, self.settings["lora_alpha"])
        return alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)

    def _adapt_linear(self, layer: str, weight: Tensor) -> Tensor:
        a, b = self._read(layer, "lora_A.weight", "lora_B.weight")
        weight = weight.addmm(b, a, alpha=self._scale(layer, len(a), "weight" if layer.endswith("mlp.gate") else ""))
        return self._with_magnitudes(layer, weight)

    def _adapt_embedding(self, layer: str, weight: Tensor) -> Tensor:
        a, b = self._read(layer, "lora_embedding_A", "lora_embedding_B")
        return self._with_magnitudes(layer, weight.T.addmm(b, a, alpha=self._scale(layer, len(a)))).T.contiguous()

    def _with_magnitudes(self, layer: str, weight: Tensor) -> Tensor:
        """DoRA learns the length of each output's row."""
        if not self.settings.get("use_dora"):
            return weight
        if (key := f"{layer}.lora_magnitude_vector") not in self.file.slices:
            raise missing_tensors_error(self.name, [key])
        return weight * (self.file.read(key, torch.float32) / weight.norm(dim=1))[:, None]

    def _adapt_stack(self, layer: str, stack: str, weights: Tensor) -> Tensor:
        for expert, matrix in enumerate(weights):
            for part, weight in enumerate(matrix.chunk(len(STACKS[stack]))):
                weight.copy_(self._adapt_expert(layer, stack, len(weights), expert, part, weight))
        return weights

    def _adapt_expert(self, layer: str, stack: str, experts: int, expert: int, part: int, weight: Tensor) -> Tensor:
        """All experts' factors lie in two matrices: A by expert and then rank, B by rank and then expert."""
        a, b = self._read(layer, "lora_A.weight", "lora_B.weight")
        a, b = a.unflatten(0, (experts, -1))[expert], b.unflatten(1, (-1, experts))[..., expert]
        return weight.addmm(b.chunk(len(STACKS[stack]))[part], a, alpha=self._scale(layer, len(a), stack))


def _checkpoint_name(key: str) -> str:
    return key.removeprefix(PEFT_PREFIX).removeprefix("model.").replace(".base_layer", "")
