"""How the released files differ from the model in memory.

They hold a tensor for each expert and projection, where the model has two stacks. And each MTP layer has a copy of the
embedding and of the head.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from transformers.core_model_loading import Chunk, Concatenate, MergeModulelist, WeightConverter

from mla_moe.modeling.quantization import FORMATS, split_suffix

# Each stack of experts, and the projections that lie one above the other in it.
STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
# The copies within an MTP layer, and their originals. Names are without the `model.` prefix.
MTP_COPIES = {"embed_tokens.weight": "embed_tokens.weight", "shared_head.head.weight": "lm_head.weight"}


def released_name(name: str) -> str:
    """Stock's A.X-K1 holds a norm inside its MoE. Its files, and our model, hold it beside that."""
    return name.replace(".mlp.post_mlp_layernorm.", ".post_mlp_layernorm.")


def parts_of(name: str) -> int:
    """How many matrices lie one above the other in this tensor."""
    return len(STACKS.get(name.rpartition(".")[2], (name,)))


def released_views(name: str, stack: Tensor) -> Iterator[tuple[str, Tensor]]:
    """The files' tensors that make up a stack of weights or of scales: their names, and their views of it."""
    stem, suffix = split_suffix(name)
    for expert, matrices in enumerate(stack.detach()):
        for projection, view in zip(STACKS[stem], matrices.chunk(len(STACKS[stem])), strict=True):
            yield f"{expert}.{projection}.weight{suffix}", view


def mtp_copy_names(backbone: Any) -> dict[str, str]:
    """The name of each copy that files hold and the model does not, with its original's."""
    return {
        f"layers.{index}.{copy}": original
        for index in range(backbone.config.num_hidden_layers, len(backbone.layers))
        for copy, original in MTP_COPIES.items()
        if not _has_module(backbone.layers[index], copy.removesuffix(".weight"))
    }


def _has_module(layer: nn.Module, name: str) -> bool:
    return any(own == name for own, _ in layer.named_modules())


class _Views(Chunk):
    """`Chunk` copies its pieces. These are cut by expert next, which leaves each of them contiguous anyway."""

    def convert(self, input_dict: dict[str, Any], source_patterns: Any, target_patterns: list[str], **_: Any) -> Any:
        ((stack,),) = input_dict.values()
        return dict(zip(target_patterns, stack.chunk(len(target_patterns), self.dim), strict=True))


class _Join(Concatenate):
    @property
    def reverse_op(self) -> Chunk:
        return _Views(self.dim)


def stacking() -> list[WeightConverter]:
    """From the files' tensors to the stacks of weights and of scales. Saving runs these backwards."""
    return [
        WeightConverter(
            [f"mlp.experts.*.{projection}.weight{suffix}" for projection in projections],
            f"mlp.experts.{stack}{suffix}",
            [MergeModulelist(0), _Join(1)] if len(projections) > 1 else [MergeModulelist(0)],
        )
        for suffix in sorted({suffix for kind in FORMATS.values() for suffix in kind.suffixes})
        for stack, projections in STACKS.items()
    ]
