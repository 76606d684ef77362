"""What tells two workers' models apart, and what does not."""

import pytest
import runs
import tiny
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from mla_moe.cli import main
from mla_moe.loading import ModelSource
from mla_moe.serving.fingerprint import fingerprint as fingerprint_of


def fingerprint(folder):
    return fingerprint_of(ModelSource(str(folder)))


def test_a_copy_is_the_same_however_it_is_sharded(folder, tmp_path):
    AutoModelForCausalLM.from_pretrained(folder).save_pretrained(tmp_path / "shards", max_shard_size="100KB")
    main(["upload", str(folder), "--dry-run", str(tmp_path / "published")])
    assert fingerprint(tmp_path / "shards") == fingerprint(tmp_path / "published") == fingerprint(folder)


@pytest.mark.parametrize("part", ["layers.0.self_attn.kv_b_proj", "layers.2.mlp.experts.7.up", "e_score", "lm_head"])
def test_a_change_to_one_value_of_any_kind_of_tensor_shows(folder, part):
    before, tensors = fingerprint(folder), load_file(file := folder / "model.safetensors")
    next(each for name, each in tensors.items() if part in name).view(-1)[-1] += 1e-5
    save_file(tensors, file)
    assert fingerprint(folder) != before


def test_training_a_config_and_fp8_show(folder, common, tmp_path):
    runs.sft(str(folder), common | {"max_steps": 1, "learning_rate": 1e-6}).save_model(tmp_path / "tuned")
    (tmp_path / "tuned" / "config.json").write_bytes((folder / "config.json").read_bytes())
    tiny.model(rms_norm_eps=0.1).save_pretrained(tmp_path / "config")
    tiny.model(n_shared_experts=0).save_pretrained(tmp_path / "empty")
    main(["convert", str(folder), str(tmp_path / "fp8")])
    assert len({fingerprint(tmp_path / name) for name in ("model", "tuned", "config", "empty", "fp8")}) == 5


def test_an_adapter_counts_with_its_scale_and_its_base_but_not_their_paths(tmp_path):
    def adapted(name, alpha=8, change=0.0, base_change=0.0):
        base = tiny.model()
        base.lm_head.weight.data += base_change
        base.save_pretrained(tmp_path / name)
        model = get_peft_model(base, LoraConfig(lora_alpha=alpha, target_modules=["o_proj"]))
        model.active_peft_config.base_model_name_or_path = str(tmp_path / name)
        base.model.layers[1].self_attn.o_proj.lora_B["default"].weight.data += change
        model.save_pretrained(tmp_path / f"{name}-adapter")
        return fingerprint(tmp_path / f"{name}-adapter")

    assert (first := adapted("first")) == adapted("copy")
    others = adapted("scale", alpha=16), adapted("factor", change=1e-5), adapted("base", base_change=1e-5)
    assert len({first, fingerprint(tmp_path / "first"), *others}) == 5
