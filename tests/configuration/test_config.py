import json

import pytest
import runs
import tiny
from transformers import AutoConfig, AutoModelForCausalLM, DeepseekV3Config, Trainer, TrainingArguments

from mla_moe import MlaMoeConfig
from mla_moe.configuration import FAMILY
from mla_moe.configuration.relative import DenseConfig

# Of DeepSeek-V3, V2-Lite, Kimi-K2 and Moonlight, less those that name classes, code and quantisation.
RELEASED_FIELDS = """
attention_bias attention_dropout aux_loss_alpha bos_token_id eos_token_id ep_size first_k_dense_replace hidden_act
hidden_size initializer_range intermediate_size kv_lora_rank max_position_embeddings model_type moe_intermediate_size
moe_layer_freq n_group n_routed_experts n_shared_experts norm_topk_prob num_attention_heads num_experts_per_tok
num_hidden_layers num_key_value_heads num_nextn_predict_layers pretraining_tp q_lora_rank qk_nope_head_dim
qk_rope_head_dim rms_norm_eps rope_scaling rope_theta routed_scaling_factor scoring_func seq_aux tie_word_embeddings
topk_group topk_method torch_dtype transformers_version use_cache v_head_dim vocab_size
"""


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("num_experts_per_tok", 7),
        ("num_experts_per_tok", 0),
        ("n_group", 5),
        ("topk_group", 5),
        ("qk_rope_head_dim", 7),
        ("kv_lora_rank", 0),
        ("q_lora_rank", 0),
        ("num_nextn_predict_layers", -1),
        ("mtp_loss_weight", float("nan")),
        ("bias_update_speed", -0.1),
        ("scoring_func", "softmax"),
        ("hidden_act", "gelu"),
    ],
)
def test_an_impossible_config_names_its_field(field, value):
    with pytest.raises(ValueError, match=field):
        tiny.config(**{field: value})


def test_an_impossible_override_names_its_field(folder):
    with pytest.raises(ValueError, match="num_experts_per_tok"):
        AutoModelForCausalLM.from_pretrained(folder, num_experts_per_tok=7)


def test_defaults_of_the_objective():
    config = MlaMoeConfig()
    settings = config.mtp_loss_weight, config.balance_loss_weight, config.bias_update_speed, config.detach_mtp
    assert settings == (0.3, 0.0001, 0, False)


def test_a_saved_config_keeps_our_fields_and_names_no_remote_code(tmp_path):
    tiny.config(detach_mtp=True, auto_map={"AutoConfig": "absent.Config"}).save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    assert "auto_map" not in saved
    assert (saved["model_type"], saved["num_nextn_predict_layers"]) == ("deepseek_v3", 2)
    assert AutoConfig.from_pretrained(tmp_path).detach_mtp


def saved_fields(config, folder):
    config.save_pretrained(folder)
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize(
    "member", [each for each in FAMILY if not (issubclass(each, DenseConfig) or each.stacks_experts)]
)
def test_a_saved_config_has_every_released_field(member, tmp_path):
    saved = saved_fields(member(num_attention_heads=4, dtype="bfloat16"), tmp_path)
    assert saved.keys() >= set(RELEASED_FIELDS.split())
    router = ("softmax", "greedy") if member.model_type == "deepseek_v2" else ("sigmoid", "noaux_tc")
    assert (saved["scoring_func"], saved["topk_method"]) == router
    assert (saved["moe_layer_freq"], saved["num_key_value_heads"], saved["torch_dtype"]) == (1, 4, "bfloat16")
    assert saved_fields(AutoConfig.from_pretrained(tmp_path), tmp_path) == saved


@pytest.mark.parametrize(("method", "groups"), [("greedy", (1, 1)), ("group_limited_greedy", (4, 2))])
def test_a_setting_that_the_model_ignores_is_not_saved_for_others_to_obey(method, groups, tmp_path):
    config = AutoConfig.for_model("deepseek_v2", topk_method=method, n_group=4, topk_group=2, norm_topk_prob=True)
    saved = saved_fields(config, tmp_path)
    assert (saved["topk_method"], saved["n_group"], saved["topk_group"]) == (method, *groups)
    assert saved["norm_topk_prob"] is False
    assert AutoConfig.from_pretrained(tmp_path).routing_rule() == config.routing_rule()


@pytest.mark.parametrize("scaling", [None, {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}])
def test_rope_is_saved_once_under_the_released_names(scaling, tmp_path):
    config = MlaMoeConfig(rope_theta=5e4, rope_scaling=scaling and dict(scaling))
    saved = saved_fields(config, tmp_path)
    assert saved["rope_theta"] == 5e4 and "rope_parameters" not in saved
    assert saved["rope_scaling"] == (scaling and scaling | {"rope_type": "yarn"})
    for reader in (MlaMoeConfig, DeepseekV3Config):
        assert reader.from_pretrained(tmp_path).rope_parameters == config.rope_parameters


def test_the_stock_trainer_resumes_a_model_with_yarn(common):
    yarn = {"rope_type": "yarn", "factor": 2.0, "rope_theta": 5e4}
    rows = [{"input_ids": runs.ROWS[0], "labels": runs.ROWS[0]}]
    for steps, resume in [(1, False), (2, True)]:
        args = TrainingArguments(**common | {"save_strategy": "steps", "max_steps": steps})
        trainer = Trainer(tiny.model(rope_parameters=dict(yarn)), args, train_dataset=rows)
        trainer.train(resume)
    assert [entry["step"] for entry in trainer.state.log_history if "loss" in entry] == [1, 2]
    saved = AutoConfig.from_pretrained(f"{args.output_dir}/checkpoint-2")
    assert saved.rope_parameters.items() >= yarn.items() and saved.scoring_func == "sigmoid"
