"""Bringing checkpoints in and writing them out."""

from mla_moe.hub_upload.dense import convert_dense
from mla_moe.hub_upload.export import export
from mla_moe.hub_upload.fitting.conversion import FitSettings, convert_fitted
from mla_moe.hub_upload.folders import model_folder, protect_input, refuse_full_folder
from mla_moe.hub_upload.upload import upload

__all__ = [
    "FitSettings",
    "convert_dense",
    "convert_fitted",
    "export",
    "model_folder",
    "protect_input",
    "refuse_full_folder",
    "upload",
]
