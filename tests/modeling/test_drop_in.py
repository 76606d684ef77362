"""Whatever works on the stock class works on ours, with the same result."""

import copy
import json

import datasets
import pytest
import tiny
import torch
import transformers
from generating import assert_same, generate
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, Cache, DynamicCache, StaticCache
from transformers.cache_utils import DynamicSlidingWindowLayer, QuantizedLayer, StaticSlidingWindowLayer

import mla_moe

CLOSE = {"atol": 2e-4, "rtol": 0}
NO_MTP = {"num_nextn_predict_layers": 0}
load = AutoModelForCausalLM.from_pretrained


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """Our model and the stock one, which must be left as they are."""
    tiny.model(**NO_MTP).save_pretrained(folder := tmp_path_factory.mktemp("both"))
    return load(folder), tiny.stock(folder)


def adapted(model, *names, **options):
    for seed, name in enumerate(names):
        torch.manual_seed(seed)
        config = LoraConfig(
            init_lora_weights=False, **{"target_modules": ["q_b_proj", "kv_b_proj", "o_proj"]} | options
        )
        if seed:
            model.add_adapter(name, config)
        else:
            model = get_peft_model(copy.deepcopy(model), config, adapter_name=name)
    return model.eval()


def with_same_adapters(both, *names, **options):
    ours, stock = (adapted(model, *names, **options) for model in both)
    ours.load_state_dict({name: each for name, each in stock.state_dict().items() if "lora_" in name}, strict=False)
    return ours, stock


def masks(kind, rows, past, new):
    real = torch.arange(past + new) >= torch.randint(past + 1, (rows, 1))
    causal = torch.ones(new, past + new, dtype=torch.bool).tril(past)
    random = (torch.rand(rows, 1, new, past + new) < 0.5) | (causal & ~causal.tril(past - 1))
    return {
        "none": None,
        "left padding": real.long(),
        "holes": torch.cat([torch.rand(rows, past) < 0.7, torch.ones(rows, new, dtype=torch.bool)], 1).long(),
        "boolean": random,
        "blocking floats": torch.where(random, 0.0, torch.finfo(torch.float32).min),
        "a bias for each head": torch.randn(rows, 3, new, past + new).masked_fill(~causal, -torch.inf),
    }[kind]


@settings(max_examples=60)
@given(
    st.sampled_from(["none", "left padding", "holes", "boolean", "blocking floats", "a bias for each head"]),
    st.sampled_from([None, "dynamic", "static"]),
    st.sampled_from([None, "all-linear", ["kv_b_proj"]]),
    st.tuples(st.integers(1, 3), st.integers(1, 40), st.integers(1, 6)),
    st.fixed_dictionaries({}, optional={"is_causal": st.just(False), "output_attentions": st.just(True)}),
    st.tuples(st.booleans(), st.booleans(), st.integers(0, 99)),
)
def test_any_mask_positions_cache_and_adapter_give_stocks_logits(both, mask, cache, targets, sizes, options, choices):
    (rows, past, new), (with_positions, with_grad, seed) = sizes, choices
    models = with_same_adapters(both, "a", target_modules=targets) if targets else both
    torch.manual_seed(seed)
    past = past if cache else 0
    ids, inputs = tiny.tokens(rows, past + new, seed=seed), {"attention_mask": masks(mask, rows, past, new), **options}
    if with_positions:
        inputs["position_ids"] = torch.randint(50, (rows, 1)) + torch.arange(new)
    logits = []
    for model in models:
        held = cache and (DynamicCache() if cache == "dynamic" else StaticCache(model.config, past + new))
        with torch.no_grad():
            cache and model(ids[:, :past], cache=held)
        with torch.set_grad_enabled(with_grad):
            logits.append(model(ids[:, past:], cache=held, use_cache=bool(cache), **inputs).logits)
    assert_close(*logits, **CLOSE)


