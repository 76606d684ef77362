"""The one reader of training data: from files, folders and the Hub to records in TRL's forms."""

from mla_moe.trainers.data.records import Records

__all__ = ["Records"]
