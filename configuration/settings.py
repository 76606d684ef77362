"""The JSON files of a model's folder."""

import json
from pathlib import Path
from typing import Any


def read_settings(file: Path) -> dict[str, Any]:
    """An absent file has none."""
    if not file.is_file():
        return {}
    try:
        settings = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} is not valid JSON: {error}.") from error
    if not isinstance(settings, dict):
        raise ValueError(f"{file} must hold a JSON object.")
    return settings


def encode_settings(settings: dict[str, Any]) -> bytes:
    return (json.dumps(settings, indent=2, ensure_ascii=False) + "\n").encode()
