"""Log-probabilities of completions from TRL's fused head, with each distinct prompt computed once."""

from collections.abc import Callable
from contextlib import nullcontext
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mla_moe.modeling.batch.sequences import IGNORED
from mla_moe.modeling.kernels.cross_entropy import CPU_TILE
from mla_moe.trainers.balancing import backbone_of
from mla_moe.trainers.compat.trl_internals import head_tiles_of

_PER_TOKEN = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
_PLAIN_INPUTS = {"input_ids", "attention_mask", "labels", "use_cache", "fused_lm_head"}


def score_completions(
    forward: Callable[..., Any],
    model: nn.Module,
    ids: Tensor,
    mask: Tensor,
    scored: Tensor,
    support: Tensor | None = None,
    **inputs: Any,
) -> Any:
    """The fused head's output, with a value for each place of `scored`, and zero where that is false.

    Args:
        forward: Calls `model`.
        scored: [rows, completion length]. Which tokens in the last columns of `ids` to score.
        support: The ids that each token was sampled from.
    """
    length, kept = scored.shape[1], scored.clone()
    kept[0, 0] = True  # the pass must reach the head even if every completion is masked
    inputs |= {"input_ids": ids, "attention_mask": mask, "shift_labels": ids[:, -length:][kept][None]}
    if not inputs.get("output_router_logits"):  # TRL's auxiliary loss expects the routers' outputs for every column
        inputs["prompt_length"] = ids.shape[1] - length
    if support is not None:
        inputs["support_ids"] = support[kept][None]

    def keep_scored(_: Any, __: Any, trunk: Any) -> None:  # on a CPU, TRL's head would take the prompts too
        hidden = trunk.last_hidden_state
        trunk.last_hidden_state = hidden[:, -length - 1 : -1][kept.to(hidden.device)][None]

    tiles = (
        head_tiles_of(CPU_TILE[1]) if ids.is_cpu else nullcontext()
    )  # TRL's own are for a GPU, and many times larger
    with backbone_of(model).register_forward_hook(keep_scored), tiles:
        output = forward(**inputs, fused_lm_head=True)
    for name in _PER_TOKEN:
        if (values := output.get(name)) is not None:
            output[name] = torch.zeros_like(kept, dtype=values.dtype).masked_scatter(kept, values.to(kept.device))
            output[name] = output[name] * scored
    return output


def share_prompts(model: nn.Module) -> None:
    """Send a model's plain calls of the fused head, which come with `labels`, through `score_completions`."""
    forward = model.forward

    def shared_forward(self: nn.Module, *args: Any, **inputs: Any) -> Any:
        if args or {name for name, value in inputs.items() if value is not None} | {"use_cache"} != _PLAIN_INPUTS:
            return forward(*args, **inputs)
        scored = inputs["labels"][:, 1:] != IGNORED
        start = int(scored.any(0).int().argmax())
        output = score_completions(forward, self, inputs["input_ids"], inputs["attention_mask"], scored[:, start:])
        for name in output.keys() & {*_PER_TOKEN}:
            output[name] = F.pad(output[name], (start, 0))
        return output

    shared_forward.__wrapped__ = forward.__func__  # type: ignore[attr-defined]  # the `Trainer` reads its signature
    model.forward = MethodType(shared_forward, model)


def with_aligned_completions(batch: dict[str, Tensor]) -> dict[str, Tensor]:
    """The batch with padding moved before the shorter prompts, so that all completions start in one column."""
    starts = batch["completion_mask"].argmax(1)
    shifts = torch.where(batch["completion_mask"].any(1), starts.max() - starts, 0).tolist()
    moved = {
        name: torch.stack(list(map(torch.roll, F.pad(batch[name], (0, max(shifts))), shifts)))
        for name in ("input_ids", "attention_mask", "completion_mask")
    }
    width = int(moved["attention_mask"].any(0).nonzero()[-1]) + 1
    return batch | {name: each[:, :width] for name, each in moved.items()}
