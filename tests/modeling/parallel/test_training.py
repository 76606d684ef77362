"""Three steps under each layout, with other data on each rank, against one process."""

import shutil
from pathlib import Path

import pytest
import rank_training as job
import ranks
import scaled
import tiny
from torch.testing import assert_close

from mla_moe import MlaMoeForCausalLM

RECIPES = {
    "sgd": job.SGD,
    "lora": job.SGD | {"lora": True},
    "adamw": job.ADAMW,
    "lora adamw": job.ADAMW | {"lora": True},
}
CHECKPOINTING = {"activation_checkpointing": True}
ZERO, DEFERRING = {"shard_optimizer": True}, {"defer_weight_gradients": True}
# Each case's count of ranks, recipe and layout.
CASES = {
    "data": (2, "sgd", {}),
    "sharded": (4, "sgd", {"sharded_parallel": 2, "gradient_accumulation_steps": 2}),  # HSDP
    "zero-1": (2, "adamw", ZERO),
    "tensor": (2, "sgd", {"tensor_parallel": 2}),
    "expert": (2, "sgd", {"expert_parallel": 2}),
    "pipeline": (2, "sgd", {"pipeline_parallel": 2, "micro_batches": 5, "stage_layers": [1, 1, 1, 2]}),
    "two nodes": (4, "sgd", {"expert_parallel": 4, "ranks_per_node": 2} | CHECKPOINTING),
    "expert, pipeline": (4, "sgd", {"expert_parallel": 2, "pipeline_parallel": 2} | ZERO | DEFERRING | CHECKPOINTING),
    "expert, sharded, tensor": (4, "sgd", {"expert_parallel": 2, "sharded_parallel": 2, "tensor_parallel": 2}),
    "lora, expert, tensor, data": (4, "lora adamw", {"expert_parallel": 2, "tensor_parallel": 2} | ZERO),
    "lora, pipeline, sharded": (4, "lora", {"pipeline_parallel": 2, "sharded_parallel": 2} | CHECKPOINTING),
}
KILLED = {"expert_parallel": 2, "sharded_parallel": 4}
# The run whose second step each goes on from, on two ranks.
RESUMED = {
    "killed": ("adamw", {"tensor_parallel": 2, "expert_parallel": 2}),
    "adamw": ("adamw", {"pipeline_parallel": 2, "micro_batches": 4}),
    "zero-1": ("adamw", {"tensor_parallel": 2} | ZERO),
    "lora, expert, tensor, data": ("lora adamw", {"sharded_parallel": 2}),
}
# 5824aab's first two steps, on two ranks with expert parallelism, and its result. The model's were sharded as well, and
# the adapter's had tensor parallelism.
OLD_RUNS = Path(__file__).with_name("runs-of-5824aab.tar.xz")
FROM_OLD = {"adamw": ZERO, "lora adamw": {"expert_parallel": 2}}
IDLE = "model.layers.2.mlp.experts.11.up_proj.weight"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """In one layer, no token goes to the upper half of the experts, and so to the upper half of the ranks."""
    root = tmp_path_factory.mktemp("spread")
    model = MlaMoeForCausalLM.from_pretrained(ranks.saved(root / "model"))
    model.model.layers[2].mlp.gate.e_score_correction_bias[6:] = -10
    model.save_pretrained(root / "model")
    return root


@pytest.fixture(scope="module")
def alone(root):
    return job.train_each(root / "model", root, RECIPES)


@pytest.fixture(scope="module")
def exit_codes(root):
    (root / "store").mkdir()
    processes = ranks.start(
        4, root / "store", job.train_until_killed, root / "model", root / "killed", job.ADAMW | KILLED
    )
    processes[-1].join(300)
    return ranks.exit_codes(processes, seconds=30)


@pytest.fixture(scope="module")
def spread(root, alone, exit_codes):
    settings = {count: {} for count in (4, 2)}
    for name, (count, recipe, layout) in CASES.items():
        settings[count][name] = RECIPES[recipe] | layout
    for name, (recipe, layout) in RESUMED.items():
        settings[2][f"from {name}"] = RECIPES[recipe] | layout | {"resume": root / name / "checkpoint-2"}
    shutil.unpack_archive(OLD_RUNS, root / "old", filter="data")
    for recipe, layout in FROM_OLD.items():
        old = {"model": root / "old" / "model", "resume": root / "old" / recipe / "checkpoint-2"}
        settings[2][f"old {recipe}"] = RECIPES[recipe] | layout | old
    jobs = [ranks.run(count, job.train_each, root / "model", root, own) for count, own in settings.items()]
    return jobs[0][-1] | jobs[1][-1]


def assert_same_run(root, name, result, recipe, alone):
    job.assert_same_run(root / name, result, root / recipe, alone[recipe])


@pytest.mark.parametrize("name", CASES)
def test_a_layout_gives_the_losses_weights_and_biases_of_one_process(root, spread, alone, name):
    assert_same_run(root, name, spread[name], CASES[name][1], alone)
    assert spread[name].logs[-1]["num_tokens"] == sum(map(len, job.ROWS))


def test_some_ranks_got_no_token_and_the_rest_learned(root, spread):
    before, after = scaled.stored(root / "model"), scaled.stored(root / "two nodes")
    assert after[IDLE].equal(before[IDLE])
    for name in (IDLE.replace(".11.", ".0."), "model.layers.4.mlp.gate.e_score_correction_bias"):
        assert (after[name] - before[name]).abs().max() > 5e-4


def test_the_result_is_an_ordinary_folder_that_all_ranks_wrote(root, spread):
    folder = root / "expert, pipeline"
    assert len(list(folder.glob("*.safetensors"))) == 4
    assert scaled.config_of(root / "sharded") == scaled.config_of(root / "sgd")
    ids = tiny.tokens(2, 6)
    assert_close(tiny.stock(folder)(ids).logits, tiny.stock(root / "sgd")(ids).logits, atol=1e-3, rtol=0)


def test_a_killed_rank_ends_the_others_with_an_error(exit_codes):
    assert exit_codes == [1, 1, 1, -9]


@pytest.mark.parametrize("name", RESUMED)
def test_a_run_resumes_under_another_layout(root, spread, alone, name):
    assert_same_run(root, f"from {name}", spread[f"from {name}"], RESUMED[name][0], alone)


@pytest.mark.parametrize("recipe", FROM_OLD)
def test_a_checkpoint_of_5824aab_resumes_under_another_layout(root, spread, recipe):
    assert_close(scaled.stored(root / f"old {recipe}"), scaled.stored(root / "old" / recipe), atol=5e-5, rtol=0)


def test_under_zero_1_a_rank_keeps_only_its_share_of_the_optimizers_state(spread, alone):
    assert spread["zero-1"].state_size == pytest.approx(alone["adamw"].state_size / 2, rel=0.02)


def test_a_pipeline_defers_weight_gradients_and_overlaps_a_pairs_all_to_alls(spread):
    assert spread["pipeline"].deferred > 0
    assert spread["lora, pipeline, sharded"].deferred == 0
    assert (spread["expert"].most_in_flight, spread["expert, pipeline"].most_in_flight) == (1, 2)


def test_one_process_resumes_a_spread_run(root, exit_codes, alone):
    shutil.copytree(root / "killed", root / "by one")
    run = job.trainer(root / "model", root / "by one", **job.ADAMW)
    run.train(resume_from_checkpoint=True)
    expected = MlaMoeForCausalLM.from_pretrained(root / "adamw")
    assert_close(run.model.state_dict(), expected.state_dict(), atol=5e-5, rtol=0)
    assert {int(state["step"]) for state in run.optimizer.state.values()} == {3}
