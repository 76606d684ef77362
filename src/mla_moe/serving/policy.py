"""What the settings come to for one model: the size of its cache, and whether it drafts."""

from dataclasses import dataclass
from typing import Any

import torch

from mla_moe.serving.memory import SLACK, bytes_per_slot
from mla_moe.serving.settings import Settings

_CPU_CACHE_BYTES = 2 * 2**30
_GPU_CACHE_SHARE = 0.5  # of what is free beside the weights
_FEWEST_SLOTS = 4 * SLACK


@dataclass
class Policy:
    slots: int
    max_batch: int = Settings.max_batch
    chunk: int = Settings.chunk
    use_mtp: bool | None = False  # None drafts where that pays
    reads_prompts: bool = True  # if not, their cache is handed over


def policy_for(model: Any, settings: Settings) -> Policy:
    has_modules = model.config.num_nextn_predict_layers > 0
    if settings.use_mtp and not has_modules:
        raise ValueError("--use-mtp needs MTP modules, and this model has none.")
    use_mtp = settings.use_mtp if has_modules else False
    if settings.cache_gib is not None:
        budget = settings.cache_gib * 2**30
    elif model.device.type == "cuda":
        budget = torch.cuda.mem_get_info(model.device)[0] * _GPU_CACHE_SHARE
    else:
        budget = _CPU_CACHE_BYTES
    if (slots := int(budget / bytes_per_slot(model, use_mtp is not False))) < _FEWEST_SLOTS:
        raise ValueError(f"The cache would hold {slots} tokens, and needs {_FEWEST_SLOTS}. Raise --cache-gib.")
    return Policy(slots, settings.max_batch, settings.chunk, use_mtp, reads_prompts=not settings.prefill_url)