def test_a_block_mask_is_obeyed(both):
    def in_window(row, head, query, key):
        return (key <= query) & (query - key < 3 + row)

    ids, places = tiny.tokens(2, 8), torch.arange(8)
    dense = in_window(torch.arange(2).view(2, 1, 1, 1), None, places[:, None], places)
    actual = both[0](ids, create_block_mask(in_window, 2, None, 8, 8, "cpu"), labels=ids)
    expected = both[1](ids, dense, labels=ids)
    assert_close((actual.logits, actual.loss), (expected.logits, expected.loss), **CLOSE)


class RoundedLayer(QuantizedLayer):
    def _quantize(self, tensor, axis):
        return tensor.round()

    def _dequantize(self, tensor):
        return tensor


@pytest.mark.parametrize(
    "layer",
    [
        lambda: DynamicSlidingWindowLayer(sliding_window=4),
        lambda: StaticSlidingWindowLayer(max_cache_len=20, sliding_window=4),
        lambda: RoundedLayer(residual_length=2),
    ],
)
@torch.no_grad()
def test_a_sliding_or_quantized_cache_gives_stocks_logits(both, layer):
    ids, mask, logits = tiny.tokens(2, 9), torch.ones(2, 9).index_fill(1, torch.tensor(3), 0), []
    for model in both:
        cache, steps = Cache(layers=[layer() for _ in range(3)]), ((0, 2), (2, 6), (6, 7), (7, 9))
        outputs = [model(ids[:, start:end], mask[:, :end], cache=cache).logits for start, end in steps]
        logits.append(torch.cat(outputs, 1)[mask.bool()])
    assert_close(*logits, **CLOSE)


def flattened(**options):
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True, **options)
    return collate([{"input_ids": tiny.tokens(length).tolist()} for length in (5, 3)])


@pytest.mark.parametrize(
    "inputs",
    [
        flattened(),
        flattened(return_position_ids=False),
        {"output_hidden_states": [0, 2], "output_router_logits": True},
        {"ignore_index": int(tiny.tokens(1, 8)[0, 3])},
        {"shift_labels": tiny.tokens(1, 8, seed=1), "num_items_in_batch": 5},
    ],
)
def test_other_arguments_give_stocks_tuple(both, inputs):
    inputs = {"input_ids": tiny.tokens(1, 8), "labels": tiny.tokens(1, 8), "use_cache": False} | inputs
    assert_close(*(model(**inputs, return_dict=False) for model in both), **CLOSE)


def test_flash_attentions_bounds_part_documents_with_no_positions(both):
    model = copy.deepcopy(both[0])
    model.config._attn_implementation = "flash_attention_2"  # transformers would look for the package
    assert_close(
        model(**flattened(return_position_ids=False)).logits, both[1](**flattened(), use_cache=False).logits, **CLOSE
    )


def test_a_training_pass_returns_stocks_tuple_too():
    model, ids = tiny.model().train(), tiny.tokens(2, 6)
    output = model(ids, labels=ids)
    assert_close(model(ids, labels=ids, return_dict=False), (output.loss, output.logits))


def test_a_loss_function_that_is_set_replaces_the_cross_entropy():
    model, ids = tiny.model().train(), tiny.tokens(2, 6)
    usual = model(ids, labels=ids)
    model.loss_function = lambda logits, labels, vocab_size, weight, **_: weight * (logits[..., 0] * labels).mean()
    own = 2 * (usual.logits[..., 0] * ids).mean()
    assert_close(model(ids, labels=ids, weight=2).loss, usual.loss - usual.cross_entropy + own, **CLOSE)
    assert_close(model.eval()(ids, labels=ids, weight=2, logits_to_keep=1).loss, own, **CLOSE)


def test_torch_func_differentiates_the_model(both):
    def loss(embeddings, model):
        return model(inputs_embeds=embeddings, labels=ids).loss

    ids, embeddings = tiny.tokens(2, 6), torch.randn(2, 6, 44)
    assert_close(*(torch.func.grad(loss)(embeddings, model) for model in both), **CLOSE)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*deprecated")
def test_a_traced_model_routes_other_inputs(both):
    model, ids = copy.deepcopy(both[0]), tiny.tokens(2, 6, seed=1)
    model.config.use_cache = False
    traced = torch.jit.trace(model, tiny.tokens(2, 6), strict=False, check_trace=False)
    assert_close(traced(ids)["logits"], both[1](ids).logits, **CLOSE)


