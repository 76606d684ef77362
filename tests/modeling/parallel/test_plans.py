"""What needs no second rank: placing experts, refusing layouts, and `mla-moe plan`."""

import json
from contextlib import nullcontext

import pytest
import ranks
import runs
import scaled
import tiny
import torch
from commands import train
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file, save_file

from mla_moe import MlaMoeForCausalLM
from mla_moe.cli import main
from mla_moe.configuration.presets import PRESETS
from mla_moe.modeling.parallel import Layout, distribute, load_part, loading_hollow, plan_placement
from mla_moe.modeling.parallel.estimate import Workload, kinds_of
from mla_moe.modeling.parallel.memory import DITHER_BYTES
from mla_moe.modeling.parallel.planning import Planner
from mla_moe.modeling.parallel.plans import split_of
from mla_moe.trainers.precision import _dither

# From the README of DeepSeek's EPLB: two layers' loads, and their slots under each policy.
LOADS = [[90, 132, 40, 61, 104, 165, 39, 4, 73, 56, 183, 86], [20, 107, 104, 64, 19, 197, 187, 157, 172, 86, 16, 27]]
HIERARCHICAL = [[5, 6, 5, 7, 8, 4, 3, 4, 10, 9, 10, 2, 0, 1, 11, 1], [7, 10, 6, 8, 6, 11, 8, 9, 2, 4, 5, 1, 5, 0, 3, 1]]
# The same loads, worked through its description of the global policy.
GLOBAL = [[10, 6, 10, 7, 0, 2, 11, 4, 5, 9, 5, 4, 8, 3, 1, 1], [1, 10, 2, 4, 5, 11, 5, 0, 6, 7, 6, 3, 8, 8, 9, 7]]


@pytest.mark.parametrize(("groups", "expected"), [(4, HIERARCHICAL), (1, GLOBAL), (3, GLOBAL)])
def test_the_published_placements(groups, expected):
    assert [plan_placement(load, slots=16, ranks=8, nodes=2, groups=groups) for load in LOADS] == expected


