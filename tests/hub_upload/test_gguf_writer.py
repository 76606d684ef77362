"""benchmarks/gguf_agreement.py runs such files in llama.cpp itself."""

import json

import corpora
import pytest
import tiny
import torch
from gguf import GGUFReader, TokenType
from peft import LoraConfig, get_peft_model
from tokenizers import normalizers, pre_tokenizers
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, GenerationConfig, GgufConfig

from mla_moe import MlaMoeConfig, MlaMoeForCausalLM
from mla_moe.cli import main
from mla_moe.modeling.checkpoint.gguf.names import our_name
from mla_moe.tokenization import load_tokenizer

IDS = tiny.tokens(2, 9)
BLOCKS = {"hidden_size": 64, "moe_intermediate_size": 32, "kv_lora_rank": 32, "vocab_size": 340}
SMALL = {"num_hidden_layers": 2, "num_nextn_predict_layers": 1, "n_routed_experts": 8}
YARN = {
    "rope_type": "yarn",
    "factor": 40.0,
    "original_max_position_embeddings": 64,
    "mscale": 0.7,
    "mscale_all_dim": 0.7,
}
V2 = {"model_type": "deepseek_v2", "norm_topk_prob": False, "topk_method": "greedy"}


def convert(*arguments):
    main(["convert", *map(str, arguments)])


def saved(folder, **fields):
    """Its weights are exact in bf16."""
    torch.manual_seed(0)
    model = tiny.randomized(MlaMoeForCausalLM(MlaMoeConfig.from_dict(tiny.FIELDS | SMALL | fields))).bfloat16().float()
    model.save_pretrained(folder)
    return model


def contents(file):
    """The keys, and each tensor's type by our name."""
    reader = GGUFReader(file)
    types = {our_name(each.name): each.tensor_type.name for each in reader.tensors}
    return {key: field.contents() for key, field in reader.fields.items()}, types


def model_in(file):
    return AutoModelForCausalLM.from_pretrained(
        file, dtype=torch.float32, quantization_config=GgufConfig(dequantize=True)
    )


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"rope_parameters": YARN, "q_lora_rank": None, "rope_interleave": False},
        {"rope_interleave": False, "tie_word_embeddings": True, "n_group": 8, "topk_group": 4},
        V2,
    ],
)
def test_the_file_alone_describes_the_model(fields, tmp_path):
    model = saved(tmp_path / "model", **fields)
    convert(tmp_path / "model", tmp_path / "model.gguf")
    read = model_in(tmp_path / "model.gguf")
    assert_close(read(IDS).logits, model(IDS).logits, atol=1e-4, rtol=0)
    assert_close(read.train()(IDS, labels=IDS).mtp_loss, model.train()(IDS, labels=IDS).mtp_loss)


def test_names_and_keys_are_llama_cpps(tmp_path):
    model = saved(tmp_path / "model", rope_parameters=YARN)
    model.model.layers[2].embed_tokens = torch.nn.Embedding(tiny.VOCABULARY, 44)
    model.save_pretrained(tmp_path / "model")
    convert(tmp_path / "model", tmp_path / "model.gguf")
    shapes = {each.name: each.shape.tolist() for each in GGUFReader(tmp_path / "model.gguf").tensors}
    assert shapes.items() >= {"blk.0.attn_k_b.weight": [7, 19, 3], "blk.0.attn_v_b.weight": [19, 9, 3]}.items()
    assert shapes.items() >= {"blk.1.ffn_up_exps.weight": [44, 20, 8], "blk.1.exp_probs_b.bias": [8]}.items()
    mtp = {name.split(".")[3] for name in shapes if name.startswith("blk.2.nextn.")}
    assert mtp == {"eh_proj", "enorm", "hnorm", "shared_head_norm", "embed_tokens"}  # its head is the model's
    keys = contents(tmp_path / "model.gguf")[0]
    expected = {"block_count": 3, "nextn_predict_layers": 1, "expert_gating_func": 2, "expert_group_used_count": 2}
    expected |= {"attention.head_count_kv": 1, "attention.key_length": 25, "rope.scaling.yarn_log_multiplier": 0.07}
    assert {key: keys[f"deepseek2.{key}"] for key in expected} == pytest.approx(expected)