def test_a_config_that_is_not_causal_is_obeyed(both):
    models, ids = [copy.deepcopy(model) for model in both], tiny.tokens(2, 6)
    for model in models:
        model.config.is_causal = False
    assert_close(*(model(ids).logits for model in models), **CLOSE)
    assert_same(*(generate(model, input_ids=ids) for model in models))


@pytest.mark.parametrize("lengths", [(3, 9), (5, 5)])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_each_row_keeps_its_own_adapter(both, lengths, options):
    inputs = tiny.padded([tiny.tokens(n) for n in lengths], "left") | {"adapter_names": ["a", "b"]} | options
    assert_same(*(generate(model, **inputs) for model in with_same_adapters(both, "a", "b", task_type="CAUSAL_LM")))


def test_a_hook_sees_the_rows_where_the_caller_put_them(both):
    models, steering = [copy.deepcopy(model) for model in both], torch.randn(2, 1, 44)
    for model in models:
        model.model.layers[1].mlp.register_forward_hook(lambda _, __, out: out + steering)
    inputs = tiny.padded([tiny.tokens(3), tiny.tokens(9)], "left")
    assert_same(*(generate(model, **inputs) for model in models))


def test_a_model_whose_layers_were_cut_off_runs_the_rest(both):
    models, ids = copy.deepcopy(both), tiny.tokens(2, 6)
    for model in models:
        model.model.layers = model.model.layers[:2]
    assert_close(*(model(ids).logits for model in models), **CLOSE)


def test_the_same_modules_are_exactly_linear(both):
    ours, stock = ({name for name, module in model.named_modules() if type(module) is nn.Linear} for model in both)
    assert ours == stock and "lm_head" in ours


def test_a_layer_is_found_by_its_stock_class_name(both):
    assert both[0]._no_split_modules == both[1]._no_split_modules == {type(both[0].model.layers[0]).__name__}


@pytest.mark.parametrize("with_adapter", [False, True])
def test_the_trainer_shifts_smoothed_labels(both, with_adapter, tmp_path):
    ids, losses = tiny.tokens(2, 8), []
    data = datasets.Dataset.from_dict({"input_ids": ids.tolist(), "labels": ids.tolist()})
    args = transformers.TrainingArguments(tmp_path, max_steps=1, label_smoothing_factor=0.1, use_cpu=True)
    for model in with_same_adapters(both, "a", task_type="CAUSAL_LM") if with_adapter else copy.deepcopy(both):
        trainer = transformers.Trainer(model, args, train_dataset=data)
        losses.append(trainer.train().training_loss)
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_the_trainers_model_card_names_the_task(both, tmp_path):
    trainer = transformers.Trainer(tiny.model(), transformers.TrainingArguments(tmp_path, use_cpu=True))
    assert transformers.modelcard.TrainingSummary.from_trainer(trainer).tasks == "text-generation"


@torch.no_grad()
def test_a_cache_is_the_callers_to_edit_and_keep(both):
    ids, results = tiny.tokens(1, 8), []
    for model in both:
        cache = model(ids[:, :5]).cache
        cache.layers[1].values = cache.layers[1].values * 0
        edited = model(ids[:, 5:6], cache=cache).logits
        kept = cache.layers[0].keys
        cache.crop(-2)
        results.append((edited, model(ids[:, 6:], cache=cache).logits, kept))
        assert {type(layer) for layer in cache.layers} == {transformers.DynamicLayer}
    assert_close(*results, **CLOSE)


