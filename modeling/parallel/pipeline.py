"""Training through torch's DualPipeV schedule (§3.2.1). All ranks of a pipeline are given the same batch.

The first rank has the first stage and the last, and so the embedding, the head and MTP. The balance loss travels with
the hidden states, and each stage adds its layers' share.
"""

from collections import defaultdict
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.pipelining import ScheduleDualPipeV

from mla_moe.modeling.batch.preparation import prepare_batch
from mla_moe.modeling.batch.sequences import IGNORED, Sequences
from mla_moe.modeling.heads import MlaMoeCausalLMOutput
from mla_moe.modeling.kernels.weight_gradients import splittable
from mla_moe.modeling.losses import balance_loss
from mla_moe.modeling.model import MlaMoeModelOutput
from mla_moe.modeling.objective import Objective
from mla_moe.modeling.parallel.dualpipe import DualPipeStage, overlap_pairs
from mla_moe.modeling.parallel.fsdp import unshard_root
from mla_moe.modeling.parallel.mesh import Mesh, all_gather
from mla_moe.modeling.parallel.overlap import DualBatchOverlap


class _Stage(nn.Module):
    """Some layers, for one batch. The last stage adds up the objective's terms in `terms`."""

    def __init__(self, model: Any, layers: range, step_targets: Tensor, device: torch.device) -> None:
        super().__init__()
        # In a tuple, so that they are no submodules, which the schedule would unshard all at once.
        self.parts, self.layers, self.count = (model.base_model, model.lm_head), layers, step_targets
        self.terms = defaultdict[str, Tensor](lambda: torch.zeros((), device=device))
        kind = device.type
        self.autocast = torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))

    def forward(self, *activations: Tensor, ids: Tensor, mask: Tensor, positions: Tensor, targets: Tensor) -> Any:
        backbone, sequences = self.parts[0], Sequences(ids, mask, positions)
        with self.autocast:
            if self.layers.start == 0:
                activations = backbone.embed(ids), torch.zeros(1, device=ids.device)
            hidden, balance = activations
            batch = prepare_batch(backbone, hidden, mask, positions, output_routing=self.training)
            hidden, routings = backbone.run_layers(self.layers, batch, hidden)
            softmax = backbone.config.routing_rule()["softmax"]
            for routing in routings:
                balance = balance + balance_loss(routing, sequences.real, sequences.numbers, targets, softmax)
            if self.layers.stop < backbone.config.num_hidden_layers:
                return hidden.to(backbone.dtype), balance.clone()
            return self._loss(backbone.norm(hidden), balance[0] / self.count, ids, sequences, targets)

    def _loss(self, hidden: Tensor, balance: Tensor, ids: Tensor, sequences: Sequences, targets: Tensor) -> Tensor:
        backbone, head = self.parts
        objective = Objective(backbone, head, sequences, targets, self.count)
        if self.training:
            terms = objective.training_terms(MlaMoeModelOutput(hidden), None, ids)
            terms["balance_loss"] = terms["balance_loss"] + balance
            terms["loss"] = terms["loss"] + backbone.config.balance_loss_weight * balance
        else:
            terms = {"loss": objective.next_token(hidden, None)[0]}
        for name, value in terms.items():
            self.terms[name] += value.detach() * ((targets != IGNORED).sum() if name.endswith("accuracy") else 1)
        return terms["loss"]


class Pipeline:
    """The forward pass of `model`, over `mesh.pipeline`. Every rank gets the loss's terms, and no logits.

    In training it has also run the backward pass of that loss, so the caller's `backward` does nothing.
    """

    def __init__(self, model: Any, mesh: Mesh) -> None:
        self.model, self.mesh, self.overlap = model, mesh, DualBatchOverlap(mesh.device)

    def __call__(
        self, ids: Tensor, mask: Any, positions: Any, labels: Tensor | None, distance: int, count: Tensor | None
    ) -> MlaMoeCausalLMOutput:
        """A position's target is its label `distance` places on. `count` is that of the whole step's targets."""
        if labels is None:
            raise ValueError("A pipeline gives only the loss, so it needs labels.")
        model, mesh, config = self.model, self.mesh, self.model.config
        model.base_model.check_ids(ids)  # on every rank, so that none is left waiting
        unshard_root(model)
        mask = torch.ones_like(ids) if mask is None else mask
        positions = (torch.arange(ids.shape[1], device=ids.device) if positions is None else positions).expand_as(ids)
        targets = Sequences(ids, mask, positions).targets(labels, distance)
        own_targets = (targets != IGNORED).sum().clamp(min=1)
        count = own_targets if count is None else torch.as_tensor(count).clamp(min=1)

        training, layers = model.training and torch.is_grad_enabled(), mesh.layout.layers_of_stages(config)
        own = mesh.layout.stages_of(mesh.pipeline.get_local_rank())
        stages = {index: _Stage(model, layers[index], count, mesh.device).train(training) for index in own}
        self._run(stages, {"ids": ids, "mask": mask, "positions": positions, "targets": targets}, training)

        names = ["loss", *["cross_entropy", "accuracy", "balance_loss"] * training]
        if training and config.num_nextn_predict_layers and config.mtp_loss_weight:
            names += ["mtp_loss", "mtp_accuracy"]
        terms = stages[own[-1]].terms
        values = torch.stack([terms[name] / (own_targets if name.endswith("accuracy") else 1) for name in names])
        results = dict(zip(names, all_gather(values, mesh.pipeline)[0], strict=True))
        return MlaMoeCausalLMOutput(**results | {"loss": results["loss"].clone().requires_grad_(training).clone()})

    def _run(self, modules: dict[int, _Stage], batch: dict[str, Any], training: bool) -> None:
        """The schedule is rebuilt for each batch, since its buffers fit only one shape."""
        mesh, layout = self.mesh, self.mesh.layout
        # Ranks that share experts or shards must run as many passes as each other. Rows of padding make up for that.
        rows = int(all_gather(torch.tensor(len(batch["ids"]), device=mesh.device), mesh.forward_group).max())
        count = (training and layout.micro_batches) or max(rows, layout.stages)
        padding = (0, 0, 0, -(-rows // count) * count - len(batch["ids"]))
        batch = {name: F.pad(each, padding, value=IGNORED * (name == "targets")) for name, each in batch.items()}
        ids, empty = batch["ids"].chunk(count)[0], partial(torch.empty, device="meta", requires_grad=training)
        activations = empty(*ids.shape, self.model.config.hidden_size, dtype=self.model.dtype), empty(1)
        examples = [ids, *[activations] * (layout.stages - 1), empty(())]  # of each stage's input, and of the loss
        place = partial(DualPipeStage, num_stages=layout.stages, device=mesh.device, group=mesh.pipeline.get_group())
        stages = {i: place(each, i, input_args=examples[i], output_args=examples[i + 1]) for i, each in modules.items()}
        schedule = ScheduleDualPipeV([*stages.values()], count, loss_fn=lambda loss, _: loss, scale_grads=False)
        if training and layout.overlaps_pairs:
            overlap_pairs(schedule, stages, self.overlap)
        run, first = schedule.step if training else schedule.eval, [batch["ids"]] if 0 in modules else []
        defers = layout.defers(self.model.is_activation_checkpointing)
        # Each stage turns autocast on, for its forward pass alone.
        with torch.autocast(mesh.device.type, enabled=False), splittable(defers):
            run(*first, target=batch["targets"], return_outputs=False, **batch)
