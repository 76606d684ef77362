"""Training a reward model on preference pairs (§5.2.1): the trunk, with one score in place of the vocabulary."""

import logging
from dataclasses import dataclass
from typing import Any

import datasets
import trl

from mla_moe.configuration.options import setting
from mla_moe.trainers.arguments import completed, is_adapter_folder
from mla_moe.trainers.objective import ObjectiveTrainer

logger = logging.getLogger(__name__)


@dataclass
class RewardConfig(trl.RewardConfig):
    """TRL's `RewardConfig`, with `bias_update_speed`. The MTP and balance losses belong to next-token targets."""

    bias_update_speed: float | None = setting(None, "Step of the routing bias.")


class RewardTrainer(ObjectiveTrainer, trl.RewardTrainer):
    """TRL's `RewardTrainer`, which also balances the experts and takes our safe steps."""

    def __init__(self, *positional: Any, **named: Any) -> None:
        if is_adapter_folder(model := named.get("model", *positional[:1])):
            raise ValueError(f"{model} is an adapter. A reward model starts from a whole one, so merge it first.")
        super().__init__(**completed(trl.RewardTrainer, RewardConfig, positional, named))

    def _prepare_dataset(self, dataset: Any, processing_class: Any, args: Any, dataset_name: str) -> Any:
        prepared = super()._prepare_dataset(dataset, processing_class, args, dataset_name)
        if isinstance(prepared, datasets.Dataset):
            if not len(prepared):
                raise ValueError(f"The data set has no pair that fits in max_length={args.max_length}.")
            if dropped := len(dataset) - len(prepared):
                message = "%d of %d pairs are longer than max_length=%d, and are dropped."
                logger.warning(message, dropped, len(dataset), args.max_length)
        return prepared
