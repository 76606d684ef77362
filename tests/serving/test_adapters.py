"""Several adapters beside their base, mixed in one batch."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import gguf_files
import openai
import pytest
import relatives
import servers
import tiny
import torch
from peft import IA3Config, LoraConfig, get_peft_model
from schedulers import alone, assert_all_released, finish, fresh, replies, request
from transformers import AutoModelForCausalLM

from mla_moe import use_backend
from mla_moe.cli import main
from mla_moe.loading import ModelSource
from mla_moe.serving.fingerprint import fingerprint
from mla_moe.serving.messages import Admitted
from mla_moe.serving.served_model import ServedModel
from mla_moe.serving.settings import Settings

pytestmark = servers.USES_COMPLETIONS
KINDS = {
    "default": {"r": 3},
    "all": {"r": 9, "target_modules": "all-linear", "use_rslora": True, "lora_alpha": 2},
    "router": {"r": 2, "target_modules": ["o_proj"], "modules_to_save": ["gate"]},
    "down": {"r": 4, "target_modules": [], "target_parameters": ["2.mlp.experts.down_proj"]},
}


def save_adapter(base, folder, config):
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    for name, tensor in model.state_dict().items():
        if "lora_B" in name or "modules_to_save" in name:
            tensor.add_(torch.randn_like(tensor), alpha=0.1)
    model.save_pretrained(folder)
    return folder.name, str(folder)


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    tiny.model().save_pretrained(base := (root := tmp_path_factory.mktemp("adapters")) / "base")
    tiny.tokenizer().save_pretrained(base)
    adapters = [save_adapter(base, root / name, LoraConfig(**fields)) for name, fields in KINDS.items()]
    return Settings(str(base), adapter=adapters)


@pytest.fixture(scope="module")
def mixed(settings):
    return ServedModel(settings).load()


def assert_scores_are_pefts(model, settings, tolerance=1e-4):
    names = [settings.model, *(folder for _, folder in settings.adapter)]
    requests = [replace(request(number, 9 + number), adapter=number) for number in range(len(names))]
    answers = replies(finish(fresh(model), requests))
    for each, name in zip(requests, names, strict=True):
        tokens, scores = zip(*((token, logprobs[0][1]) for token, logprobs in answers[each.id, 0]), strict=True)
        with torch.no_grad():
            logits = ModelSource(name, dtype=settings.dtype).model()(torch.tensor([[*each.prompt, *tokens]])).logits
        expected = logits[0, len(each.prompt) - 1 :].log_softmax(-1)[range(len(tokens)), tokens]
        assert scores == pytest.approx(expected.tolist(), abs=tolerance)


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_each_row_has_the_scores_that_peft_gives_its_adapter(mixed, settings, backend):
    with use_backend(backend):
        assert_scores_are_pefts(mixed, settings)


@pytest.mark.parametrize("model_type", ["minicpm3", "glm_moe_dsa"])
def test_the_base_may_scale_its_logits_or_have_sparse_attention(tmp_path, model_type):
    relatives.model(model_type).save_pretrained(base := tmp_path / "base")
    tiny.tokenizer().save_pretrained(base)
    adapter = save_adapter(base, tmp_path / "a", LoraConfig(r=2, lora_alpha=2, target_modules="all-linear"))
    settings = Settings(str(base), adapter=[adapter])
    assert_scores_are_pefts(ServedModel(settings).load(), settings)


def test_the_base_may_be_packed(tmp_path):
    gguf_files.write(file := tmp_path / "model.gguf", gguf_files.MIXED)
    adapter = save_adapter(file, tmp_path / "a", LoraConfig(r=2, lora_alpha=2))
    settings = Settings(str(file), dtype="float32", adapter=[adapter])
    with use_backend("torch"):  # the kernels round activations to 8 bits
        assert_scores_are_pefts(ServedModel(settings).load(), settings)


@pytest.mark.parametrize("use_mtp", [False, True])
def test_no_bit_depends_on_the_other_rows_adapters_and_steps_are_replayed(mixed, use_mtp):
    requests = [
        replace(request(at, 5 + at, 20, n=1 + at % 2, temperature=1, seed=at), adapter=at * 3 % 5) for at in range(7)
    ]
    scheduler = fresh(mixed, budget=2000, use_mtp=use_mtp)
    assert replies(finish(scheduler, requests[:4], requests[4:])) == alone(requests, mixed)
    assert {each.is_complete for each in scheduler.runner.cache.recordings.values()} == {True}
    assert_all_released(scheduler)


def test_an_adapter_drafts_with_its_own_mtp_modules(mixed, settings):
    def drafts(model, adapter):
        scheduler = fresh(model, use_mtp=True)
        scheduler.step([replace(request(0), adapter=adapter)])
        return scheduler.runner.drafter.draft([scheduler.running[0].choices[0].sequence.draft_state], 5).tolist()

    with torch.no_grad():
        assert drafts(mixed, 1) == drafts(ModelSource(settings.adapter[0][1]).model().get_base_model(), 0)


def test_adapters_share_no_prefix(mixed):
    scheduler = fresh(mixed)
    events = [finish(scheduler, [replace(request(0, 40), adapter=adapter)])[0] for adapter in (1, 2, 0, 1)]
    assert events == [Admitted(0, cached) for cached in (0, 0, 0, 32)]


def test_clients_name_them_also_through_a_prefill_worker(mixed, settings):
    shared = {"model": mixed, "adapter": settings.adapter}
    with (
        servers.running(**shared, prefill_only=True) as prefill,
        servers.running(**shared, prefill_url=[prefill.url]) as server,
        ThreadPoolExecutor(5) as clients,
    ):
        api, options = servers.client(server.url), {"prompt": "Hello", "max_tokens": 8, "temperature": 0}
        names = [each.id for each in api.models.list()]
        answers = list(clients.map(lambda name: api.completions.create(model=name, **options), names))
        with pytest.raises(openai.NotFoundError, match="router"):
            api.completions.create(model="other", **options)
    assert [each.model for each in answers] == ["tiny", *KINDS]
    models = (ModelSource(name).model() for name in (settings.model, *dict(settings.adapter).values()))
    assert [each.choices[0].text for each in answers] == [servers.greedy(each, "Hello", 8) for each in models]


def test_workers_compare_each_adapter_under_its_name(settings):
    base, (first, second) = ModelSource(settings.model), (ModelSource(each) for _, each in settings.adapter[:2])
    sets = [{}, {"a": first, "b": second}, {"a": second, "b": first}, {"b": second, "a": first}]
    assert len({fingerprint(base, each) for each in sets}) == 3


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (LoraConfig(use_dora=True), "not plain LoRA"),
        (IA3Config(target_modules=["o_proj"], feedforward_modules=[]), "not plain LoRA"),
        (LoraConfig(target_modules=["lm_head"]), "holds .*lm_head"),
        (LoraConfig(modules_to_save=["input_layernorm"]), "holds .*input_layernorm"),
        (LoraConfig(task_type="SEQ_CLS"), "not for a language model"),
    ],
)
@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_adapter_that_cannot_be_mixed_is_refused(settings, tmp_path, config, words):
    adapter = save_adapter(settings.model, tmp_path / "a", config)
    with pytest.raises(ValueError, match=words):
        ServedModel(replace(settings, adapter=[adapter])).load()


def test_an_adapter_with_another_template_is_refused(settings, tmp_path):
    adapter, tokenizer = save_adapter(settings.model, tmp_path / "a", LoraConfig()), tiny.tokenizer()
    tokenizer.chat_template = "other"
    tokenizer.save_pretrained(adapter[1])
    with pytest.raises(ValueError, match="another chat template"):
        ServedModel(replace(settings, adapter=[adapter])).load()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("{base} --adapter {one}", "is not NAME=FOLDER"),
        ("{base} --adapter a={base}", "is no adapter"),
        ("{one} --adapter a={one}", "serve its base"),
        ("{base} --name a --adapter a={one}", "a comes twice"),
        ("{base} --adapter a={one} --expert-parallel 2", "one process"),
    ],
)
def test_bad_flags_are_named(settings, capsys, flags, words):
    with pytest.raises(SystemExit) as exit:
        main(["serve", *flags.format(base=settings.model, one=settings.adapter[0][1]).split(), "--port", "0"])
    assert words in f"{exit.value}{capsys.readouterr().err}"
