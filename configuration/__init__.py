"""The model's configuration."""

from mla_moe.configuration.config import MlaMoeConfig

__all__ = ["MlaMoeConfig"]
