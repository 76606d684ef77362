"""V3's relatives, each against its stock class and through every interface."""

import pytest
import relatives
import runs
import tiny
import torch
import transformers
from generating import assert_same, generate, uncached
from peft import LoraConfig, get_peft_model
from scaled import config_of, rewrite, stored
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto import modeling_auto

from mla_moe import MlaMoeConfig, MlaMoeForCausalLM, MlaMoeModel
from mla_moe.cli import main
from mla_moe.evaluation.text import score_text
from mla_moe.hub_upload.convert.gguf_writer import write_gguf
from mla_moe.hub_upload.formats import convert_format
from mla_moe.modeling.kernels import cpu
from mla_moe.modeling.quantization.int4 import Int4
from mla_moe.serving.messages import EngineRequest, PromptLogprobs, SamplingParams, TokenOutput
from mla_moe.serving.scheduler import Scheduler
from mla_moe.serving.scheduler_config import SchedulerConfig

CLOSE = {"atol": 1e-4, "rtol": 0}
IDS = tiny.tokens(2, 14)
PROMPTS = tiny.padded([tiny.tokens(9), tiny.tokens(3)], "left")
each_type = pytest.mark.parametrize("model_type", relatives.FIELDS)
load = AutoModelForCausalLM.from_pretrained


@each_type
def test_a_type_matches_its_stock_class_and_saves_as_itself(model_type, tmp_path):
    (stock := relatives.stock(model_type)).save_pretrained(tmp_path / "a")
    assert type(stock).__module__.startswith("transformers.")
    model, report = load(tmp_path / "a", output_loading_info=True)
    assert type(model) is MlaMoeForCausalLM and not any(report.values())
    for ids in (IDS, IDS[:, :3]):
        assert_close(model(ids).logits, stock(ids).logits, **CLOSE)
    assert_close(model(IDS, labels=IDS, logits_to_keep=1).loss, stock(IDS, labels=IDS).loss, **CLOSE)
    assert_same(*(generate(each, **PROMPTS, max_new_tokens=4) for each in (model, stock)))

    getattr(transformers, type(stock).__name__).from_pretrained(tmp_path / "a").save_pretrained(tmp_path / "b")
    assert_close(stored(tmp_path / "b"), stored(tmp_path / "a"), atol=0, rtol=0)
    assert all(
        config_of(tmp_path / "b")[name] == config_of(tmp_path / "a")[name] for name in ("model_type", "architectures")
    )
    again = type(stock).from_pretrained(tmp_path / "b", experts_implementation="eager")
    assert_close(again(IDS).logits, stock(IDS).logits)


@each_type
def test_every_auto_class_that_knows_a_type_still_does(model_type):
    tables = [getattr(modeling_auto, name) for name in dir(modeling_auto) if name.endswith("_MAPPING")]
    stock, ours = type(relatives.stock_config(model_type)), type(AutoConfig.for_model(model_type))
    assert all(ours in table for table in tables if stock in table)


@each_type
def test_a_type_drafts_and_its_steps_are_replayed(model_type, monkeypatch):
    replayed, replay = [], cpu.Tape.replay
    monkeypatch.setattr(cpu.Tape, "replay", lambda tape: replayed.append(replay(tape)))
    model = relatives.model(model_type)
    expected = uncached(model, **PROMPTS, max_new_tokens=8)
    assert_same(generate(model, **PROMPTS, max_new_tokens=8, use_mtp=False), expected)
    assert len(replayed) == 6  # all but the prefill and the step that is recorded
    assert_same(generate(model, **PROMPTS, max_new_tokens=8, use_mtp=True, num_assistant_tokens=2), expected)
    assert len(replayed) > 6 + 8  # more than the trunk's steps alone


@each_type
def test_serving_and_evaluation_give_the_models_own_probabilities(model_type):
    model, prompt = relatives.model(model_type), IDS[0].tolist()
    scheduler = Scheduler(model, SchedulerConfig(200, chunk=6))
    events = scheduler.step([EngineRequest(0, prompt, 1, 3, SamplingParams(logprobs=0), scores_prompt=True)])
    while not scheduler.is_idle:
        events += scheduler.step([])
    tokens = [event for event in events if isinstance(event, TokenOutput)]
    (echoed,) = (event for event in events if isinstance(event, PromptLogprobs))
    ids = torch.tensor([prompt + [event.token for event in tokens]])
    expected = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
    served = [each[0][1] for each in (*echoed.logprobs, *(event.logprobs for event in tokens))]
    assert_close(torch.tensor(served), expected, **CLOSE)
    ids = torch.tensor([[0, *tiny.tokenizer().encode("some text")]])
    score = score_text(model, tiny.tokenizer(), ["some text"])
    assert score.nats / score.tokens == pytest.approx(model(ids, labels=ids).loss.item(), abs=1e-4)


