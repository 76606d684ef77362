"""Makes transformers, and the libraries built on it, use our classes for the family's model types."""

import importlib
import sys

import transformers
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
    MODEL_MAPPING,
    AutoConfig,
)
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping

from mla_moe.configuration.config import OUR_PREFIX, MlaMoeConfig
from mla_moe.configuration.family import FAMILY
from mla_moe.modeling.backbone import MlaMoeModel
from mla_moe.modeling.heads import MlaMoeForCausalLM, MlaMoeForSequenceClassification, MlaMoeForTokenClassification
from mla_moe.modeling.kernels import use_backend

__all__ = [
    "MlaMoeConfig",
    "MlaMoeForCausalLM",
    "MlaMoeForSequenceClassification",
    "MlaMoeForTokenClassification",
    "MlaMoeModel",
    "use_backend",
]

# The Auto classes' tables. Their own `register` allows a model class only one config class.
_CLASSES = {
    MlaMoeModel: MODEL_MAPPING,
    MlaMoeForCausalLM: MODEL_FOR_CAUSAL_LM_MAPPING,
    MlaMoeForSequenceClassification: MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    MlaMoeForTokenClassification: MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
}


def register() -> None:
    # Importing this replaces `sys.modules["transformers"]` with a new object, so it must come before the rebinding.
    importlib.import_module("transformers.processing_utils")
    for config_class in FAMILY:
        AutoConfig.register(config_class.model_type, config_class, exist_ok=True)
        # transformers stacks the experts of an outside class only under a mapping that was registered from outside.
        stacking = get_checkpoint_conversion_mapping(MlaMoeConfig.model_type)
        register_checkpoint_conversion_mapping(config_class.model_type, stacking, overwrite=True)
        for model_class, table in _CLASSES.items():
            table.register(config_class, model_class, exist_ok=True)
            # TRL looks up `architectures[0]` on the package. The stock class stays available in its own module.
            for package in (transformers, sys.modules["transformers"]):
                setattr(package, model_class.__name__.replace(OUR_PREFIX, config_class.stock_prefix), model_class)
