"""TRL's own launch files, on two ranks. DeepSpeed's need `make test-deepspeed`."""

import functools
from importlib.util import find_spec

import pytest
import rank_launches as job
import rank_training
import ranks
import scaled
from torch.testing import assert_close

JOBS = {
    "fsdp2": ["adamw", "resumed", "lora", "bf16", "dpo"],
    "zero2": ["adamw"],
    "zero3": ["adamw", "resumed", "bf16", "dpo"],
}


def cases(*wanted):
    return pytest.mark.parametrize(
        ("launch", "name"), [(launch, name) for launch, names in JOBS.items() for name in names if name in wanted]
    )


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return ranks.with_shallow_model(tmp_path_factory.mktemp("launches"))


@pytest.fixture(scope="module")
def results(root):
    """By the launch, or by the recipe for one process. Each runs when it is first asked for."""

    @functools.cache
    def get(key):
        if key not in JOBS:
            return rank_training.train(root / "model", root / key, **{"adamw": job.ADAMW, "lora": job.LORA}[key])
        if key != "fsdp2" and not find_spec("deepspeed"):
            pytest.skip("DeepSpeed is not installed: `make test-deepspeed` runs this.")
        return ranks.run(2, job.everything, root, key, JOBS[key])[0]

    return get


@cases("adamw", "resumed", "lora")
def test_sft_gives_the_losses_weights_and_biases_of_one_process(root, results, launch, name):
    recipe = "lora" if name == "lora" else "adamw"
    result = results(launch)[name]
    rank_training.assert_same_run(root / launch / name, result, root / recipe, results(recipe))


@cases("bf16")
def test_in_the_files_own_bf16_the_losses_follow_and_the_biases_take_exact_steps(root, results, launch, name):
    for log, expected in zip(results(launch)[name].logs, results("adamw").logs, strict=True):
        for key in ("loss", "mtp_loss", "balance_loss"):
            assert log[key] == pytest.approx(expected[key], rel=0.03)
    bias = "model.layers.2.mlp.gate.e_score_correction_bias"
    steps = (scaled.stored(root / launch / name)[bias] - scaled.stored(root / "model")[bias]) / 0.01
    assert steps.abs().max() > 0.5
    assert_close(steps, steps.round(), atol=1e-3, rtol=0)


@cases("dpo")
def test_dpo_takes_the_steps_that_it_takes_under_ddp(root, results, launch, name):
    results(launch)
    trained, expected = (scaled.stored(root / launch / each) for each in (name, "dpo under ddp"))
    assert_close(trained, expected, atol=5e-5, rtol=0)
