"""Training and serving across two network namespaces."""

import pytest
import rank_training
import ranks
import servers
import two_hosts

from mla_moe import MlaMoeForCausalLM


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return ranks.with_shallow_model(tmp_path_factory.mktemp("hosts"))


@pytest.fixture(scope="module")
def alone(root):
    model = MlaMoeForCausalLM.from_pretrained(root / "model")
    replies = [servers.greedy(model, prompt, 6) for prompt in two_hosts.PROMPTS]
    return rank_training.train(root / "model", root / "alone", **rank_training.ADAMW), replies


@pytest.fixture(scope="module")
def results(root, alone):  # that first, so that no rank keeps the others waiting while it compiles the kernels
    if isinstance(results := ranks.run_apart(two_hosts.everything, root / "model", root / "run"), str):
        pytest.skip(f"This test may not make network namespaces here: {results}")
    return results


def test_a_cut_link_ends_every_rank_with_an_error(results):
    assert (results["cut"], results["checkpoints"]) == ([1] * 4, ["checkpoint-2"])


def test_the_run_then_resumes_to_the_result_of_one_process(root, results, alone):
    rank_training.assert_same_run(root / "run", results["resumed"], root / "alone", alone[0])


def test_one_host_prefills_and_both_decode(results, alone):
    assert results["replies"] == alone[1]
