from unittest import mock

import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from mla_moe.modeling.kernels import cross_entropy, linear_cross_entropy


@given(st.integers(0, 20), st.integers(1, 9), st.integers(2, 30))
def test_chunks_give_the_whole_loss_and_gradients(device, tokens, width, vocabulary):
    inputs = [torch.randn(rows, width, device=device, requires_grad=True) for rows in (tokens, vocabulary)]
    targets = torch.randint(vocabulary, (tokens,), device=device)
    logits = F.linear(*inputs)
    expected = F.cross_entropy(logits, targets, reduction="sum")
    with mock.patch.multiple(cross_entropy, CPU_TILE=(3, 7), _GPU_TILE=(3, 7)):
        loss, predictions = linear_cross_entropy(*inputs, targets)
    assert_close((loss, predictions), (expected, logits.argmax(1)))
    assert_close(torch.autograd.grad(loss / 3, inputs), torch.autograd.grad(expected / 3, inputs))
