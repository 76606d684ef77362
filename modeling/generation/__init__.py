"""What `generate()` does differently for this model."""

from mla_moe.modeling.generation.mixin import MlaMoeGenerationMixin

__all__ = ["MlaMoeGenerationMixin"]