@given(st.lists(st.integers(0, 500), min_size=12, max_size=12), st.sampled_from([12, 16, 24]), st.sampled_from([1, 2]))
def test_every_expert_has_a_slot_and_a_group_has_one_node(load, slots, nodes):
    placed = plan_placement(load, slots, ranks=4, nodes=nodes, groups=4)
    assert (len(placed), set(placed)) == (slots, set(range(12)))
    assert len({(expert // 3, slot * nodes // slots) for slot, expert in enumerate(placed)}) == 4


@pytest.mark.parametrize(
    ("fields", "count", "message"),
    [
        ({"expert_parallel": 0}, 1, "expert_parallel must be at least 1"),
        ({"expert_parallel": 3}, 4, r"expert_parallel \(3\) must divide the number of ranks \(4\)"),
        ({"tensor_parallel": 2, "pipeline_parallel": 2}, 2, r"pipeline_parallel \(2\) times tensor_parallel \(2\)"),
        ({"expert_parallel": 8}, 8, r"must divide n_routed_experts \(12\)"),
        ({"expert_parallel": 3, "sharded_parallel": 2}, 6, "one must divide the other"),
        ({"tensor_parallel": 3}, 3, r"must divide num_attention_heads \(4\)"),
        ({"pipeline_parallel": 3}, 3, "6 stages, two to a rank, and the model has only 5 layers"),
        ({"pipeline_parallel": 2, "stage_layers": [2, 2, 1, 0]}, 2, "4 positive counts that sum to 5"),
        ({"pipeline_parallel": 2, "micro_batches": 3}, 2, "at least the 4 stages"),
        ({"expert_parallel": 2, "redundant_experts": 3}, 2, "a multiple of expert_parallel"),
        ({"expert_parallel": 2, "redundant_experts": 10**9}, 2, "at most 12"),
        ({"sharded_parallel": 2, "shard_optimizer": True}, 2, "shard_optimizer cannot be combined"),
        ({"defer_weight_gradients": True}, 2, "need a pipeline_parallel above 1"),
        ({"fp8_dispatch": True}, 2, "needs an expert_parallel above 1"),
        ({"expert_parallel": 2, "sharded_parallel": 2, "overlap": True}, 2, "overlap cannot be combined"),
    ],
)
def test_an_impossible_layout_is_refused(fields, count, message):
    with pytest.raises(ValueError, match=message):
        Layout(**fields).check(tiny.config(**ranks.FIELDS), count)


def test_it_is_refused_before_any_weight_is_read(folder, common, tmp_path):
    (folder / "model.safetensors").write_bytes(b"no weights")
    with pytest.raises(ValueError, match="number of ranks"):
        load_part(folder, Layout(expert_parallel=2))
    with pytest.raises(ValueError, match="number of ranks"):
        runs.sft_trainer(str(folder), common | {"tensor_parallel": 3})
    with pytest.raises(SystemExit, match="number of ranks"):
        train("sft", folder, [{"text": "a"}], tmp_path / "tuned", "--pipeline_parallel", 2)


def test_a_hollow_model_holds_no_weights_until_it_is_spread(folder):
    with loading_hollow():
        model = MlaMoeForCausalLM.from_pretrained(folder)
    assert {tensor.untyped_storage().nbytes() for tensor in model.state_dict().values()} == {4}
    torch.testing.assert_close(distribute(model, Layout()).state_dict(), tiny.model().state_dict(), atol=0, rtol=0)


def test_an_adapter_that_was_made_from_a_hollow_model_is_refused(folder):
    with loading_hollow():
        model = MlaMoeForCausalLM.from_pretrained(folder)
    model = get_peft_model(model, LoraConfig(target_modules=["o_proj"]))
    wrapper = model.base_model.model.model.layers[0].self_attn.o_proj
    wrapper.lora_A["default"].weight.data.copy_(wrapper.weight[:8])
    with pytest.raises(ValueError, match="had not been read"):
        distribute(model, Layout())


def test_the_papers_61_layers_make_16_uneven_stages():
    config, layout = PRESETS["671b"].model_config(), Layout(pipeline_parallel=8)
    assert list(map(len, layout.layers_of_stages(config))) == [3, *[4] * 13, 3, 3]
    assert layout.layers_on(config, 0) == {None, 0, 1, 2, 58, 59, 60, 61}
    assert sum(len(layout.layers_on(config, position)) for position in range(8)) == 63


def test_the_plan_counts_the_models_own_tensors():
    assert kinds_of(PRESETS["671b"].model_config(num_nextn_predict_layers=0), Workload()).total() == 671_026_404_352
    adapted = get_peft_model(tiny.model(), LoraConfig(r=5))
    counts = kinds_of(tiny.config(), Workload("lora", lora_r=5))
    assert sum(count for kind, count in counts.items() if kind.trained) == adapted.get_nb_trainable_parameters()[0]


def test_the_smallest_layout_fits_and_none_of_half_its_size_does():
    planner, memory = Planner(PRESETS["16b"].model_config(), Workload()), 40 * 2**30
    smallest = planner.smallest(memory, Layout())
    assert sum(smallest.memory.values()) <= memory
    half = smallest.ranks // 2
    for layout in Layout(sharded_parallel=half), Layout(half, half), Layout(half, sharded_parallel=half):
        assert sum(planner.plan(layout, half).memory.values()) > memory


def test_in_the_papers_layout_zero_1_sends_little_and_deferring_shrinks_the_bubble():
    planner = Planner(PRESETS["671b"].model_config(), Workload(rows=60))
    sharded = planner.plan(Layout(64, 1, 256, 8), 2048)
    zero = planner.plan(Layout(64, 1, 1, 8, shard_optimizer=True, defer_weight_gradients=True), 2048)
    assert zero.traffic["shards"] == 0
    assert zero.traffic["replicas"] < sharded.traffic["shards"] / 100
    forward, backward, weights, stages = 1, 2, 1, 16
    idle = (stages / 2 - 1) * ((forward + backward) + backward - 3 * weights)  # the paper's table 2
    assert zero.bubble == pytest.approx(idle / (idle + 2 * 60 * (forward + backward)))


def test_modules_that_no_plan_names_are_replicated():
    assert split_of("model.layers.1.self_attn.q_b_proj.base_layer.weight") == ("tensor", 0)
    for name in ("indexer.q_b_proj", "indexer.wq_b", "indexer.weights_proj", "q_a_proj", "q_b_proj.lora_A.default"):
        assert split_of(f"model.layers.1.self_attn.{name}.weight") == (None, 0)


def test_only_the_files_that_make_the_model_are_read(folder):
    stale = {name: tensor + 1 for name, tensor in load_file(folder / "model.safetensors").items()}
    for name in ("a", "z"):
        save_file(stale, folder / f"{name}.safetensors")
    torch.testing.assert_close(load_part(folder, Layout()).state_dict(), tiny.model().state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("is_hollow", [False, True])
def test_a_tied_head_stays_tied(tmp_path, is_hollow):
    ranks.saved(tmp_path / "tied", tie_word_embeddings=True)
    with loading_hollow() if is_hollow else nullcontext():
        model = distribute(MlaMoeForCausalLM.from_pretrained(tmp_path / "tied"), Layout())
    assert model.lm_head.weight is model.model.embed_tokens.weight
    model.save_pretrained(tmp_path / "again")
    torch.testing.assert_close(scaled.stored(tmp_path / "again"), scaled.stored(tmp_path / "tied"), atol=0, rtol=0)


def test_what_an_interrupted_save_left_stays_out_of_an_adapter(tmp_path):
    (left := tmp_path / "partial-adapter" / "sharded").mkdir(parents=True)
    (left / "shard-00007-model-00001-of-00001.safetensors").write_bytes(b"cut short")
    model = get_peft_model(tiny.model(), LoraConfig(r=2, init_lora_weights=False))
    expected = get_peft_model_state_dict(model)
    distribute(model, Layout()).save_pretrained(tmp_path)
    torch.testing.assert_close(scaled.stored(tmp_path), expected, atol=0, rtol=0)


def test_the_command_prints_a_plan(folder, capsys):
    ranks.saved(folder)
    flags = [
        "plan",
        str(folder),
        "--devices",
        "4",
        "--pipeline_parallel",
        "2",
        "--expert_parallel",
        "2",
        "--rows",
        "10",
    ]
    main([*flags, "--json"])
    plans = json.loads(capsys.readouterr().out)
    assert plans["layout"]["bubble"] == pytest.approx(5 / 65)
    assert plans["smallest"]["ranks"] == 1
    main(flags)
    assert "4 devices --expert_parallel 2 --pipeline_parallel 2: fits in 80 GiB" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="number of ranks"):
        main([*flags, "--tensor_parallel", "4"])


@pytest.mark.parametrize(
    "name", ["devices", "rows", "length", "gradient_accumulation_steps", "lora_r", "micro_batches"]
)
def test_a_count_that_no_float_holds_is_refused(name):
    with pytest.raises(SystemExit, match=f"{name} must be from 1 to"):
        main(["plan", "16b", "--task", "lora", "--pipeline_parallel", "2", f"--{name}", str(10**400)])


def test_the_plan_counts_the_trainers_own_table():
    assert _dither(torch.device("cpu")).nbytes == DITHER_BYTES
