import json
import os
import shutil
import subprocess
import sys
import threading
from itertools import accumulate

import corpora
import pytest
import tiny
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, TrainerCallback

from mla_moe.cli import main
from mla_moe.configuration.presets import PRESETS
from mla_moe.trainers.pretraining import PretrainConfig
from mla_moe.trainers.pretraining.ema import EMACallback

BILLION = 10**9


def weights(folder):
    return AutoModelForCausalLM.from_pretrained(folder).state_dict()


def logged(run, name):
    return [entry[name] for entry in run.state.log_history if "loss" in entry]


def command(data, output, *more):
    settings = corpora.SETTINGS | {"model_init_kwargs": json.dumps(corpora.MODEL), "use_cpu": True}
    flags = [part for name, value in settings.items() for part in (f"--{name}", value)]
    return list(map(str, ["pretrain", "--data", data, "--output", output, *flags, *more]))


@pytest.fixture
def corpus(tmp_path):
    (tmp_path / "corpus.txt").write_text("".join(corpora.documents()))
    return tmp_path / "corpus.txt"


def test_the_largest_preset_is_the_papers(tmp_path):
    args = PretrainConfig(tmp_path, preset="671b", use_cpu=True)
    steps = args.steps()
    starts = list(accumulate((step.rows * step.length for step in steps), initial=0))

    def at(billions):
        step = steps[next(index for index, start in enumerate(starts) if start >= billions * BILLION)]
        scheduled = ("learning_rate", "bias_update_speed", "mtp_loss_weight")
        return pytest.approx([step.rows, *(getattr(args, name) * getattr(step, name) for name in scheduled)], rel=1e-3)

    assert 0 <= starts[-1] - 14800 * BILLION < 15360 * 4096
    assert [steps[index].learning_rate for index in (0, 999, 1998, 1999)] == [1 / 2000, 0.5, 1999 / 2000, 1]
    assert (steps[0].rows, steps[0].length) == (3072, 4096)
    assert at(469 / 2) == [9216, 2.2e-4, 0.001, 0.3]
    assert [at(469), at(9999)] == [[15360, 2.2e-4, 0.001, 0.3]] * 2
    assert at(10000) == [15360, 2.2e-4, 0.001, 0.1]
    assert at(11075) == [15360, 2.2e-5 + 1.98e-4 * (1 + 0.5**0.5) / 2, 0.001, 0.1]
    assert at(14299) == [15360, 2.2e-5, 0.001, 0.1]
    assert [at(14300), at(14632)] == [[15360, 2.2e-5, 0, 0.1]] * 2
    assert [at(14633), at(14799)] == [[15360, 7.3e-6, 0, 0.1]] * 2
    assert (args.adam_beta1, args.adam_beta2, args.weight_decay, args.max_grad_norm) == (0.9, 0.95, 0.1, 1)

    args = PretrainConfig(tmp_path, preset="671b", extend="base", use_cpu=True)
    assert [(step.rows, step.length) for step in args.steps()] == [(1920, 2**15)] * 1000 + [(480, 2**17)] * 1000
    assert (args.yarn_factor, args.learning_rate * args.steps()[0].learning_rate) == pytest.approx((40, 7.3e-6))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(PRESETS["671b"].model_config(num_nextn_predict_layers=0))
    assert model.num_parameters() == 671_026_404_352


def test_a_run_learns_and_follows_its_schedules(tmp_path):
    run = corpora.pretrained(tmp_path, tokens=6400, learning_rate=0.02, bias_update_speed=0.002)
    assert logged(run, "cross_entropy")[-1] < 0.7 * logged(run, "cross_entropy")[0]
    assert logged(run, "batch_size")[:4] == [1, 2, 3, 5]
    assert logged(run, "learning_rate") == pytest.approx([0.02 * step.learning_rate for step in run.steps])
    assert logged(run, "bias_update_speed")[-2:] == [0.002, 0]
    assert {*logged(run, "mtp_loss_weight")[:25]} == {0.3} and {*logged(run, "mtp_loss_weight")[-10:]} == {0.1}
    for entry in run.state.log_history[:-1]:
        assert entry["loss"] == pytest.approx(entry["cross_entropy"], rel=1e-5)  # as `eval_loss` is
    assert logged(run, "mtp_loss")[-1] < 0.9 * logged(run, "mtp_loss")[0]


def test_a_step_is_the_same_however_it_is_cut(tmp_path):
    whole, cut = (corpora.pretrained(tmp_path, optim="sgd", per_device_train_batch_size=rows) for rows in (5, 2))
    assert_close(whole.model.state_dict(), cut.model.state_dict(), atol=1e-6, rtol=0)
    for name in ("loss", "cross_entropy", "grad_norm"):
        assert logged(whole, name) == pytest.approx(logged(cut, name), rel=1e-4)


def test_two_ranks_train_as_one(corpus, tmp_path):
    flags = ["--optim", "sgd", "--learning_rate", 0.1, "--per_device_train_batch_size", 2]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    arguments = command(corpus, tmp_path / "two", *flags)
    subprocess.run([*launch, "-m", "mla_moe", *arguments], env=environment, check=True, timeout=200)
    main(command(corpus, tmp_path / "one", *flags))
    for part in ("", "ema"):
        assert_close(weights(tmp_path / "two" / part), weights(tmp_path / "one" / part), atol=1e-5, rtol=0)


