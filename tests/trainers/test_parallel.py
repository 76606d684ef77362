"""The other trainers and precisions, and the command, on two ranks."""

import json

import pytest
import rank_trainers as job
import rank_training
import ranks
import scaled
import tiny
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from torch.testing import assert_close

from mla_moe import MlaMoeForCausalLM
from mla_moe.modeling.parallel import Layout
from mla_moe.modeling.parallel.estimate import Workload
from mla_moe.modeling.parallel.planning import Planner


def config():
    return tiny.config(**ranks.FIELDS, dtype=torch.float32)


def assert_same_files(folder, expected):
    assert_close(scaled.stored(folder), scaled.stored(expected), atol=5e-5, rtol=0)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("spread")
    ranks.saved(root / "model")
    ranks.saved(root / "even", n_group=1, topk_group=1)
    (root / "data.jsonl").write_text("".join(json.dumps({"text": "word " * n}) + "\n" for n in range(1, 9)))
    return root


@pytest.fixture(scope="module")
def results(root):
    return ranks.run(2, job.everything, root, config())


@pytest.fixture(scope="module")
def pretraining_losses(root):
    return job.pretrain(root / "alone")


@pytest.mark.parametrize("name", job.PRETRAINED)
def test_pretraining_and_its_average_are_those_of_one_process(root, results, pretraining_losses, name):
    assert results[0][name] == pytest.approx(pretraining_losses, abs=5e-5)
    assert_same_files(root / name, root / "alone")
    assert_same_files(root / name / "ema", root / "alone" / "ema")


@pytest.mark.parametrize(("method", "lora"), job.WITH_REFERENCE)
def test_a_trainer_with_a_reference_takes_the_steps_that_it_takes_under_ddp(root, results, method, lora):
    assert_same_files((runs := root / f"{method}, {lora}") / "expert and sharded", runs / "data")
    trained, start = scaled.stored(runs / "data"), scaled.stored(root / "model")
    moved = [each - start.get(name, 0) for name, each in trained.items() if name in start or "lora_B" in name]
    assert max(each.abs().max() for each in moved) > 5e-4


def test_lower_precisions_follow_fp32(root, results):
    expected = [log["loss"] for log in rank_training.train(root / "model", root / "fp32", **rank_training.SGD)[0]]
    for name in job.PRECISIONS:
        losses = [log["loss"] for log in results[0][name]]
        assert losses != pytest.approx(expected, abs=5e-5)
        assert losses == pytest.approx(expected, rel=0.03)
    assert scaled.stored(root / "bf16")["lm_head.weight"].dtype == torch.bfloat16


def test_a_new_model_too_large_for_one_rank_is_the_same_under_every_layout(root, results):
    job.draw(config(), root / "drawn alone", Layout())
    assert_same_files(root / "drawn", root / "drawn alone")
    drawn, usual = MlaMoeForCausalLM.from_pretrained(root / "drawn").state_dict(), MlaMoeForCausalLM(config())
    for name, weight in usual.state_dict().items():
        assert_close(torch.std_mean(drawn[name]), torch.std_mean(weight), atol=0.04, rtol=0)


def test_no_rank_draws_the_whole_adapter_of_a_large_model(root, results):
    assert [own["adapter"] for own in results] == [{"meta"}] * 2
    assert_same_files(root / "adapter", root / "adapter again")
    drawn, start = scaled.stored(root / "adapter"), scaled.stored(root / "model")
    usual = get_peft_model_state_dict(get_peft_model(tiny.model(**ranks.FIELDS), LoraConfig(r=2)))
    for name, factor in usual.items():
        assert drawn[name].shape == factor.shape
        assert_close(drawn[name].abs().max(), factor.abs().max(), atol=0, rtol=0.25)
    router = "model.layers.1.mlp.gate.weight"
    assert drawn[f"base_model.model.{router}"].equal(start[router])


def test_ranks_share_the_tokenizing_and_pack_the_rows_of_one_process(results):
    rows, documents = job.packed_rows()
    for own_rows, own_documents in (own["rows"] for own in results):
        assert own_rows == rows
        assert own_documents < 0.6 * documents


def test_the_command_leaves_a_model(root, results):
    job.command(root / "model", root / "data.jsonl", root / "command alone")
    assert_same_files(root / "command", root / "command alone")
    assert (root / "command" / "tokenizer.json").is_file()
    assert not list((root / "command").glob("*partial*"))


def test_the_plan_foretells_the_bytes_of_dispatch(results):
    work = Workload(rows=4, length=32, dtype="float32")
    plan = Planner(tiny.config(**ranks.FIELDS, n_group=1, topk_group=1), work).plan(Layout(expert_parallel=2), 2)
    sent = sum(own["sent"] for own in results) / 2
    assert plan.traffic["experts, within a node"] == pytest.approx(sent, rel=0.1)