@each_type
def test_a_type_trains_whole_and_under_lora(model_type):
    model, stock = relatives.model(model_type).train(), relatives.stock(model_type)
    assert not model.load_state_dict(stock.state_dict(), strict=False).unexpected_keys
    model(IDS, labels=IDS).cross_entropy.backward()
    stock(IDS, labels=IDS).loss.backward()
    assert_close(model.model.embed_tokens.weight.grad, stock.model.embed_tokens.weight.grad, **CLOSE)

    model(IDS, labels=IDS, logits_to_keep=1).loss.backward()
    assert all(each.grad.any() for each in model.parameters())
    adapted = get_peft_model(model, LoraConfig()).state_dict()
    assert any(".experts.lora_A" in name for name in adapted) == model.model.layers[-1].is_moe


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("youtu", {"hidden_act": "gelu"}),
        ("minicpm3", {"mlp_bias": True}),
        ("axk1", {"mlp_layer_types": ["sparse", "dense", "sparse"]}),
        ("sarvam_mla", {"hidden_act": "gelu"}),
    ],
)
def test_a_variant_that_we_lack_is_left_to_transformers(model_type, fields, tmp_path):
    (stock := relatives.stock(model_type, **fields)).save_pretrained(tmp_path)
    by_name = getattr(transformers, type(stock).__name__)
    assert {type(each) for each in (by_name.from_pretrained(tmp_path), by_name(stock.config))} == {type(stock)}
    assert type(load(tmp_path)) is type(stock)
    with pytest.raises(ValueError, match=next(iter(fields))):
        MlaMoeConfig.from_pretrained(tmp_path)


def test_another_variant_of_fp8_is_left_to_transformers(tmp_path):
    (stock := relatives.stock_config("youtu")).save_pretrained(tmp_path)
    rewrite(tmp_path, quantization_config={"quant_method": "fp8", "activation_scheme": "static"})
    assert type(AutoConfig.from_pretrained(tmp_path)) is type(stock)


def test_sarvams_own_names_are_read():
    rope = {"type": "deepseek_yarn", "factor": 40, "original_max_position_embeddings": 4096, "mscale_all_dim": 1.0}
    fields = {"num_experts": 16, "head_dim": 576, "rope_scaling": rope, "max_position_embeddings": 163840}
    config = AutoConfig.for_model("sarvam_mla", **fields)
    assert (config.n_routed_experts, config.head_dim, config.rope_parameters["rope_type"]) == (16, 64, "yarn")


def test_a_new_youtu_has_its_wider_embedding():
    model = relatives.model("youtu", embedding_initializer_range=2.0, tie_word_embeddings=False)
    assert model.model.embed_tokens.weight.std().item() == pytest.approx(2, rel=0.1)


def test_trls_fused_head_scales_minicpm3s_logits(common):
    model, ids = relatives.model("minicpm3"), runs.ROWS[0][None]
    trainer = runs.sft_trainer(model, common, eval_dataset=runs.DATA.select([0]))
    expected = model.eval()(ids, labels=ids).loss
    assert_close(trainer.model(input_ids=ids, labels=ids, fused_lm_head=True).loss, expected)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected.item())


@pytest.mark.parametrize(
    ("model_type", "cause"),
    [
        ("minicpm3", "residual_scale"),
        ("axk1", "post_mlp_layernorm"),
        ("mistral4", "query_scaling"),
        ("deepseek_v32", "indexer"),
    ],
)
def test_gguf_refuses_what_it_cannot_hold(model_type, cause, tmp_path):
    relatives.stock_config(model_type).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=cause):
        write_gguf(str(tmp_path), tmp_path / "model.gguf")


@pytest.mark.parametrize("original_format", [True, False])
def test_axk1s_release_has_no_routing_bias_and_an_unused_norm(original_format, tmp_path):
    relatives.stock("axk1").save_pretrained(tmp_path, save_original_format=original_format)
    tensors = {name: each for name, each in stored(tmp_path).items() if not name.endswith("correction_bias")}
    rewrite(tmp_path, tensors | {(unused := "model.layers.0.post_mlp_layernorm.weight"): (norm := torch.rand(48))})
    model, report = load(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert_close(model(IDS).logits, relatives.stock_class("axk1").from_pretrained(tmp_path)(IDS).logits, **CLOSE)
    model.save_pretrained(tmp_path / "out")
    assert stored(tmp_path / "out")[unused].equal(norm)


def test_mistral4_is_ours_inside_its_vision_wrapper(tmp_path):
    (stock := relatives.wrapper()).save_pretrained(tmp_path / "a")
    ours, report = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "a", output_loading_info=True)
    assert [isinstance(model.model.language_model, MlaMoeModel) for model in (ours, stock)] == [True, False]
    assert not any(report.values())
    image = {"pixel_values": torch.randn(1, 3, 4, 8), "image_sizes": torch.tensor([[4, 8]])}
    inputs = {"input_ids": torch.tensor([[5, 0, 0, 7, 8, 9]]), "max_new_tokens": 4, **image}
    assert_same(generate(ours, **inputs), generate(stock, **inputs))
    ours.save_pretrained(tmp_path / "b")
    assert_close(stored(tmp_path / "b"), stored(tmp_path / "a"), atol=0, rtol=0)
    assert AutoConfig.from_pretrained(tmp_path / "b").text_config.extras() == ours.config.text_config.extras()


@pytest.mark.parametrize(("to", "error"), [("bf16", 0.005), ("fp8", 0.05)])
def test_an_adapter_is_merged_into_stacked_experts(to, error, tmp_path):
    relatives.model("mistral4").save_pretrained(tmp_path / "base")
    adapted = get_peft_model(load(tmp_path / "base"), LoraConfig(init_lora_weights=False, lora_alpha=32))
    adapted.save_pretrained(tmp_path / "adapter")
    main(["convert", str(tmp_path / "adapter"), str(tmp_path / "out"), "--to", to])
    models = load(tmp_path / "out") if to == "bf16" else load(tmp_path / "out").dequantize(), adapted.merge_and_unload()
    for stack in ("gate_up_proj", "down_proj"):
        actual, expected = (getattr(model.model.layers[1].mlp.experts, stack) for model in models)
        assert (actual - expected).norm() / expected.norm() < error
    with pytest.raises(ValueError, match="in stacks"):
        convert_format(str(tmp_path / "base"), tmp_path / "int4", Int4())
