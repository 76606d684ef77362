"""From flags to reward functions, and to the models that teach or judge."""

import functools
import os
import pkgutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from mla_moe.configuration.options import setting
from mla_moe.trainers.responders import Endpoint, LocalModel, Responder, Sampling
from mla_moe.trainers.rewards import (
    Limits,
    Sandbox,
    boxed_format_reward,
    code_reward,
    math_reward,
    think_format_reward,
)
from mla_moe.trainers.rewards.maths import require_math_verify

# A rule needs one of its columns, and is a default where the data has one.
_COLUMNS = {"math": {"answer", "solution"}, "code": {"tests"}}
_FORMATS = {"think_format": think_format_reward, "boxed_format": boxed_format_reward}


@dataclass
class RewardOptions:
    reward_funcs: list[str] | None = setting(None, "Names of rewards, or import paths.")
    code_seconds: float = Limits.seconds
    code_memory_mib: int = Limits.memory // 2**20

    def names(self, columns: Sequence[str]) -> list[str]:
        names = self.reward_funcs or [name for name, needed in _COLUMNS.items() if needed & {*columns}]
        if not names:
            raise ValueError("The data has no answer, solution or tests column, so name a reward with --reward_funcs.")
        return names

    def function(self, name: str, columns: Sequence[str]) -> Callable[..., Any]:
        """A rule or an imported function. What it needs is checked now, before any model is loaded or asked."""
        if name in _COLUMNS and not _COLUMNS[name] & {*columns}:
            raise ValueError(f"The {name} reward needs a column named {' or '.join(sorted(_COLUMNS[name]))}.")
        if name == "math":
            require_math_verify()
            return math_reward
        if name == "code":
            limits = Sandbox(Limits(self.code_seconds, self.code_memory_mib * 2**20)).limits
            return functools.update_wrapper(functools.partial(code_reward, limits=limits), code_reward)
        return _FORMATS.get(name) or _imported(name)


def _imported(name: str) -> Callable[..., Any]:
    sys.path.append(str(Path.cwd()))
    try:
        function = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        rules = ", ".join(_COLUMNS | _FORMATS)
        raise ValueError(f"The reward {name} is none of {rules}, and cannot be imported: {error}") from error
    if not callable(function):
        raise ValueError(f"The reward {name} is not a function. Name one as module.function.")
    return function


def open_responder(
    role: str,
    source: str,
    model: str | None,
    key_env: str | None,
    sampling: Sampling,
    device: torch.device,
    **connection: Any,
) -> Responder:
    """`source` is a folder, a hub id or an endpoint's URL. `role` starts the names of the flags."""
    if "://" not in source:
        if model or key_env:
            raise ValueError(f"--{role}_model and --{role}_key_env are for an endpoint, and --{role} is no URL.")
        return LocalModel.from_pretrained(source, sampling, device)
    if not model:
        raise ValueError(f"--{role} is a URL, so name the model that it serves with --{role}_model.")
    if key_env and key_env not in os.environ:
        # Not quoted, in case it is the key itself.
        raise ValueError(f"--{role}_key_env must name an environment variable that is set.")
    return Endpoint(source, model, os.environ[key_env] if key_env else None, sampling, **connection)
