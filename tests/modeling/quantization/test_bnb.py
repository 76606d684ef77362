"""bitsandbytes' four bits on the routed experts, against that library's own treatment of each matrix."""

import pytest
import runs
import servers
import tiny
import torch
import transformers
from commands import last_log, train
from four_bits import WIDE_ENOUGH, file_tensors, lora_gradients
from generating import assert_same, generate, uncached
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from safetensors.torch import save_file
from torch.testing import assert_close

from mla_moe.cli import main
from mla_moe.cli.training import TrainingJob
from mla_moe.modeling.moe import Experts

bnb = pytest.importorskip("bitsandbytes")

IDS, EXACT = tiny.tokens(2, 7), {"atol": 0, "rtol": 0}
FIELDS = WIDE_ENOUGH | {"num_hidden_layers": 2, "n_routed_experts": 8, "num_attention_heads": 2}
FIELDS |= {"num_key_value_heads": 2, "qk_nope_head_dim": 32, "qk_rope_head_dim": 32}
UP = "model.layers.1.mlp.experts.2.up_proj.weight"
load = transformers.AutoModelForCausalLM.from_pretrained


@pytest.fixture(autouse=True)
def _exact_products(monkeypatch):
    """On some CPUs, a `Linear4bit` that does not train rounds its input to bf16."""
    monkeypatch.setattr(bnb.nn.modules, "has_avx512bf16", lambda: False)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    tiny.model(**FIELDS).save_pretrained(folder := tmp_path_factory.mktemp("wide"))
    tiny.tokenizer().save_pretrained(folder)
    return folder


def four_bits(kind="nf4", nested=True, **more):
    options = {"bnb_4bit_quant_type": kind, "bnb_4bit_use_double_quant": nested} | more
    return {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True, **options)}


def stack_dtypes(model):
    return {each.down_proj.dtype for each in model.modules() if isinstance(each, Experts)}


@pytest.mark.parametrize(("kind", "nested"), [("nf4", True), ("fp4", False)])
def test_each_expert_is_quantized_and_saved_as_a_linear_layer_would_be(wide, tmp_path, kind, nested):
    (model := load(wide, **four_bits(kind, nested))).save_pretrained(tmp_path / "packed")
    packed, state = bnb.functional.quantize_4bit(file_tensors(wide)[UP], compress_statistics=nested, quant_type=kind)
    saved = {name.removeprefix(UP): each for name, each in file_tensors(tmp_path / "packed").items() if UP in name}
    assert_close(saved, {"": packed} | {f".{key}": each for key, each in state.as_dict(packed=True).items()}, **EXACT)

    (again := load(tmp_path / "packed")).save_pretrained(tmp_path / "again")
    assert stack_dtypes(again) == {torch.uint8} and isinstance(again.model.layers[2].eh_proj, bnb.nn.Linear4bit)
    assert_close(file_tensors(tmp_path / "again"), file_tensors(tmp_path / "packed"), **EXACT)
    up = model.dequantize().model.layers[1].mlp.experts.gate_up_proj[2, 32:]
    assert_close(up, bnb.functional.dequantize_4bit(packed, state), **EXACT)
    assert_same(generate(again, input_ids=IDS, use_mtp=True), uncached(model, input_ids=IDS))


def test_several_experts_are_dequantized_at_once_as_a_gpu_does_it(wide):
    stack = load(wide, **four_bits()).model.layers[1].mlp.experts.operand("gate_up_proj")
    singly, some = torch.stack([stack.expert(index).dequantize(torch.half) for index in range(8)]), torch.tensor([5, 0])
    assert_close(stack.dequantize(torch.half), singly, **EXACT)
    assert_close(stack.expert(some).dequantize(torch.half), singly[some], **EXACT)


@servers.USES_COMPLETIONS
def test_it_is_served(wide):
    with servers.running(model := load(wide, **four_bits())) as server, servers.client(server.url) as client:
        reply = client.completions.create(model="tiny", prompt="Hello", max_tokens=4, temperature=0)
    assert reply.choices[0].text == servers.greedy(model.dequantize(), "Hello", 4)


def test_qlora_has_the_gradients_of_the_dequantized_model_and_keeps_no_plain_stack(wide):
    model, plain = load(wide, **four_bits()), load(wide, **four_bits()).dequantize()
    size = plain.model.layers[1].mlp.experts.down_proj.numel()
    (ours, largest), (expected, _) = (lora_gradients(each, IDS) for each in (model, plain))
    assert_close(ours, expected, atol=1e-5, rtol=1e-4)
    assert largest < size


def test_the_usual_recipe_trains_the_experts_adapters(wide, common):
    model = prepare_model_for_kbit_training(load(wide, dtype=torch.bfloat16, **four_bits()))
    model = runs.sft(model, common | {"max_steps": 1}, peft_config=LoraConfig(r=2)).model
    factors = [each for name, each in model.named_parameters() if ".experts." in name and "lora_B" in name]
    assert stack_dtypes(model) == {torch.uint8} and factors and all(each.any() for each in factors)


def test_an_adapter_goes_through_the_commands_in_four_bits(wide, tmp_path, monkeypatch):
    trained, finish = [], TrainingJob.train
    monkeypatch.setattr(
        TrainingJob, "train", lambda job, trainer: trained.append(trainer.model) or finish(job, trainer)
    )
    train(
        "sft", wide, [{"text": "one two"}], tmp_path / "tuned", "--use_peft", "--load_in_4bit", "--learning_rate", 0.1
    )
    pairs = [{"prompt": "a", "chosen": " yes", "rejected": " no"}]
    train("dpo", tmp_path / "tuned", pairs, tmp_path / "aligned", "--load_in_4bit")
    assert list(map(stack_dtypes, trained)) == [{torch.uint8}] * 2
    assert last_log(tmp_path / "aligned")["loss"] == pytest.approx(0.6931, abs=0.01)
    main(["convert", str(tmp_path / "aligned"), str(tmp_path / "merged")])
    assert not file_tensors(tmp_path / "merged")[UP].equal(file_tensors(wide)[UP].bfloat16())


def test_merged_experts_are_saved_plain(wide, tmp_path):
    config = LoraConfig(target_modules=[], target_parameters=["1.mlp.experts.down_proj"], init_lora_weights=False)
    expected = (model := get_peft_model(load(wide, **four_bits()), config))(IDS).logits
    model.merge_and_unload().save_pretrained(tmp_path)
    again = load(tmp_path)
    assert stack_dtypes(again) == {torch.float32, torch.uint8}
    assert_close(again(IDS).logits, expected, atol=1e-4, rtol=0)


def test_plain_experts_give_stocks_logits_when_stock_saved_them_or_they_are_skipped(wide, tmp_path):
    (stock := tiny.stock(wide, **four_bits())).save_pretrained(tmp_path)
    for model in (load(tmp_path), load(wide, **four_bits(llm_int8_skip_modules=["experts", "lm_head"]))):
        assert stack_dtypes(model) == {torch.float32}
        assert_close(model(IDS).logits, stock(IDS).logits, atol=1e-4, rtol=0)


def test_a_missing_scale_is_named(wide, tmp_path):
    load(wide, **four_bits()).save_pretrained(tmp_path)
    tensors = {name: each.clone() for name, each in file_tensors(tmp_path).items() if name != f"{UP}.absmax"}
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(OSError, match=f"lacks {UP}.absmax"):
        load(tmp_path)
