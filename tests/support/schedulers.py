"""A scheduler without HTTP: requests for it, and the replies in its events."""

from collections import defaultdict

import tiny

from mla_moe.serving.messages import EngineRequest, SamplingParams, TokenOutput
from mla_moe.serving.scheduler import Scheduler
from mla_moe.serving.scheduler_config import SchedulerConfig

MODEL = tiny.model()
MODEL.lm_head.weight.data[6:] *= 0.1  # with so few likely tokens, even untrained modules often guess right
SHARED = tiny.tokens(70, seed=99).tolist()


def request(number, length=9, shared=0, n=1, tokens=6, **sampling):
    prompt = SHARED[:shared] + tiny.tokens(length, seed=number).tolist()
    return EngineRequest(number, prompt, n, tokens, SamplingParams(**{"logprobs": 1} | sampling))


def finish(scheduler, *steps):
    """All events, of some steps' commands and of the steps that follow."""
    events = [event for commands in steps for event in scheduler.step(commands)]
    while not scheduler.is_idle:
        events += scheduler.step([])
    return events


def replies(events):
    outputs = defaultdict(list)
    for event in events:
        if isinstance(event, TokenOutput):
            outputs[event.id, event.choice].append((event.token, event.logprobs))
    return dict(outputs)


def alone(requests, model=MODEL):
    return {key: reply for each in requests for key, reply in replies(finish(fresh(model), [each])).items()}


def fresh(model=MODEL, budget=400, **config):
    return Scheduler(model, SchedulerConfig(budget, **config))


def assert_all_released(scheduler):
    assert scheduler.cache.in_use == 0
    assert scheduler.runner.drafter is None or scheduler.runner.drafter.pool.taken == 1
    assert scheduler.runner.pool.capacity <= scheduler.config.slots + 1
