"""The DeepSeek-V3 recipe for the Hugging Face stack. Importing it registers its model for `deepseek_v3` checkpoints."""

from mla_moe.configuration import MlaMoeConfig
from mla_moe.modeling.backbone import MlaMoeModel
from mla_moe.modeling.heads import MlaMoeForCausalLM, MlaMoeForSequenceClassification, MlaMoeForTokenClassification
from mla_moe.modeling.kernels import use_backend
from mla_moe.registration import register

__all__ = [
    "MlaMoeConfig",
    "MlaMoeForCausalLM",
    "MlaMoeForSequenceClassification",
    "MlaMoeForTokenClassification",
    "MlaMoeModel",
    "use_backend",
]

register()
