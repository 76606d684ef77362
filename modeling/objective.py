"""loss = cross-entropy + mtp_loss_weight * mtp_loss + balance_loss_weight * balance_loss, and with
sparse attention + indexer_loss_weight * indexer_loss

Every term is a sum over this batch, divided by the whole step's count of next-token targets. So a step is the same
however it is cut into micro-batches, rows or ranks.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from mla_moe.modeling.batch.sequences import IGNORED, Sequences
from mla_moe.modeling.layers import scaled
from mla_moe.modeling.losses import balance_loss, head_loss, indexer_loss, logits_loss
from mla_moe.modeling.model import MlaMoeModel, MlaMoeModelOutput


class Objective:
    """The objective on one batch. `targets` holds each position's next token."""

    callers_loss: Callable[..., Tensor] | None = None  # takes `logits`, and replaces the next token's cross-entropy

    def __init__(
        self,
        backbone: MlaMoeModel,
        head: nn.Module,
        sequences: Sequences,
        targets: Tensor,
        step_targets: Tensor | int | None,
    ) -> None:
        self.backbone, self.head, self.sequences, self.targets = backbone, head, sequences, targets
        count = (targets != IGNORED).sum() if step_targets is None else torch.as_tensor(step_targets)
        self.count = count.to(targets.device).clamp(min=1)
        self.detach = backbone.config.detach_mtp

    def next_token(self, hidden: Tensor, logits: Tensor | None) -> tuple[Tensor, Tensor]:
        """The cross-entropy and the accuracy, from the logits if the caller has built them all anyway."""
        if self.callers_loss is not None:
            logits = self.head(scaled(hidden, self.backbone.logit_scale)) if logits is None else logits
            scored = logits.new_zeros(()), logits.argmax(-1)
            return self.callers_loss(logits=logits), self._means(scored, self.targets)[1]
        scored = (
            self._head_loss(self.head, hidden, self.targets) if logits is None else logits_loss(logits, self.targets)
        )
        return self._means(scored, self.targets)

    def training_terms(self, trunk: MlaMoeModelOutput, logits: Tensor | None, tokens: Tensor) -> dict[str, Tensor]:
        """The loss and each of its terms. `tokens` are the batch's ids or embeddings."""
        cross_entropy, accuracy = self.next_token(trunk.last_hidden_state, logits)
        added, terms = self.added_terms(trunk, tokens)
        return terms | {"loss": cross_entropy + added, "cross_entropy": cross_entropy, "accuracy": accuracy}

    def drafting_terms(self, trunk: MlaMoeModelOutput, tokens: Tensor) -> dict[str, Tensor]:
        """The objective of the MTP modules alone. They learn the trunk's own choices, as a draft must guess those."""
        with torch.no_grad():
            self.targets = self._head_loss(self.head, trunk.last_hidden_state, self.targets)[1].to(self.targets.device)
        self.detach = True
        added, terms = self.added_terms(trunk, tokens)
        return terms | {"loss": added}

    def added_terms(self, trunk: MlaMoeModelOutput, tokens: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """What the objective adds to the main loss, and the unweighted terms by name."""
        config = self.backbone.config
        passes = [(trunk, self.sequences.real)]  # each with the tokens that count in it
        terms = {}
        if config.num_nextn_predict_layers and config.mtp_loss_weight:
            losses, accuracies = [], []
            ahead = self.backbone.look_ahead(
                trunk.last_hidden_state, tokens, self.sequences, trunk.packing, self.detach
            )
            for depth, output in enumerate(ahead, 1):
                targets, own_head = (
                    self.sequences.targets(self.targets, depth),
                    self.backbone.mtp_module(depth).own_head,
                )
                train_head = bool(own_head or not self.detach)
                scored = self._head_loss(own_head or self.head, output.last_hidden_state, targets, train_head)
                loss, accuracy = self._means(scored, targets)
                losses.append(loss)
                accuracies.append(accuracy)
                passes.append((output, self.sequences.reaches(depth)))
            terms["mtp_loss"], terms["mtp_accuracy"] = torch.stack(losses).mean(), accuracies[0]  # eq. 24-25
        balance, softmax = self.count.new_zeros((), dtype=torch.float32), config.routing_rule()["softmax"]
        for routing, counted in [(routing, counted) for output, counted in passes for routing in output.routings or ()]:
            loss = balance_loss(routing, counted, self.sequences.numbers, self.targets, softmax)
            balance = balance + loss.to(balance.device)
        terms["balance_loss"] = balance / self.count
        added = config.mtp_loss_weight * terms.get("mtp_loss", 0) + config.balance_loss_weight * terms["balance_loss"]
        if indexed := [(loss, counted) for output, counted in passes for loss in output.indexer_losses or ()]:
            sums = (indexer_loss(*each, self.sequences.numbers, self.targets) for each in indexed)
            terms["indexer_loss"] = sum(sums) / self.count
            added = added + config.indexer_loss_weight * terms["indexer_loss"]
        return added, terms

    def _head_loss(self, head: nn.Module, hidden: Tensor, targets: Tensor, train: bool = True) -> tuple[Tensor, Tensor]:
        return head_loss(head, scaled(hidden, self.backbone.logit_scale), targets, train)

    def _means(self, scored: tuple[Tensor, Tensor], targets: Tensor) -> tuple[Tensor, Tensor]:
        loss, predictions = (value.to(targets.device) for value in scored)
        labelled = targets != IGNORED
        return loss / self.count, ((predictions == targets) & labelled).sum() / labelled.sum().clamp(min=1)
