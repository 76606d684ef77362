"""Fills a model from files in the released layout, without a second copy of the experts."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations import is_deepspeed_zero3_enabled

from mla_moe.modeling.checkpoint.layout import STACKS, mtp_copy_names, released_name, released_views
from mla_moe.modeling.checkpoint.reader import CheckpointReader, missing_tensors_error
from mla_moe.modeling.moe import Experts, Router
from mla_moe.modeling.quantization import format_holding, split_suffix

logger = logging.getLogger(__name__)

_ROWS_AT_A_TIME = 4096


def fit_to_checkpoint(model: PreTrainedModel, reader: CheckpointReader) -> None:
    """Prepare a model that is still empty to take exactly what is stored."""
    _match_mtp_count(model, reader)
    for name, module in model.base_model.named_modules():
        if isinstance(module, Router) and not is_deepspeed_zero3_enabled():  # that has partitioned them, in one dtype
            # Stock transformers saves fp32 routers in a bf16 model. Rounding them would change the routing.
            weight = reader.slices.get(f"{name}.weight")
            if weight is not None and weight.get_dtype() == "F32" and module.weight.element_size() < 4:
                module.weight = nn.Parameter(module.weight.float())
    _untie_different_copies(model, reader)
    _keep_unused_norms(model, reader)


def _match_mtp_count(model: PreTrainedModel, reader: CheckpointReader) -> None:
    backbone, config = model.base_model, model.config
    # Stock transformers saves a config that promises MTP, and none of its tensors.
    while config.num_nextn_predict_layers and not reader.has_layer(len(backbone.layers) - 1):
        logger.warning("%s holds no MTP layer %d: loading without it.", config.name_or_path, len(backbone.layers) - 1)
        del backbone.layers[-1]
        config.num_nextn_predict_layers -= 1
    # A new classifier has no MTP modules. One that was saved with them keeps them, as its optimizer's state expects.
    while hasattr(model, "score") and "score.weight" in reader.slices and reader.has_layer(len(backbone.layers)):
        backbone.add_mtp_module()


def _keep_unused_norms(model: PreTrainedModel, reader: CheckpointReader) -> None:
    """A.X-K1's files have a `post_mlp_layernorm` in the dense layers too. As a buffer, it is saved but not trained."""
    for index, layer in enumerate(model.base_model.layers):
        if not layer.is_moe and f"layers.{index}.post_mlp_layernorm.weight" in reader.slices:
            layer.post_mlp_layernorm = nn.Module()
            layer.post_mlp_layernorm.register_buffer("weight", torch.empty_like(layer.input_layernorm.weight))


def _are_equal(reader: CheckpointReader, first: str, second: str) -> bool:
    pieces = ((slice(start, start + _ROWS_AT_A_TIME),) for start in range(0, reader.shape(first)[0], _ROWS_AT_A_TIME))
    return all(
        torch.equal(*(reader.read_slice(name, rows, torch.float32) for name in (first, second))) for rows in pieces
    )


def _untie_different_copies(model: PreTrainedModel, reader: CheckpointReader) -> None:
    """Give an MTP module an embedding or head of its own, where the file's is no copy of the model's."""
    for copy, original in mtp_copy_names(model.base_model).items():
        is_head = original.startswith("lm_head")
        shared = model.get_output_embeddings() if is_head else model.get_input_embeddings()
        original = original if original in reader.slices else "embed_tokens.weight"  # the head is tied to that
        if shared is None or copy not in reader.slices or original not in reader.slices:
            continue
        if reader.plain_shape(copy) != (model.config.vocab_size, model.config.hidden_size):
            logger.warning("model.%s is for another vocabulary. Its MTP module uses %s instead.", copy, original)
        elif not _are_equal(reader, copy, original):
            add_own_copy(model, copy, shared)


def add_own_copy(model: PreTrainedModel, name: str, shared: Any) -> None:
    """Add an empty embedding or head like the model's `shared` one, for the tensor of this name."""
    vocab_size, width = model.config.vocab_size, model.config.hidden_size
    # ZeRO-3's loader copies into the model's tensors, where the others replace them.
    like: dict[str, Any] = {"device": "cpu" if is_deepspeed_zero3_enabled() else "meta", "dtype": shared.weight.dtype}
    is_head = isinstance(shared, nn.Linear)
    own = nn.Linear(width, vocab_size, bias=False, **like) if is_head else nn.Embedding(vocab_size, width, **like)
    model.base_model.set_submodule(name.removesuffix(".weight"), own)


class Pending:
    """Stands where transformers' loader expects a file's slice, and makes the tensor when that is indexed."""

    def __init__(self, make: Callable[[], Tensor], shape: torch.Size) -> None:
        self.make, self.shape = make, shape

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def __getitem__(self, index: Any) -> Tensor:
        return self.make()[index]


