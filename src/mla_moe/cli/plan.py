"""`mla-moe plan`"""

import json as json_format
from dataclasses import asdict
from pathlib import Path

from mla_moe.cli.settings import parse_settings
from mla_moe.configuration import MlaMoeConfig
from mla_moe.configuration.presets import PRESETS
from mla_moe.loading import ModelSource
from mla_moe.modeling.parallel.estimate import Workload
from mla_moe.modeling.parallel.layout import DEGREES, Layout
from mla_moe.modeling.parallel.planning import MAX_RANKS, Plan, Planner

_GIB = 2**30
_RANKS_PER_NODE = 8


def run(model: str, devices: int | None, memory: float, json: bool, settings: list[str]) -> None:
    layout, work = parse_settings([Layout, Workload], settings, ranks_per_node=_RANKS_PER_NODE)
    if not 0 < memory < float("inf"):
        raise ValueError(f"--memory must be a positive number of GiB, not {memory}.")
    is_preset = model in PRESETS and not Path(model).exists()
    config = PRESETS[model].model_config() if is_preset else MlaMoeConfig.from_pretrained(ModelSource(model).base)
    layout.check(config, ranks := devices or max(1, layout.forward_group_size * layout.pipeline_parallel))
    planner = Planner(config, work)
    asked = planner.plan(layout, ranks) if devices or ranks > 1 else None
    smallest = planner.smallest(memory * _GIB, layout)
    if json:
        plans = {"layout": asked, "smallest": smallest}
        print(json_format.dumps({name: plan and asdict(plan) for name, plan in plans.items()}, indent=2))
        return
    if asked is not None:
        verdict = "fits" if sum(asked.memory.values()) <= memory * _GIB else "does not fit"
        print(f"{_flags(asked)}: {verdict} in {memory:g} GiB\n{_costs(asked, work)}\n")
    if smallest is None:
        print(f"No layout of up to {MAX_RANKS:,} devices fits in {memory:g} GiB. Try fewer or shorter rows.")
    else:
        print(f"The smallest layout that fits in {memory:g} GiB is {_flags(smallest)}")
        if asked is None:
            print(_costs(smallest, work))


def _flags(plan: Plan) -> str:
    flags = [f" --{name} {value}" for name in DEGREES if (value := getattr(plan.layout, name)) > 1]
    flags += [" --shard_optimizer"] * plan.layout.shard_optimizer
    return f"{plan.ranks:,} device{'s' * (plan.ranks > 1)}{''.join(flags)}"


def _size(count: float) -> str:
    return f"{count / _GIB:9,.1f} GiB" if count >= _GIB else f"{count / 2**20:9,.1f} MiB"


def _costs(plan: Plan, work: Workload) -> str:
    period = "new token of each row" if work.task == "generate" else f"step of {plan.tokens:,} tokens"
    lines = []
    for title, parts in {"Peak memory per device": plan.memory, f"Sent per device and {period}": plan.traffic}.items():
        lines.append(f"{title:<52}{_size(sum(parts.values()))}")
        lines += [f"  {name:<50}{_size(count)}" for name, count in parts.items() if count]
    return "\n".join([*lines, f"{'Pipeline bubble':<52}{plan.bubble:11.1%}"])
