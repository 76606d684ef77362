"""Estimates a layout's costs on its most loaded device, and searches for the smallest layout that fits."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from transformers.utils.logging import tqdm

from mla_moe.configuration import MlaMoeConfig
from mla_moe.modeling.parallel.estimate import Device, Workload, check_count, kinds_of
from mla_moe.modeling.parallel.layout import Layout
from mla_moe.modeling.parallel.memory import peak_memory
from mla_moe.modeling.parallel.traffic import traffic

MAX_RANKS = 4096


@dataclass
class Plan:
    """`memory` and `traffic` are in bytes, and each is that of the device that has the most."""

    ranks: int
    layout: Layout
    memory: dict[str, float]
    traffic: dict[str, float]
    bubble: float
    tokens: int  # of all devices, in the time that `traffic` covers


def _powers_of_two(most: int) -> list[int]:
    return [2**power for power in range(most.bit_length())]


class Planner:
    """Plans layouts for the model of `config` and the job `work`."""

    def __init__(self, config: MlaMoeConfig, work: Workload) -> None:
        self.config, self.work, self.kinds = config, work, kinds_of(config, work)

    def _devices(self, layout: Layout, ranks: int) -> Iterator[Device]:
        check_count("The number of devices", ranks)
        layout.check(self.config, ranks)
        check_count("micro_batches", layout.micro_batches or 1)
        if self.work.task == "generate" and layout.pipeline_parallel > 1:
            raise ValueError("A pipeline only trains: pipeline_parallel must be 1 to generate.")
        for position in range(layout.pipeline_parallel):
            yield Device(self.config, self.work, self.kinds, layout, ranks, position)

    def plan(self, layout: Layout, ranks: int) -> Plan:
        """The costs of `layout` on `ranks` devices."""
        devices, work = list(self._devices(layout, ranks)), self.work
        memory, sent = (max(map(cost, devices), key=lambda each: sum(each.values())) for cost in (peak_memory, traffic))
        tokens = devices[0].tokens * devices[0].micro_batches * work.gradient_accumulation_steps
        batches = ranks // (layout.tensor_parallel * layout.pipeline_parallel)
        return Plan(
            ranks, layout, memory, sent, devices[0].bubble, batches * (tokens if devices[0].trains else work.rows)
        )

    def smallest(self, memory: float, like: Layout) -> Plan | None:
        """The power-of-two layout with the fewest ranks, and then the least traffic per token, that fits.

        Args:
            memory: Each device's bytes.
            like: Gives `ranks_per_node` and `fp8_dispatch`.
        """
        for ranks in tqdm(_powers_of_two(MAX_RANKS), desc="Searching", unit="size", leave=False, delay=1):
            plans = [
                self.plan(layout, ranks) for layout in self._layouts(ranks, like) if self._fits(layout, ranks, memory)
            ]
            if plans:
                return min(plans, key=lambda plan: sum(plan.traffic.values()) / plan.tokens / (1 - plan.bubble))
        return None

    def _layouts(self, ranks: int, like: Layout) -> Iterator[Layout]:
        """A tensor group stays on one node."""
        degrees, widest = _powers_of_two(ranks), min(ranks, like.ranks_per_node or ranks)
        for expert, tensor, sharded, pipeline in product(degrees, _powers_of_two(widest), degrees, degrees):
            layout = Layout(expert, tensor, sharded, pipeline, ranks_per_node=like.ranks_per_node)
            layout.fp8_dispatch = like.fp8_dispatch and expert > 1
            yield layout
            if sharded == 1 and self.work.task != "generate":
                yield replace(layout, shard_optimizer=True)

    def _fits(self, layout: Layout, ranks: int, memory: float) -> bool:
        try:
            return all(sum(peak_memory(device).values()) <= memory for device in self._devices(layout, ranks))
        except ValueError:  # no such layout
            return False
