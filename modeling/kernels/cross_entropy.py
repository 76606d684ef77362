"""Cross-entropy straight from hidden states, a chunk of tokens at a time, so that the logits never exist whole."""

from typing import Any

import torch
from torch import Tensor

_CHUNK_LOGITS = 2**24
_MIN_CHUNK_TOKENS = 256


def linear_cross_entropy(hidden: Tensor, weight: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The summed loss of `hidden @ weight.T` on `targets`, and the count of targets that had the top logit."""
    return _LinearCrossEntropy.apply(hidden, weight, targets, torch.is_grad_enabled())


class _LinearCrossEntropy(torch.autograd.Function):
    """The loss is a sum, so its gradients can be taken while each chunk's logits are at hand, and scaled later."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, with_grad: bool) -> tuple[Tensor, Tensor]:
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        hidden_grad = torch.empty_like(hidden) if with_grad and ctx.needs_input_grad[0] else None
        weight_grad = torch.zeros_like(weight, dtype=torch.float32) if with_grad and ctx.needs_input_grad[1] else None
        hidden, weight = hidden.to(dtype), weight.to(dtype)
        loss, correct = hidden.new_zeros((), dtype=torch.float32), targets.new_zeros(())
        step = max(_MIN_CHUNK_TOKENS, _CHUNK_LOGITS // len(weight))
        for start in range(0, len(hidden), step):
            rows = slice(start, start + step)
            target = targets[rows, None]
            log_probs = (hidden[rows] @ weight.T).log_softmax(-1, dtype=torch.float32)
            target_log_probs = log_probs.gather(1, target)
            loss -= target_log_probs.sum()
            correct += (target_log_probs == log_probs.amax(1, keepdim=True)).sum()
            if hidden_grad is None and weight_grad is None:
                continue
            logits_grad = log_probs.exp_().scatter_(1, target, target_log_probs.expm1()).to(dtype)
            if hidden_grad is not None:
                hidden_grad[rows] = logits_grad @ weight
            if weight_grad is not None and dtype == torch.float32:
                weight_grad.addmm_(logits_grad.T, hidden[rows])
            elif weight_grad is not None:
                weight_grad += logits_grad.T @ hidden[rows]
        ctx.save_for_backward(hidden_grad, weight_grad)
        ctx.mark_non_differentiable(correct)
        return loss, correct

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if grad is None else grad * output_grads[0] for grad in ctx.saved_tensors), None, None
