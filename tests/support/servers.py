"""Our server on loopback: on threads of the test's own process, or as the command."""

import json
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from functools import partial

import httpx2
import openai
import pytest
import tiny
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from mla_moe.serving import scheduler
from mla_moe.serving.addresses import bound_socket
from mla_moe.serving.engine import Engine
from mla_moe.serving.scheduler_config import scheduler_config_for
from mla_moe.serving.server import Server
from mla_moe.serving.settings import Settings

USES_COMPLETIONS = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")  # by OpenAI's client
HELLO = [{"role": "user", "content": "Hello"}]
PROMPTS = [("shared start " * (number % 4) + f"{number} " * number) or "a" for number in range(32)]
ENDLESS = {"model": "tiny", "prompt": "a", "max_tokens": 4000, "extra_body": {"ignore_eos": True}}


@contextmanager
def running(model=None, tokenizer=None, fingerprint="tiny", **settings):
    model, settings = model or tiny.model(), Settings("tiny", **{"port": 0, "cache_gib": 0.05} | settings)
    tokenizer = tokenizer or tiny.tokenizer()
    with bound_socket(settings) as bound:
        engine = Engine(model, scheduler_config_for(model, tokenizer, settings))
        server = Server(settings, bound, engine, tokenizer, fingerprint)
        thread = threading.Thread(target=server.run)
        thread.start()
        try:
            yield server
        finally:
            server.stop(at_once=True)
            thread.join()


class Command(subprocess.Popen):
    def __init__(self, folder, *flags, launcher=()):
        words = [sys.executable, *launcher, "-m", "mla_moe", "serve", folder, "--name", "tiny", "--port", 0, *flags]
        super().__init__(list(map(str, words)), stdout=subprocess.PIPE, text=True)

    def url(self):
        """Wait until it serves."""
        return re.search(r"http://\S+", self.stdout.readline())[0]

    def __exit__(self, *details):
        self.terminate()
        super().__exit__(*details)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def client(url, key="none"):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=60, http_client=plain())


def plain(url=""):
    return httpx2.Client(base_url=url, trust_env=False, timeout=60)


def metric(url, name):
    with plain(url) as http:
        return float(re.search(rf"^mla_moe_{re.escape(name)} (\S+)$", http.get("/metrics").text, re.MULTILINE)[1])


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def greedy(model, prompt, tokens, tokenizer=None, **options):
    """What `generate()` answers."""
    tokenizer = tokenizer or tiny.tokenizer()
    ids = tokenizer(prompt, return_tensors="pt")["input_ids"]
    written = model.generate(ids, max_new_tokens=tokens, do_sample=False, use_mtp=False, **options)[0, ids.shape[1] :]
    return tokenizer.decode(written, skip_special_tokens=True)


def byte_tokenizer(*added):
    """Each byte is a token."""
    alphabet = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.add_tokens(list(added))
    return tokenizer


def script(monkeypatch, tokenizer, text):
    """Make the model's every reply this text, and then EOS."""
    tokens = [*tokenizer.encode(text), tokenizer.eos_token_id]

    def choose(sampler):
        sampler.counts[0] += 1
        return tokens[sampler.counts[0] - 1]

    monkeypatch.setattr(scheduler, "sample", lambda samplers, _: list(map(choose, samplers)))


def streamed(api, **options):
    with api.chat.completions.stream(model="tiny", **options) as stream:
        return stream.get_final_completion()


def tool_loop(url):
    """Two calls' arguments, and the answer after their results. A random model makes calls only if it must."""
    schema = {"properties": {"days": {"enum": [1, 20, 300]}}, "required": ["days"], "additionalProperties": False}
    tools, history, found = [{"type": "function", "function": {"name": "rain", "parameters": schema}}], [*HELLO], []
    ask = partial(client(url).chat.completions.create, model="tiny", messages=history, tools=tools, temperature=0)
    for _ in range(2):
        [choice] = ask(tool_choice="required", parallel_tool_calls=False).choices
        [call] = choice.message.tool_calls
        history += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "0 mm"}]
        found.append(json.loads(call.function.arguments))
    return found, ask(tool_choice="none", max_tokens=4).choices[0].message.content