@pytest.mark.parametrize(("to", "error"), [("q8_0", 0.01), ("q4_0", 0.12)])
def test_matrices_are_quantized_and_routers_and_norms_are_not(to, error, tmp_path):
    saved(tmp_path / "model", **BLOCKS)
    convert(tmp_path / "model", tmp_path / "fp8")
    convert(tmp_path / "fp8", tmp_path / "model.gguf", "--to", to)
    types = contents(tmp_path / "model.gguf")[1]
    expected = {"mlp.experts.down_proj": to.upper(), "self_attn.q_a_proj": to.upper(), "self_attn.v_b_proj": "Q8_0"}
    expected |= {"mlp.gate": "F32", "input_layernorm": "F32", "self_attn.o_proj": "BF16"}  # whose rows are 27 long
    assert {name: types[f"layers.1.{name}.weight"] for name in expected} == expected
    source = AutoModelForCausalLM.from_pretrained(tmp_path / "fp8").dequantize().state_dict()
    for name, tensor in model_in(tmp_path / "model.gguf").state_dict().items():
        is_exact = tensor.ndim == 1 or name.endswith("gate.weight")
        assert (tensor - source[name]).norm() <= (0 if is_exact else error) * tensor.norm(), name


def test_int4_goes_to_gguf_and_back(tmp_path):
    saved(tmp_path / "wide", hidden_size=32, moe_intermediate_size=32)
    for source, output, to in (("wide", "int4", "int4"), ("int4", "a.gguf", "bf16"), ("a.gguf", "back", "int4")):
        convert(tmp_path / source, tmp_path / output, "--to", to)
    first, in_file, back = (
        AutoModelForCausalLM.from_pretrained(tmp_path / name, dtype="bfloat16").model.layers[1].mlp.experts
        for name in ("int4", "a.gguf", "back")
    )
    expected = first.operand("down_proj").dequantize(torch.bfloat16)
    assert torch.equal(in_file.down_proj, expected)
    # Half a step, and at a group's peak, 7.5 times the rounding of its bf16 scale.
    bound = back.down_proj_scale.float().repeat_interleave(32, -1) * (0.5 + 7.5 * 2**-8)
    assert ((back.operand("down_proj").dequantize(torch.float32) - expected).abs() <= bound).all()


def test_an_adapter_is_merged_into_the_file(tmp_path):
    saved(tmp_path / "model")
    settings = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(tmp_path / "model"), settings)
    adapted.save_pretrained(tmp_path / "adapter")
    convert(tmp_path / "adapter", tmp_path / "merged.gguf")
    expected = adapted.merge_and_unload().state_dict()
    assert_close(model_in(tmp_path / "merged.gguf").state_dict(), expected, atol=1e-6, rtol=2**-8)


def test_an_adapter_on_a_gguf_file_merges_into_a_folder_and_a_file(tmp_path):
    saved(tmp_path / "model", **BLOCKS)
    (tokenizer := corpora.tokenizer()).save_pretrained(tmp_path / "model")
    convert(tmp_path / "model", base := tmp_path / "base.gguf", "--to", "q4_0")
    settings = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    (adapted := get_peft_model(model_in(base), settings)).save_pretrained(tmp_path / "adapter")
    expected = adapted.merge_and_unload().state_dict()
    for output in ("merged", "merged.gguf"):
        convert(tmp_path / "adapter", tmp_path / output)
        merged = AutoModelForCausalLM.from_pretrained(tmp_path / output, dtype=torch.float32)
        assert_close(merged.state_dict(), expected, atol=1e-6, rtol=2**-8)
        text = corpora.documents()[0]
        assert load_tokenizer(tmp_path / output).encode(text) == tokenizer.encode(text)
    with pytest.raises(SystemExit, match="the base model of"):
        convert(tmp_path / "adapter", base, "--overwrite")


