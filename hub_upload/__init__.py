"""Bringing checkpoints in and writing them out."""

from mla_moe.hub_upload.dense import convert_dense
from mla_moe.hub_upload.folders import model_folder, refuse_full_folder

__all__ = ["convert_dense", "model_folder", "refuse_full_folder"]