def test_the_average_is_of_every_step_and_is_taken_on_another_thread(tmp_path, monkeypatch):
    threads, update = set(), EMACallback._update
    monkeypatch.setattr(EMACallback, "_update", lambda *args: (threads.add(threading.get_ident()), update(*args)))
    run = corpora.trainer(tmp_path, ema_decay=0.3)
    expected = {name: weight.clone() for name, weight in run.model.state_dict().items()}

    class Reference(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            decay = min(0.3, state.global_step / (state.global_step + 9))
            for name, weight in model.state_dict().items():
                expected[name] = decay * expected[name] + (1 - decay) * weight

    run.add_callback(Reference)
    run.train()
    run.save_ema(tmp_path / "ema")
    assert_close(weights(tmp_path / "ema"), expected)
    assert threads and threading.get_ident() not in threads


@pytest.mark.parametrize("stage", ["pre-training", "bf16", "extension"])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, stage):
    settings = {"save_strategy": "steps", "save_steps": 3, "save_total_limit": None, "fim_rate": 0.3}
    if stage == "bf16":
        settings["model_init_kwargs"] = corpora.MODEL | {"dtype": "bfloat16"}
    if stage == "extension":
        corpora.trainer(tmp_path).save_model(tmp_path / "base")
        settings |= {"extend": str(tmp_path / "base"), "extension_stages": [2, 4]}
    unbroken = corpora.pretrained(tmp_path / "run", **settings)
    for last in (len(unbroken.steps), 9, 3):
        for folder in (tmp_path / "run").glob("checkpoint-*"):
            if int(folder.name.split("-")[1]) > last:
                (folder / "trainer_state.json").unlink()  # as a kill in the middle of its save leaves it
        resumed = corpora.pretrained(tmp_path / "run", resume=True, **settings)
        assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), atol=0, rtol=0)
        assert_close(resumed.ema.average, unbroken.ema.average, atol=0, rtol=0)
        assert resumed.rows.position() == unbroken.rows.position()
        assert resumed.model.config.mtp_loss_weight == 0.1
        for name in ("loss", "learning_rate", "bias_update_speed", "mtp_loss_weight", "batch_size"):
            assert logged(resumed, name) == logged(unbroken, name)
    with pytest.raises(ValueError, match="another tokens"):
        corpora.pretrained(tmp_path / "run", resume=True, **settings, tokens=5000)


def test_the_command_goes_from_text_to_a_long_context_that_stock_transformers_opens(corpus, tmp_path):
    base, long = tmp_path / "base", tmp_path / "long"
    main(command(corpus, base, "--eval-data", corpus, "--resume"))  # as if killed before any save
    history = json.loads((base / "training_record.json").read_text())["run"]["log_history"]
    assert sum("eval_loss" in entry for entry in history) >= 2
    main(command(corpus, tmp_path / "halves", "--max_steps", 4))
    main(command(corpus, tmp_path / "halves", "--resume"))
    for part in ("", "ema"):
        assert_close(weights(tmp_path / "halves" / part), weights(base / part), atol=0, rtol=0)

    main(command(corpus, long, "--extend", base, "--logging_steps", 1, "--memory-map"))
    history = json.loads((long / "training_record.json").read_text())["run"]["log_history"][:-1]
    assert [entry["max_length"] for entry in history] == [256, 256, 256, 1024]
    ours, stock = AutoModelForCausalLM.from_pretrained(long), tiny.stock(long)
    assert stock.config.max_position_embeddings == 1280
    assert stock.config.rope_parameters.items() >= {"rope_type": "yarn", "factor": 40}.items()
    assert_close(ours(tiny.tokens(1, 300)).logits, stock(tiny.tokens(1, 300)).logits, atol=1e-4, rtol=0)
    with pytest.raises(SystemExit, match="already scales"):
        main(command(corpus, tmp_path / "longer", "--extend", long))

    for checkpoint in base.glob("checkpoint-*"):
        shutil.rmtree(checkpoint)
    with pytest.raises(SystemExit, match="no whole checkpoint"):
        main(command(corpus, base, "--resume"))
    main(command(corpus, base, "--overwrite", "--ema_decay", 0, "--max_steps", 1))
    assert not list(base.glob("ema/*.safetensors"))


def test_a_given_tokenizer_is_used(corpus, folder, tmp_path):
    main(command(corpus, tmp_path / "run", "--tokenizer", folder, "--max_steps", 1))
    vocabulary = json.loads((tmp_path / "run" / "tokenizer.json").read_text())["model"]["vocab"]
    assert vocabulary == tiny.tokenizer().get_vocab()


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("", [], "is empty"),
        (" \n\n", [], "is empty"),
        ("A few words.", [], "too small: it has .* one batch takes 160"),
        (None, ["--tokenizer", "MODEL", "--model_init_kwargs", '{"vocab_size": 100}'], "103 tokens.* has 100"),
        (None, ["--model_init_kwargs", '{"hiden_size": 8}'], "hiden_size"),
        (None, ["--preset", "671b", "--model_init_kwargs", "{}"], "GiB of memory"),
        (None, ["--preset", "huge"], "preset must be one of"),
        (None, ["--weights", 1, 2], "2 numbers"),
        (None, ["--weights", 0], "positive"),
        (None, ["--tokens", 0], "tokens must be at least 1"),
        (None, ["--tokens", 10**15], "over 5,000,000 steps"),
        (None, ["--gradient_accumulation_steps", 2], "takes no gradient_accumulation_steps"),
        (None, ["--extend", "MODEL"], "max_length is 32"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(corpus, folder, tmp_path, text, flags, message):
    if text is not None:
        corpus.write_text(text)
    with pytest.raises(SystemExit, match=message):
        main(command(corpus, tmp_path / "run", *(folder if flag == "MODEL" else flag for flag in flags)))
    assert not (tmp_path / "run").exists()
