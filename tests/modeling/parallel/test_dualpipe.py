"""The two things that DualPipe does to a pass, in one process."""

import pytest
import tiny
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from mla_moe.modeling.kernels.weight_gradients import deferring, splittable
from mla_moe.modeling.parallel.overlap import DualBatchOverlap, switch_micro_batch


@pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": False}, {"use_reentrant": True}])
def test_deferred_weight_gradients_come_later_and_are_the_same(checkpointing):
    ids, (model, usual) = tiny.tokens(2, 9), (tiny.model().train() for _ in range(2))
    usual(ids, labels=ids).loss.backward()
    if checkpointing:
        model.gradient_checkpointing_enable(checkpointing)
    with splittable():
        loss = model(ids, labels=ids).loss
        with deferring() as calls:
            loss.backward()
    assert all((weight.grad is None) == ("_proj" in name) for name, weight in model.model.named_parameters())
    with torch.no_grad():
        for call in calls:
            call()
    assert_close(*([weight.grad for weight in each.parameters()] for each in (model, usual)))


def test_in_a_pair_each_pass_keeps_its_own_dropout():
    def layers(x):
        for _ in range(3):
            x = F.dropout(x, 0.2).sin()
            switch_micro_batch()
        return x

    def steps(run_pair):
        torch.manual_seed(0)
        x = torch.ones(50, requires_grad=True)
        loss = checkpoint(layers, x, use_reentrant=False).sum()
        return run_pair(lambda: layers(x), loss.backward)[0], x.grad, torch.rand(1)

    assert_close(steps(DualBatchOverlap(torch.device("cpu")).run), steps(lambda first, second: (first(), second())))
