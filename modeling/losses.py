"""Cross-entropy, the balance loss and the indexer's loss, each as a sum over a batch's targets."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from mla_moe.modeling import kernels
from mla_moe.modeling.batch.sequences import IGNORED
from mla_moe.modeling.kernels.backends import is_tracing
from mla_moe.modeling.kernels.cross_entropy import top_tokens
from mla_moe.modeling.kernels.routing import Routing, scores_of
from mla_moe.modeling.layers import bare_weight

_CPU_LOGITS = 2**20  # at a time: so many stay in the cache, and need no fresh pages


def logits_loss(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The summed cross-entropy, and the top prediction wherever there is a target."""
    targets = targets.to(logits.device)
    rows = max(1, _CPU_LOGITS // logits.shape[-1] if logits.is_cpu and not is_tracing() else targets.numel())
    losses, tops = [], []
    for own, wanted in zip(logits.flatten(0, -2).split(rows), targets.flatten().split(rows), strict=True):
        widened = own.float()
        losses.append(F.cross_entropy(widened, wanted, ignore_index=IGNORED, reduction="sum"))
        tops.append(top_tokens(widened))
    return torch.stack(losses).sum(), torch.cat(tops).view_as(targets).masked_fill_(targets == IGNORED, IGNORED)


def head_loss(head: nn.Module, hidden: Tensor, targets: Tensor, train_head: bool = True) -> tuple[Tensor, Tensor]:
    """`logits_loss` of the head's output, computed only where there is a target."""
    targets = targets.to(hidden.device)
    if is_tracing():  # no shape may depend on the labels
        return _called_head_loss(head, hidden, targets, train_head)
    labelled = targets != IGNORED
    rows, wanted = hidden[labelled], targets[labelled]
    if (weight := bare_weight(head)) is not None or (weight := _gathered_weight(head)) is not None:
        weight = weight.detach() if isinstance(weight, Tensor) and not train_head else weight
        device = next(head.parameters()).device
        loss, top = kernels.linear_cross_entropy(rows.to(device), weight, wanted.to(device))
    else:
        loss, top = _called_head_loss(head, rows, wanted, train_head)
    return loss, targets.masked_scatter(labelled, top.to(targets.device))


def _gathered_weight(head: nn.Module) -> Tensor | None:
    """accelerate's FSDP2 gathers the head with the final norm. A second call would free both during backward."""
    is_bare = isinstance(head, FSDPModule) and isinstance(head, nn.Linear) and head.bias is None
    return head.weight if is_bare and type(head.weight) is nn.Parameter else None


def _called_head_loss(head: nn.Module, hidden: Tensor, targets: Tensor, train_head: bool) -> tuple[Tensor, Tensor]:
    frozen = {} if train_head else {name: each for name, each in head.named_parameters() if each.requires_grad}
    if frozen and is_tracing():
        detached = {name: each.detach() for name, each in frozen.items()}
        return logits_loss(torch.func.functional_call(head, detached, hidden), targets)
    with frozen_parameters(frozen.values()):  # ZeRO-3 gathers only the very parameters that it knows
        return logits_loss(head(hidden), targets)


@contextmanager
def frozen_parameters(trained: Collection[nn.Parameter]) -> Iterator[None]:
    for parameter in trained:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trained:
            parameter.requires_grad_(True)


def balance_loss(routing: Routing, counted: Tensor, sequence_numbers: Tensor, targets: Tensor, softmax: bool) -> Tensor:
    """One layer's sequence-wise balance loss (eq. 17-20) without alpha. Each sequence weighs by its targets.

    The three tensors are [batch, tokens]. As in equation 18, load means the top K of the unbiased scores.
    """
    scores = scores_of(routing.logits, softmax)  # [tokens, experts]
    experts, top_k = scores.shape[1], routing.chosen.shape[1]
    numbers = sequence_numbers.flatten().to(scores.device)

    def per_sequence(values: Tensor) -> Tensor:
        return torch.zeros_like(values).index_add(0, numbers, values)

    counted, has_target = (mask.reshape(-1, 1).to(scores) for mask in (counted, targets != IGNORED))
    in_top_k = torch.zeros_like(scores).scatter_(1, scores.topk(top_k).indices, 1.0)
    lengths = per_sequence(counted).clamp(min=1)
    load = per_sequence(in_top_k * counted) * (experts / top_k) / lengths  # f
    shares = scores / (scores.sum(1, keepdim=True) + 1e-20)
    mean_shares = per_sequence(shares * counted) / lengths  # P
    return (load * mean_shares * per_sequence(has_target)).sum()


def indexer_loss(divergences: Tensor, counted: Tensor, sequence_numbers: Tensor, targets: Tensor) -> Tensor:
    """One indexer's loss: each sequence's mean divergence, weighed by its targets. All are [batch, tokens]."""
    values = torch.stack([divergences.to(targets.device).where(counted, 0), counted, targets != IGNORED], -1)
    values = values.flatten(0, 1)
    sums, lengths, weights = torch.zeros_like(values).index_add(0, sequence_numbers.flatten(), values).unbind(1)
    return (sums / lengths.clamp(min=1) * weights).sum()
