"""Pre-training and context extension by the paper's recipe (§4.1-4.3)."""

from mla_moe.trainers.data.sources import Source, read_source
from mla_moe.trainers.pretraining.config import PretrainConfig
from mla_moe.trainers.pretraining.trainer import PretrainTrainer

__all__ = ["PretrainConfig", "PretrainTrainer", "Source", "read_source"]
