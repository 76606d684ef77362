"""The fields of dataclasses as flags, and as the keys of a YAML file. A key is checked just as its flag is."""

import dataclasses
import re
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NoReturn

import yaml
from transformers import HfArgumentParser

from mla_moe.trainers.data.text import fault, lines

_FLOAT, _NULL = "tag:yaml.org,2002:float", "tag:yaml.org,2002:null"


class _Loader(yaml.SafeLoader):
    """PyYAML follows YAML 1.1, where 1e-5 is a string."""


_Loader.add_implicit_resolver(_FLOAT, re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789"))


class _Parser(HfArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def _unknown(name: str, known: Iterable[str], prefix: str = "") -> str:
    nearest = "".join(f" Did you mean {prefix}{each}?" for each in get_close_matches(name.lower(), known, 1))
    return f"{prefix}{name} is not a setting.{nearest}"


def _entries(file: Path) -> list[tuple[yaml.Node, yaml.Node, Any]]:
    """Each key, with its value as a node and as an object."""
    try:
        root = (loader := _Loader("".join(lines(file)))).get_single_node()
        if not isinstance(root, yaml.MappingNode):
            raise ValueError(f"{file} must hold settings, as in `learning_rate: 1e-5`.")
        return [(key, node, loader.construct_document(node)) for key, node in root.value]
    except yaml.MarkedYAMLError as error:
        raise fault(file, error.problem_mark.line + 1, f"this is not valid YAML: {error.problem}.") from None


def _read_config(file: Path, parser: _Parser, names: Sequence[str]) -> list[str]:
    """A single value becomes a flag, as it was typed: YAML would read `save_strategy: no` as false."""
    flags: dict[str, list[str]] = {}
    for key, node, value in _entries(file):
        name, line = str(key.value).strip().lower().replace("-", "_"), key.start_mark.line + 1
        if name not in names or name in flags:
            raise fault(file, line, f"{name} is set twice." if name in flags else _unknown(name, names))
        if isinstance(node, yaml.ScalarNode) and node.tag != _NULL:
            flags[name] = [f"--{name}={int(value) if node.tag == _FLOAT and value.is_integer() else node.value}"]
        elif not node.value and isinstance(node, yaml.ScalarNode):
            raise fault(file, line, f"{name} has no value. To unset it, write null.")
        else:
            flags[name] = []
            parser.set_defaults(**{name: value})
    return [flag for each in flags.values() for flag in each]


def parse_settings(classes: Sequence[type], flags: Sequence[str], config: Path | None = None, **defaults: Any) -> Any:
    """One of each class. Flags go before the config file, and that goes before `defaults`."""
    parser = _Parser(classes, allow_abbrev=False)
    parser.set_defaults(**defaults)
    names = [field.name for each in classes for field in dataclasses.fields(each) if field.init]
    flags = [*(_read_config(config, parser, names) if config else ()), *flags]
    if unknown := parser.parse_known_args(flags)[1]:
        name = unknown[0].partition("=")[0]
        raise ValueError(_unknown(name.lstrip("-"), names, "--" * name.startswith("-")))
    return parser.parse_args_into_dataclasses(flags, look_for_args_file=False)
