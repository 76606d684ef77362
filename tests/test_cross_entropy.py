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
    with mock.patch.multiple(cross_entropy, _CHUNK_LOGITS=1, _MIN_CHUNK_TOKENS=3):
        loss, correct = linear_cross_entropy(*inputs, targets)
    assert_close((loss, correct), (expected, (logits.argmax(1) == targets).sum()))
    assert_close(torch.autograd.grad(loss / 3, inputs), torch.autograd.grad(expected / 3, inputs))