def test_our_own_tokenizer_is_written_with_its_template_and_every_end_of_a_reply(tmp_path):
    saved(folder := tmp_path / "model", **BLOCKS)
    (tokenizer := corpora.tokenizer()).save_pretrained(folder)
    GenerationConfig(eos_token_id=[329, 1]).save_pretrained(folder)
    convert(folder, tmp_path / "model.gguf")
    keys = {key.split(".")[-1]: value for key, value in contents(tmp_path / "model.gguf")[0].items()}
    assert (keys["model"], keys["pre"], keys["chat_template"]) == ("gpt2", "deepseek-v3", tokenizer.chat_template)
    assert keys["tokens"] == tokenizer.convert_ids_to_tokens(range(330)) + [f"[PAD{n}]" for n in range(330, 340)]
    kinds = [keys["token_type"][n] for n in (0, 3, tokenizer.convert_tokens_to_ids("<think>"), 330)]
    assert kinds == [TokenType.CONTROL, TokenType.NORMAL, TokenType.USER_DEFINED, TokenType.UNUSED]
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    assert [merge.split(" ") for merge in keys["merges"]] == merges
    assert [keys[f"{name}_token_id"] for name in ("bos", "eos", "eot", "padding")] == [0, 1, 329, 2]
    assert (keys["add_bos_token"], keys["add_eos_token"]) == (True, False)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"attention_bias": True, "qk_nope_head_dim": 0}, "no attention biases; it needs a qk_nope_head_dim"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "not by linear"),
        ({"rope_parameters": YARN | {"mscale": 1.0}}, "mscale and mscale_all_dim"),
        ({"rope_parameters": YARN | {"mscale": None, "mscale_all_dim": None}}, "mscale and mscale_all_dim"),
        ({"rope_parameters": YARN | {"beta_fast": 1.0}}, "beta_fast as 32"),
        (V2 | {"topk_method": "group_limited_greedy"}, "two best experts"),
        ({"num_hidden_layers": 27}, "no q_lora_rank"),
        ({"n_shared_experts": 0}, "a shared expert"),
        ({"rms_norm_eps": 1e-3}, "latent norms"),
    ],
)
def test_a_model_that_llama_cpp_would_run_wrongly_is_refused(fields, cause, tmp_path):
    MlaMoeConfig.from_dict(tiny.FIELDS | fields).save_pretrained(tmp_path / "model")
    with pytest.raises(SystemExit, match=cause):
        convert(tmp_path / "model", tmp_path / "model.gguf")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize(
    ("part", "value", "cause"),
    [
        ("pre_tokenizer", pre_tokenizers.Whitespace(), "splits text"),
        ("normalizer", normalizers.Lowercase(), "normalizer"),
        ("normalizer", None, "the id 329, and the model's vocab_size is 103"),
    ],
)
def test_a_tokenizer_that_llama_cpp_would_run_wrongly_is_refused(part, value, cause, tmp_path):
    saved(folder := tmp_path / "model")
    corpora.tokenizer().save_pretrained(folder)
    setattr((tokenizer := load_tokenizer(folder)).backend_tokenizer, part, value)
    tokenizer.save_pretrained(folder)
    with pytest.raises(SystemExit, match=cause):
        convert(folder, tmp_path / "model.gguf")


def test_the_file_is_replaced_only_on_request_and_only_by_a_whole_one(tmp_path):
    model = saved(folder := tmp_path / "model")
    (file := folder / "model.gguf").write_text("old")
    with pytest.raises(SystemExit, match="--overwrite"):
        convert(folder, file)
    before = set(folder.iterdir())
    model.lm_head.weight.data[0, 0] = torch.nan
    model.save_pretrained(folder)
    with pytest.raises(SystemExit, match=r"lm_head\.weight holds a value that is not finite"):
        convert(folder, file, "--overwrite")
    assert (file.read_text(), set(folder.iterdir())) == ("old", before)
    saved(folder)
    convert(folder, file, "--overwrite")
    assert file.read_bytes().startswith(b"GGUF")


@pytest.mark.parametrize(("output", "to", "cause"), [("out", "q4_0", "end in .gguf"), ("out.gguf", "fp8", "not fp8")])
def test_the_format_must_suit_the_output(output, to, cause, tmp_path):
    tiny.config().save_pretrained(tmp_path / "model")
    with pytest.raises(SystemExit, match=cause):
        convert(tmp_path / "model", tmp_path / output, "--to", to)