@pytest.mark.parametrize("options", [{"detach_mtp": True}, {}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_reentrant_checkpointing_gives_the_same_gradients(dtype, options):
    ids, grads = tiny.tokens(4, 40), []
    for checkpointing in (False, True):
        model = tiny.model(**options).to(dtype).train()
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": True})
        model(ids, labels=ids).loss.backward()
        grads.append({name: parameter.grad for name, parameter in model.named_parameters()})
    assert_close(*grads)


def test_returned_attentions_are_in_the_graph(both):
    stock, ids = copy.deepcopy(both[1]), tiny.tokens(2, 6)
    stock.set_attn_implementation("eager")
    outputs = [model(ids, output_attentions=True) for model in (both[0], stock)]
    assert_close(*(torch.autograd.grad(each.logits[:, -1, 5].sum(), each.attentions) for each in outputs), **CLOSE)


@pytest.mark.parametrize("offloaded", ["model.layers.1", "model.layers.3", "lm_head"])
def test_a_device_map_with_hooks_gives_the_same_objective(offloaded, folder, tmp_path):
    parts = ["model.embed_tokens", "model.norm", "lm_head", *(f"model.layers.{index}" for index in range(5))]
    split = load(folder, device_map=dict.fromkeys(parts, "cpu") | {offloaded: "disk"}, offload_folder=tmp_path / "disk")
    ids, results = tiny.tokens(2, 7), []
    for model in (split, tiny.model()):
        loss = model.train()(ids, labels=ids, logits_to_keep=1).loss
        results.append((loss, *torch.autograd.grad(loss, model.model.layers[0].self_attn.o_proj.weight)))
    assert_close(*results)


@pytest.mark.parametrize("training", [False, True])
def test_the_model_compiles_as_one_graph(training):
    model, inputs = tiny.model().train(training), tiny.padded([tiny.tokens(6), tiny.tokens(4)], "left")
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    real, inputs["labels"] = inputs["attention_mask"].bool(), inputs["input_ids"]
    actual, expected = compiled(**inputs), model(**inputs)
    assert_close((actual.logits[real], actual.loss), (expected.logits[real], expected.loss), **CLOSE)


def test_an_exported_model_routes_other_inputs(both):
    inputs, others = ({"input_ids": tiny.tokens(2, 6, seed=seed), "use_cache": False} for seed in (0, 1))
    exported = torch.export.export(both[0], (), inputs).module()
    assert_close(exported(**others).logits, both[1](**others).logits, **CLOSE)


@pytest.mark.parametrize("task", ["Sequence", "Token"])
def test_every_weight_of_a_classifier_gets_a_gradient(task, folder):
    auto = getattr(transformers, f"AutoModelFor{task}Classification")
    loaded, report = auto.from_pretrained(folder, output_loading_info=True)
    assert set(report["unexpected_keys"]) <= {"lm_head.weight"}
    for model in (loaded, auto.from_config(config := tiny.config())):
        model(tiny.tokens(2, 5)).logits.sum().backward()
        assert all(parameter.grad is not None for parameter in model.parameters())
    assert config.num_nextn_predict_layers == 2


def test_a_classifier_that_was_saved_with_mtp_modules_keeps_them(folder, tmp_path):
    model = mla_moe.MlaMoeForSequenceClassification.from_pretrained(folder)
    model.model.add_mtp_module()
    model.save_pretrained(tmp_path / "old")
    assert_close(type(model).from_pretrained(tmp_path / "old").state_dict(), model.state_dict())


@pytest.mark.parametrize("name", ["model.layers.3.embed_tokens.weight", "model.layers.4.shared_head.head.weight"])
def test_an_mtp_modules_own_embedding_or_head_is_used_and_saved(name, folder, tmp_path):
    tensors, ids = load_file(folder / "model.safetensors"), torch.tensor([[5, 102, 102, 102, 7]])
    tensors[name][-1] += torch.randn(44)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    model = load(folder)
    model.save_pretrained(tmp_path / "again")
    assert_close(load_file(tmp_path / "again/model.safetensors"), tensors, atol=0, rtol=0)
    assert json.loads((tmp_path / "again/config.json").read_text())["num_nextn_predict_layers"] == 2
    own, shared = (each.train()(ids, labels=ids) for each in (model, tiny.model()))
    assert own.cross_entropy == shared.cross_entropy and not own.mtp_loss.allclose(shared.mtp_loss)
    model.resize_token_embeddings(110, mean_resizing=False)
    assert model(ids + 7, labels=ids + 7).loss.isfinite()
    assert_same(*(generate(model.eval(), input_ids=ids + 7, use_mtp=drafts) for drafts in (True, False)))
