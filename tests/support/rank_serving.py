"""What the serving tests run on each rank."""

from unittest import mock

import tiny

from mla_moe.modeling.parallel import Layout, load_part, part_of
from mla_moe.modeling.parallel.collectives import AllToAll
from mla_moe.serving.distributed_engine import DistributedEngine
from mla_moe.serving.messages import EngineRequest
from mla_moe.serving.scheduler_config import SchedulerConfig


def attention_in_flight(folder):
    """Without overlap and with it: for each attention call in serving, whether tokens were travelling meanwhile."""
    return [_trace(folder, overlap) for overlap in (False, True)]


def _trace(folder, overlap):
    part, trace = part_of(load_part(folder, Layout(expert_parallel=2, overlap=overlap))), []
    part.dispatcher.set_delay(0.002)
    engine = DistributedEngine(part, SchedulerConfig(2000))
    with (
        mock.patch.object(AllToAll, "__init__", autospec=True, side_effect=AllToAll.__init__) as departures,
        mock.patch.object(AllToAll, "wait", autospec=True, side_effect=AllToAll.wait) as arrivals,
    ):
        for layer in part.model.base_model.layers[2:]:  # those that follow a layer with experts
            layer.self_attn.register_forward_hook(lambda *_: trace.append(departures.call_count > arrivals.call_count))
        if part.mesh.world.get_local_rank():
            engine.follow()
        else:
            for number in range(4):
                engine.send(EngineRequest(number, tiny.tokens(20, seed=number).tolist(), max_tokens=3))
            engine.run(lambda _, stats: stats.running or engine.stop())
    return trace
