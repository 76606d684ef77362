"""Every interface on one GPU and split over two, against the CPU. `test_simulated.py` runs this where there is none."""

import io
import json
from dataclasses import replace

import datasets
import pytest
import relatives
import runs
import scaled
import servers
import tiny
import torch
from commands import train
from four_bits import write_int4_pair
from generating import assert_same, generate, uncached
from peft import LoraConfig, PeftModel, get_peft_model
from placements import ALIGNED, GPUS, PLACEMENTS, load, needs_gpu, on_one_gpu
from schedulers import finish, fresh, replies, request
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, pipeline

from mla_moe import use_backend
from mla_moe.cli import main
from mla_moe.serving.served_model import ServedModel
from mla_moe.serving.settings import Settings
from mla_moe.trainers import GRPOConfig, GRPOTrainer

pytestmark = needs_gpu
placements = pytest.mark.parametrize("placement", PLACEMENTS)

ROWS = tiny.padded([tiny.tokens(7), tiny.tokens(3)], "left")
PROMPTS = datasets.Dataset.from_dict({"prompt": ["abc", "de"]})
MODES = {
    "greedy": {},
    "drafts": {"use_mtp": True, "num_assistant_tokens": 3},
    "beams": {"num_beams": 2, "repetition_penalty": 1.2},
    "static": {"cache_implementation": "static"},
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    tiny.model(**ALIGNED).save_pretrained(folder := tmp_path_factory.mktemp("model"))
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def on_gpu(common):
    return common | {"use_cpu": False, "dataloader_pin_memory": False, "max_steps": 1}


@placements
@pytest.mark.parametrize("mode", MODES)
def test_generate_gives_the_cpus_tokens(saved, placement, mode):
    options = ROWS | MODES[mode] | {"max_new_tokens": 5}
    assert_same(generate(load(saved, placement), **options), uncached(load(saved), **options), check_device=False)


@pytest.mark.parametrize("mode", ["greedy", "drafts"])
def test_paged_decoding_replays_the_cpus_tokens(saved, mode):
    options = ROWS | MODES[mode] | {"max_new_tokens": 6}
    with use_backend("cuda"):
        output = generate(load(saved, "one GPU"), **options)
    assert_same(output, uncached(load(saved), **options), check_device=False)


@pytest.mark.parametrize("model_type", ["mistral4", "glm_moe_dsa"])
def test_a_relative_in_auto_mode_gives_the_cpus_tokens(model_type):
    model, options = relatives.model(model_type, **ALIGNED), ROWS | {"max_new_tokens": 3, "use_mtp": False}
    expected = uncached(model, **options)
    assert_same(generate(model.cuda(), **options), expected, check_device=False)


@pytest.mark.parametrize("source", ["prompt_lookup_num_tokens", "assistant_model"])
def test_steps_after_a_crop_see_the_cache_as_it_is(saved, source):
    model, ids = load(saved, "one GPU"), tiny.tokens(1, 50)
    drafts = 2 if source == "prompt_lookup_num_tokens" else tiny.model(num_hidden_layers=1).cuda()
    output = generate(model, input_ids=ids, max_new_tokens=14, **{source: drafts})
    assert output.sequences.tolist() == generate(load(saved), input_ids=ids, max_new_tokens=14).sequences.tolist()


@placements
def test_an_fp8_model_generates_what_its_weights_say(tmp_path, placement):
    fp8, plain = scaled.write_pair(tmp_path / "fp8", tmp_path / "plain")
    options = {"input_ids": tiny.tokens(1, 5), "max_new_tokens": 4}
    assert_same(generate(load(fp8, placement), **options), generate(load(plain), **options), check_device=False)


def test_an_int4_model_generates_what_its_weights_say(tmp_path):
    int4, plain = write_int4_pair(tmp_path, num_hidden_layers=2)
    options = {"input_ids": tiny.tokens(1, 5), "max_new_tokens": 4, "use_mtp": True}
    assert_same(generate(load(int4, PLACEMENTS[0]), **options), generate(load(plain), **options), check_device=False)


@placements
def test_a_saved_adapter_generates_and_trains_as_on_the_cpu(saved, placement, tmp_path):
    get_peft_model(load(saved), LoraConfig(target_modules="all-linear", init_lora_weights=False)).save_pretrained(
        tmp_path
    )
    batch, results = tiny.packed([tiny.tokens(9), tiny.tokens(5)]), []
    for model in (
        PeftModel.from_pretrained(load(saved, each), tmp_path, is_trainable=True) for each in (placement, None)
    ):
        tokens = generate(model, **ROWS, max_new_tokens=4).sequences
        inputs = {name: each.to(model.device) for name, each in batch.items()}
        model.train()(**inputs, labels=inputs["input_ids"], logits_to_keep=1).loss.backward()
        results.append([tokens, *(each.grad for each in model.parameters() if each.requires_grad)])
    assert_close(*results, atol=1e-4, rtol=1e-4, check_device=False)


@placements
def test_an_sft_step_is_the_cpus(saved, placement, on_gpu):
    trained, expected = runs.sft(load(saved, placement), on_gpu | runs.ONE_SGD_STEP).model, load(saved).train()
    batch = tiny.padded(runs.ROWS, "right")
    expected(**batch, labels=batch["input_ids"]).loss.backward()
    torch.optim.SGD(expected.parameters(), runs.ONE_SGD_STEP["learning_rate"]).step()
    assert_close(trained.state_dict(), expected.state_dict(), atol=1e-4, rtol=0, check_device=False)


def test_trainers_take_a_model_that_auto_left_on_one_gpu(saved, on_gpu):
    model = AutoModelForCausalLM.from_pretrained(saved, device_map="auto")
    assert all(map(on_one_gpu, runs.sft(model, on_gpu).model.parameters()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_stays_so_and_near_fp32(saved, dtype):
    model, dtypes, batch = load(saved, "one GPU", dtype=dtype).train(), set(), ROWS | {"labels": ROWS["input_ids"]}
    for layer in model.model.layers:
        layer.register_forward_pre_hook(lambda _, inputs: dtypes.add(inputs[0].dtype))
    with torch.autocast("cuda", dtype):
        loss = model(**{name: each.cuda() for name, each in batch.items()}).loss
    loss.backward()
    assert dtypes == {dtype} and all(each.grad.isfinite().all() for each in model.parameters())
    assert loss.item() == pytest.approx(load(saved).train()(**batch).loss.item(), rel=0.02)


@placements
@pytest.mark.parametrize(("precision", "adapter"), [("bf16", None), ("fp16", LoraConfig())], ids=["bf16", "fp16 LoRA"])
def test_grpo_learns(saved, placement, precision, adapter, on_gpu):
    model = load(saved, placement, dtype=torch.bfloat16 if precision == "bf16" else torch.float16)
    args = GRPOConfig(
        **on_gpu | {precision: True}, per_device_train_batch_size=4, num_generations=2, max_completion_length=3
    )
    first_token = lambda completion_ids, **_: [ids[0] / 100 for ids in completion_ids]  # noqa: E731
    trainer = GRPOTrainer(model, first_token, args, PROMPTS, processing_class=tiny.tokenizer(), peft_config=adapter)
    trainer.train()
    assert trainer.state.log_history[0]["kl"] < 1e-3 and trainer.state.log_history[0]["grad_norm"] > 0


@placements
@servers.USES_COMPLETIONS
def test_the_server_and_a_pipeline_answer_as_on_the_cpu(saved, placement):
    model, expected = load(saved, placement), servers.greedy(load(saved), "Hello", 4)
    complete = pipeline("text-generation", model, tokenizer=tiny.tokenizer())
    assert complete("Hello", max_new_tokens=4, do_sample=False)[0]["generated_text"] == f"Hello{expected}"
    with servers.running(model) as server, servers.client(server.url) as client:
        body = {"model": "tiny", "prompt": "Hello", "max_tokens": 4}
        assert client.completions.create(**body, temperature=0, logprobs=1).choices[0].text == expected
        assert client.completions.create(**body, top_p=0.9, presence_penalty=1, n=2).usage.completion_tokens


@pytest.mark.parametrize("backend", ["auto", "cuda"])
def test_the_server_mixes_adapters_and_takes_forced_tokens_as_on_the_cpu(saved, tmp_path, backend):
    get_peft_model(load(saved), LoraConfig(r=2, init_lora_weights=False, target_modules="all-linear")).save_pretrained(
        tmp_path
    )

    def tokens(device):
        scheduler = fresh(ServedModel(Settings(str(saved), adapter=[("a", str(tmp_path))]), device).load())
        events = scheduler.step([replace(request(at, 3 + at, tokens=4, logprobs=None), adapter=at) for at in (0, 1)])
        scheduler.running[1].choices[0].sequence.forced = [5, 6]
        return replies(events + finish(scheduler, []))

    with use_backend(backend):
        assert tokens("cuda:0") == tokens(None)


def test_the_commands_run(saved, tmp_path, monkeypatch, capsys):
    if GPUS > 1:  # so little memory that "auto" splits the model
        size = load(saved).get_memory_footprint()
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda *_: (size * 9 // 10, 2**33))
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    main(["chat", str(saved), "--max-new-tokens", "3"])
    (text := tmp_path / "text.jsonl").write_text(json.dumps({"text": "one two three four five " * 4}))
    main(["eval", str(saved), "--text", str(text)])
    assert "bits_per_byte" in capsys.readouterr().out
    gpu = ["--use_cpu", False, "--bf16", True, "--dataloader_pin_memory", False, "--per_device_train_batch_size", 2]
    records = {
        "sft": {"text": "one two"},
        "reward": {"prompt": "a", "chosen": "yes", "rejected": "no"},
        "grpo": {"prompt": "1 + 1", "answer": "2"},
    }
    for command, record in records.items():
        more = ["--num_generations", 2, "--max_completion_length", 2] * (command == "grpo")
        train(command, saved, [record] * 4 * GPUS, tmp_path / command, *gpu, *more)
        assert (tmp_path / command / "model.safetensors").exists()


def test_the_fitting_commands_run(tmp_path):
    tiny.dense(tmp_path / "source", "mixtral", num_hidden_layers=1, num_local_experts=4)
    (tmp_path / "data.txt").write_text("one two three four five six " * 50)
    sizes = ["--context", 256, "--tokens", 768, "--own-texts", 0, "--steps", 1]
    main(["convert", *map(str, [tmp_path / "source", tmp_path / "out", "--data", tmp_path / "data.txt", *sizes])])
    assert load(tmp_path / "out")(tiny.tokens(1, 4)).logits.isfinite().all()


@pytest.mark.parametrize(("share", "experts_on_cpu"), [(2, 0), (0.8, 2), (0.45, 4)])
def test_auto_keeps_a_model_on_one_gpu_and_moves_out_only_experts(saved, share, experts_on_cpu):
    room = int(share * load(saved).get_memory_footprint())
    budgets = dict.fromkeys(range(GPUS if share > 1 else 1), room) | {"cpu": 2**30}
    model = AutoModelForCausalLM.from_pretrained(saved, device_map="auto", max_memory=budgets)
    elsewhere = [name for name, each in model.named_parameters() if not on_one_gpu(each)]
    assert len(elsewhere) == 2 * experts_on_cpu and all(".mlp.experts." in name for name in elsewhere)
    assert_same(
        generate(model, **ROWS, max_new_tokens=2), generate(load(saved), **ROWS, max_new_tokens=2), check_device=False
    )
