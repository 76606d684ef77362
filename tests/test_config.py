import json

import pytest
import tiny
from transformers import AutoConfig, AutoModelForCausalLM

from mla_moe import MlaMoeConfig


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
