"""Makes transformers, and the libraries built on it, use our classes for `deepseek_v3`."""

import importlib
import sys

import transformers
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping

from mla_moe.configuration.config import OUR_PREFIX, STOCK_PREFIX, MlaMoeConfig
from mla_moe.modeling.backbone import MlaMoeModel
from mla_moe.modeling.heads import MlaMoeForCausalLM, MlaMoeForSequenceClassification, MlaMoeForTokenClassification

_CLASSES = {
    AutoModel: MlaMoeModel,
    AutoModelForCausalLM: MlaMoeForCausalLM,
    AutoModelForSequenceClassification: MlaMoeForSequenceClassification,
    AutoModelForTokenClassification: MlaMoeForTokenClassification,
}


def register() -> None:
    model_type = MlaMoeConfig.model_type
    AutoConfig.register(model_type, MlaMoeConfig, exist_ok=True)
    # transformers stacks the experts of an outside class only under a mapping that was registered from outside.
    register_checkpoint_conversion_mapping(model_type, get_checkpoint_conversion_mapping(model_type), overwrite=True)
    # Importing this replaces `sys.modules["transformers"]` with a new object, so it must come before the rebinding.
    importlib.import_module("transformers.processing_utils")
    for auto_class, model_class in _CLASSES.items():
        auto_class.register(MlaMoeConfig, model_class, exist_ok=True)
        # TRL looks up `architectures[0]` on the package. The stock class stays available in its own module.
        for package in (transformers, sys.modules["transformers"]):
            setattr(package, model_class.__name__.replace(OUR_PREFIX, STOCK_PREFIX), model_class)