def hollow(shape: Sequence[int], dtype: torch.dtype, device: torch.device | str = "cpu") -> Tensor:
    """Stands for a tensor that has not been read, in the memory of one number. Whatever is made from it is NaN."""
    return torch.full((), torch.nan, device=device).to(dtype).as_strided(tuple(shape), [0] * len(shape))


def is_hollow(tensor: Tensor) -> bool:
    return not any(tensor.stride())


def pending_tensors(model: PreTrainedModel, reader: CheckpointReader, unread: bool) -> dict[str, Any]:
    """The checkpoint, for transformers' loader: with the model's own tensors, and whatever else the files hold.

    Left to stack the experts, that loader would read them all ahead on its threads, and copy each stack twice.
    With `unread`, the model's tensors are only checked, and come out hollow.
    """

    def read(name: str, empty: Tensor) -> Tensor:
        if unread:
            as_stored = not reader.needs_conversion(name, empty.dtype)
            return hollow(reader.shape(name) if as_stored else empty.shape, empty.dtype)
        return reader.read(name, empty.dtype)

    def read_stack(module: str, stack: str, empty: Tensor) -> Tensor:
        if unread:
            return hollow(empty.shape, empty.dtype)
        out = torch.empty_like(empty, device="cpu")
        for name, view in released_views(stack, out):
            view.copy_(read(f"{module}.{name}", view))
        return out

    pending, used = {}, set()
    for key, empty in model.state_dict().items():
        name = key.removeprefix("model.")
        module, _, own_name = name.rpartition(".")
        if (weight := split_suffix(name)[0]) in reader.slices:
            pending[key] = Pending(functools.partial(read, name, empty), empty.shape)
            used.add(weight)
        elif split_suffix(own_name)[0] in STACKS:
            pending[key] = Pending(functools.partial(read_stack, module, own_name, empty), empty.shape)
            if weight == name:
                plain = torch.empty(model.get_submodule(key.rpartition(".")[0]).operand(own_name).shape, device="meta")
                shapes = {f"{module}.{part}": tuple(view.shape) for part, view in released_views(own_name, plain)}
                check_experts(model.name_or_path, reader, shapes, surplus=f"{module}.{len(empty)}.down_proj.weight")
                used.update(shapes)
    unused = (name for name in reader.slices if split_suffix(name)[0] not in used)
    return pending | {reader.full_names[name]: reader.slices[name] for name in unused}


def check_experts(source: str, reader: CheckpointReader, shapes: dict[str, tuple[int, ...]], surplus: str) -> None:
    """transformers' own checks see only whole stacks."""
    if absent := [f"model.{name}" for name in shapes if name not in reader.slices]:
        raise missing_tensors_error(source, absent)
    if surplus in reader.slices:
        raise ValueError(f"{source} holds {reader.full_names[surplus]}, beyond the config's n_routed_experts.")
    for name, shape in shapes.items():
        if (found := reader.plain_shape(name)) != shape:
            raise ValueError(f"{reader.full_names[name]} in {source} has shape {found}, not {shape}.")


def readable_in_place(model: PreTrainedModel, reader: CheckpointReader) -> dict[str, str]:
    """The shard of each tensor that offloading may read from the checkpoint itself, since a cast is all it needs."""
    dtypes = {name.removeprefix("model."): weight.dtype for name, weight in model.named_parameters()}
    same = (name for name in reader.slices if not reader.needs_conversion(name, dtypes.get(name, torch.float32)))
    return {reader.full_names[name]: str(reader.shards[name].absolute()) for name in same}


def _check_format(name: str, given: Tensor, held: Tensor) -> None:
    """A plain copy would take quantized values for weights, or weights for quantized values."""
    if format_holding(given) is not format_holding(held):
        raise ValueError(f"{name} is {given.dtype}, and the model holds it as {held.dtype}. Use from_pretrained.")


def accept_released_layout(backbone: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook for `load_state_dict`: a resuming `Trainer` passes it a file's tensors as they are, shard by shard."""
    for name in [name for name in state_dict if name != released_name(name)]:
        state_dict[released_name(name)] = state_dict.pop(name)
    for name, held in backbone.named_parameters(prefix.removesuffix(".")):
        if name in state_dict:
            _check_format(name, state_dict[name], held)
    for copy in mtp_copy_names(backbone):
        state_dict.pop(prefix + copy, None)
    for path, module in backbone.named_modules(prefix=prefix.removesuffix(".")):
        for stack, tensor in module.state_dict(keep_vars=True).items() if isinstance(module, Experts) else ():
            if f"{path}.{stack}" in state_dict or split_suffix(stack)[0] not in STACKS:  # bitsandbytes' scales
                continue
            for name, view in released_views(stack, tensor):
                if (given := state_dict.pop(f"{path}.{name}", None)) is not None:
                    _check_format(f"{path}.{name}", given, view)
                    if given.shape != view.shape:
                        raise ValueError(f"{path}.{name} has shape {tuple(given.shape)}, not {tuple(view.shape)}.")
                    view.copy_(given)
                    state_dict[f"{path}.{stack}"] = tensor
