"""Each model type against its stock class."""

import dataclasses
import importlib

import pytest
import runs
import tiny
import torch
import transformers
from scaled import config_of, rewrite, stored
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

from mla_moe import MlaMoeForCausalLM

IDS = tiny.tokens(2, 9)
# The stock V2 class needs heads that divide the hidden size, and even widths.
FIELDS = {name: value for name, value in tiny.FIELDS.items() if name != "num_nextn_predict_layers"} | {
    "hidden_size": 45,
    "qk_nope_head_dim": 8,
    "kv_lora_rank": 20,
}
YARN = {"type": "yarn", "factor": 40, "mscale": 0.707, "mscale_all_dim": 0.707, "original_max_position_embeddings": 4}
PREFIXES = {"deepseek_v2": "DeepseekV2", "glm4_moe_lite": "Glm4MoeLite"}


def stock_class(model_type, kind="modeling", suffix="ForCausalLM"):
    module = importlib.import_module(f"transformers.models.{model_type}.{kind}_{model_type}")
    return getattr(module, PREFIXES[model_type] + suffix)


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("deepseek_v2", {"q_lora_rank": None, "rope_scaling": YARN, "max_position_embeddings": 160}),
        ("deepseek_v2", {"n_group": None, "topk_group": None, "norm_topk_prob": True}),
        ("deepseek_v2", {"topk_method": "group_limited_greedy", "routed_scaling_factor": 4.0}),
        ("glm4_moe_lite", {}),
        ("glm4_moe_lite", {"mlp_layer_types": ["dense", "dense", "sparse"], "rope_interleave": False}),
    ],
)
def test_a_type_matches_its_stock_class_and_saves_as_itself(model_type, fields, tmp_path):
    stock = stock_class(model_type)(stock_class(model_type, "configuration", "Config")(**FIELDS | fields))
    for name, parameter in stock.named_parameters():
        if name.endswith("gate.weight"):
            torch.nn.init.normal_(parameter, std=0.2)
    tiny.randomized(stock).set_experts_implementation("eager")
    stock.save_pretrained(tmp_path / "a")
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path / "a", output_loading_info=True)
    assert type(model) is MlaMoeForCausalLM and not any(report.values())
    assert_close(model(IDS).logits, stock(IDS).logits, atol=1e-4, rtol=0)
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    assert_close(model.generate(IDS, **options).logits, stock.generate(IDS, **options).logits, atol=1e-4, rtol=0)

    by_name = getattr(transformers, type(stock).__name__).from_pretrained(tmp_path / "a")  # as TRL loads
    assert type(by_name) is MlaMoeForCausalLM
    by_name.save_pretrained(tmp_path / "b")
    saved = config_of(tmp_path / "b")
    assert (saved["model_type"], saved["architectures"]) == (model_type, [type(stock).__name__])
    assert_close(stored(tmp_path / "b"), stored(tmp_path / "a"), atol=0, rtol=0)
    assert (
        type(stock).from_pretrained(tmp_path / "b", experts_implementation="eager")(IDS).logits.equal(stock(IDS).logits)
    )
    assert AutoModelForSequenceClassification.from_pretrained(tmp_path / "b")(IDS).logits.shape == (2, 2)


@pytest.mark.parametrize("model_type", PREFIXES)
def test_defaults_are_the_stock_classs(model_type):
    stock, ours = stock_class(model_type, "configuration", "Config")(), AutoConfig.for_model(model_type).to_dict()
    for field in dataclasses.fields(stock):
        if (value := getattr(stock, field.name)) is not None:
            assert ours.get(field.name, False) == value, field.name


@pytest.mark.parametrize("loader", [AutoModelForCausalLM, MlaMoeForCausalLM])
def test_kimi_k2_runs_no_remote_code_and_saves_as_deepseek_v3(loader, folder, tmp_path):
    auto_map = {"AutoConfig": "absent.Config", "AutoModelForCausalLM": "absent.Model"}
    rewrite(folder, model_type="kimi_k2", auto_map=auto_map)
    loader.from_pretrained(folder, trust_remote_code=True).save_pretrained(tmp_path / "out")
    assert config_of(tmp_path / "out")["model_type"] == "deepseek_v3" and "auto_map" not in config_of(tmp_path / "out")
    assert_close(tiny.stock(tmp_path / "out")(IDS).logits, tiny.model()(IDS).logits, atol=1e-4, rtol=0)


def test_v2_trains_with_a_balance_loss_on_its_softmax_scores(common):
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("deepseek_v2", **FIELDS)).train()
    out = model(IDS[:1], labels=IDS[:1], output_router_logits=True)
    loads = [
        torch.bincount(logits.topk(3).indices.flatten(), minlength=12) * 12 / 3 / 9 for logits in out.router_logits
    ]
    expected = sum(load @ logits.softmax(1).mean(0) for load, logits in zip(loads, out.router_logits, strict=True))
    assert_close(out.balance_loss, expected)
    assert "expert_overload" in runs.sft(model, common | runs.ONE_SGD_STEP).state.log_history[0]


@pytest.mark.parametrize(
    ("model_type", "field", "value"),
    [
        ("deepseek_v2", "scoring_func", "tanh"),
        ("deepseek_v2", "topk_method", "noaux_tc"),
        ("deepseek_v2", "mlp_bias", True),
        ("deepseek_v2", "bias_update_speed", 0.001),
        ("deepseek_v3", "index_topk", 2048),
        ("glm4_moe_lite", "mlp_layer_types", ["sparse", "dense", "sparse"]),
    ],
)
def test_what_a_type_does_not_implement_is_named(model_type, field, value):
    with pytest.raises(ValueError, match=field):
        AutoConfig.for_model(model_type, **FIELDS | {field: value})


@pytest.mark.parametrize("model_type", ["kimi_linear", "longcat_flash", "axk2", "hy_v4"])
def test_types_with_linear_attention_sinks_or_paired_blocks_are_left_to_transformers(model_type):
    config = AutoConfig.for_model(model_type)
    assert transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__module__.startswith("transformers.")
    with pytest.raises(ValueError, match=model_type):
        MlaMoeForCausalLM(config)
