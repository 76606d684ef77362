"""Keeps the ranks' collectives matched while each generates from its own prompts, for its own number of steps.

Before each forward pass, the ranks all-gather which one they want: the main model's, an MTP module's, or none. The
deepest MTP module goes first, so that draft tokens precede the step that verifies them. A rank that wanted another pass
runs a dummy one, which serves its experts and FSDP shards to the others, and then votes again.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mla_moe.modeling.batch.preparation import prepare_batch
from mla_moe.modeling.cache.paged import PagedCache
from mla_moe.modeling.kernels.routing import Routing
from mla_moe.modeling.model import MlaMoeModel, MlaMoeModelOutput
from mla_moe.modeling.parallel.dispatch import in_dummy_pass
from mla_moe.modeling.parallel.mesh import Mesh, all_gather
from mla_moe.modeling.parallel.overlap import DualBatchOverlap

_DONE, _TRUNK = -1, 0  # an MTP module's pass is named by its depth


class Lockstep:
    """Runs the passes of `backbone` by that vote, among `mesh.forward_group`.

    `passes` counts the main model's passes, and is the same on all those ranks.
    """

    def __init__(self, backbone: MlaMoeModel, mesh: Mesh) -> None:
        self.backbone, self.mesh, self.overlap = backbone, mesh, DualBatchOverlap(mesh.device)
        self.broken, self.passes = False, 0

    @contextmanager
    def __call__(self) -> Iterator[None]:
        self.backbone.lockstep, self.broken = self, False
        try:
            yield
        except BaseException as error:
            self.broken |= not isinstance(error, Exception)
            raise
        finally:
            self.backbone.lockstep = None
            if not self.broken:  # an error between passes, such as a bad prompt, is this rank's alone
                with self._collective_section():
                    self._wait_for(_DONE)

    @contextmanager
    def _collective_section(self) -> Iterator[None]:
        self.broken = True
        yield
        self.broken = False

    def _wait_for(self, wanted: int, ids: Tensor | None = None, can_split: bool = False) -> bool:
        """Run dummy passes until the `wanted` one wins. Returns whether it is to run as two micro-batches."""
        vote = torch.tensor([wanted, can_split, 0 if ids is None else hash((ids.shape, *ids.flatten().tolist()))])
        while True:
            votes = all_gather(vote.to(self.mesh.device), self.mesh.forward_group).cpu()
            by_tensor_group = votes.view(-1, self.mesh.tensor.size(), len(vote))
            if (by_tensor_group != by_tensor_group[:, :1]).any():
                raise ValueError("The ranks of a tensor group must generate from the same inputs and settings.")
            chosen = int(votes[:, 0].max())
            split = chosen == _TRUNK and bool(votes[:, 1].any())
            self.passes += chosen == _TRUNK
            if chosen == wanted:
                return split
            dummy = partial(self._dummy_pass, chosen)
            self.overlap.run(dummy, dummy) if split else dummy()

    @torch.no_grad()
    def _dummy_pass(self, kind: int) -> None:
        backbone, reset = self.backbone, in_dummy_pass.set(True)
        hidden = torch.zeros(1, 1, backbone.config.hidden_size, dtype=backbone.dtype, device=self.mesh.device)
        layers = range(backbone.config.num_hidden_layers) if kind == _TRUNK else backbone.mtp_layer(kind)
        try:
            backbone.run_layers(layers, prepare_batch(backbone, hidden), *[hidden] * (1 if kind == _TRUNK else 2))
        finally:
            in_dummy_pass.reset(reset)

    def draft_states(self, run: Callable[..., Tensor], depth: int, hidden: Tensor, ids: Tensor, cache: Any) -> Tensor:
        with self._collective_section():
            self._wait_for(depth, ids)
            return run(depth, hidden, ids, cache)

    def forward(
        self,
        forward: Callable[..., MlaMoeModelOutput],
        input_ids: Any = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> MlaMoeModelOutput:
        def run(ids: Tensor, cache: Any) -> MlaMoeModelOutput:
            return forward(ids, attention_mask, position_ids, cache, *args, **kwargs)

        if torch.is_grad_enabled():
            raise ValueError("Passes in lockstep take no gradient: run them under torch.no_grad().")
        plain = attention_mask is None and position_ids is None and input_ids is not None and input_ids.numel() > 1
        plain = plain and not (kwargs.get("output_attentions") or kwargs.get("output_hidden_states"))
        plain = plain and kwargs.get("forced_experts") is None
        can_split = self.mesh.layout.overlap and isinstance(cache, PagedCache) and plain
        with self._collective_section():
            if not self._wait_for(_TRUNK, input_ids, can_split):
                return run(input_ids, cache)
            if can_split:
                return self._run_split(run, input_ids, cache)
            return self.overlap.run(partial(run, input_ids, cache), partial(self._dummy_pass, _TRUNK))[0]

    def _run_split(self, run: Callable[..., MlaMoeModelOutput], ids: Tensor, cache: PagedCache) -> MlaMoeModelOutput:
        """Run two overlapped micro-batches.

        A single row is split along the sequence. Its first half stays a layer ahead, so the second finds its keys
        cached.
        """
        dim, rows = int(len(ids) == 1), cache.rows
        halves = ids.tensor_split(2, dim)
        own_rows = (rows, rows) if dim else (rows[: len(halves[0])], rows[len(halves[0]) :])
        passes = [partial(run, half, PagedCache(cache.pool, own)) for half, own in zip(halves, own_rows, strict=True)]
        first, second = self.overlap.run(*passes)
        routings = first.routings and tuple(
            Routing(*map(torch.cat, zip(*both, strict=True)))
            for both in zip(first.routings, second.routings, strict=True)
        )
        hidden = torch.cat([first.last_hidden_state, second.last_hidden_state], dim)
        return MlaMoeModelOutput(last_hidden_state=hidden, cache=cache, routings=routings)
