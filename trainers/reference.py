"""The reference model of a KL term or a preference loss: the policy as it was at the start of the run."""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain
from typing import Any

import torch
from accelerate.utils import is_peft_model
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import PreTrainedModel

from mla_moe.trainers.compat import overriding
from mla_moe.trainers.compat.trl_internals import no_second_adapter, own_reference, reference_adapter
from mla_moe.trainers.objective import ObjectiveTrainer


def frozen_copy(model: PreTrainedModel) -> PreTrainedModel:
    # Built anew, since a trainer may have replaced the model's `forward` with one that is bound to it.
    with torch.device("meta"):
        frozen = type(model)(copy.deepcopy(model.config))
    frozen.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    return frozen.requires_grad_(False).eval()


class ReferenceAdapter:
    """A snapshot of an adapted model's trainable weights and routing biases, which `restored` swaps in.

    TRL keeps this as a second adapter, which PEFT cannot add beside a trained router, and which would lack its bias.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        trained = {name for name, weight in model.named_parameters() if weight.requires_grad}
        biases = {name for name, _ in model.named_buffers() if name.endswith("e_score_correction_bias")}
        self.values = {name: tensor.clone() for name, tensor in self._tensors().items() if name in trained | biases}

    @contextmanager
    def restored(self) -> Iterator[None]:
        self._exchange()
        try:
            yield
        finally:
            self._exchange()

    def _tensors(self) -> dict[str, Tensor]:
        return {name: each.detach() for name, each in chain(self.model.named_parameters(), self.model.named_buffers())}

    def _exchange(self) -> None:
        tensors = self._tensors()
        for name, value in self.values.items():
            if isinstance(held := tensors[name], DTensor) and not isinstance(value, DTensor):  # sharded since
                value = distribute_tensor(value, held.device_mesh, held.placements)
            self.values[name] = held.clone()
            held.copy_(value)


class ReferenceTrainer(ObjectiveTrainer):
    """The base of the trainers that compare the policy with a reference.

    Attributes:
        is_reference: Whether the adapted model holds its reference's weights at the moment.
    """

    takes_model_parallelism = False
    is_reference = False
    _snapshot: ReferenceAdapter | None = None

    def __init__(self, *, model: Any, needs_reference: bool = True, **kwargs: Any) -> None:
        # TRL would reload the reference from a path, and miss what has happened to the model since.
        copy_policy = None if isinstance(model, str) else lambda: frozen_copy(model)
        with own_reference(self, copy_policy), no_second_adapter(self, model), self.own_reference_adapter():
            super().__init__(model=model, **kwargs)
        if needs_reference and self.ref_model is None and is_peft_model(self.model):
            self._snapshot = ReferenceAdapter(self.model)

    def own_reference_adapter(self) -> AbstractContextManager[None]:
        """Within the block, TRL's passes of the reference use our snapshot. Until there is one, the policy is that."""
        return reference_adapter(self, self._as_reference)

    @contextmanager
    def _as_reference(self) -> Iterator[None]:
        with self._snapshot.restored() if self._snapshot else nullcontext(), overriding(self, is_reference=True):
            yield
