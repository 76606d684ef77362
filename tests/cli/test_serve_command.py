"""`mla-moe serve` as processes: an adapter, signals, and workers with parallel layouts of their own."""

from concurrent.futures import ThreadPoolExecutor

import families
import openai
import psutil
import pytest
import servers
import tiny
from peft import LoraConfig, get_peft_model
from rank_serving import attention_in_flight
from ranks import FIELDS, run, saved
from servers import ENDLESS, client, greedy
from transformers import AutoModelForCausalLM

pytestmark = servers.USES_COMPLETIONS
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-conf=store_type=file"]


@pytest.fixture(autouse=True)
def _on_one_cpu_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def test_an_adapter_is_served_and_sigterm_lets_a_reply_finish(folder, tmp_path, capfd):
    lora = LoraConfig(r=2, init_lora_weights=False)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(folder), lora)
    adapted.save_pretrained(tmp_path / "adapter")
    assert greedy(adapted, "a", 8) != greedy(tiny.model(), "a", 8)
    with servers.Command(tmp_path / "adapter") as process:
        options = ENDLESS | {"max_tokens": 100, "temperature": 0, "stream": True}
        stream = client(process.url()).completions.create(**options)
        process.terminate()
        assert "".join(chunk.choices[0].text for chunk in stream) == greedy(adapted, "a", 100, eos_token_id=None)
        assert process.wait(30) == 0
    assert {f"Loading {tmp_path / 'adapter'}.", "Warming up."} <= set(capfd.readouterr().err.splitlines())


def test_parallel_workers(tmp_path, monkeypatch):
    """Prefill under torchrun with tensor parallelism; decode on its own ranks, with experts that move and overlap."""
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    folder, model = tmp_path / "model", tiny.model(**FIELDS, vocab_size=families.VOCABULARY)
    for each in (model, tokenizer := families.tokenizer("V3.1")):
        each.save_pretrained(folder)
    launcher = [*TORCHRUN, f"--rdzv-endpoint={tmp_path / 'meeting'}", "--local-addr=127.0.0.1"]
    experts = "--expert-parallel", 2, "--overlap", "--redundant-experts", 2, "--replace-every", 5, "--use-mtp"
    port = servers.free_port()
    with (
        servers.Command(folder, "--prefill-only", "--tensor-parallel", 2, "--port", port, launcher=launcher) as prefill,
        servers.Command(folder, "--prefill-url", f"http://127.0.0.1:{port}", *experts) as decode,
        ThreadPoolExecutor(32) as clients,
    ):
        url, _ = decode.url(), prefill.url()
        api, options = client(url), {"model": "tiny", "max_tokens": 6, "temperature": 0}
        answers = clients.map(lambda each: api.completions.create(prompt=each, **options), servers.PROMPTS)
        expected = [greedy(model, each, 6, tokenizer) for each in servers.PROMPTS]
        cut = "\N{REPLACEMENT CHARACTER}"  # the server leaves out a last character that is unfinished
        assert [each.choices[0].text.rstrip(cut) for each in answers] == [each.rstrip(cut) for each in expected]
        with servers.running(model, tokenizer) as alone:
            assert servers.tool_loop(url) == servers.tool_loop(alone.url)

        family = [own for top in (prefill, decode) for own in psutil.Process(top.pid).children(True)]
        family += [psutil.Process(top.pid) for top in (prefill, decode)]
        listening = {each.laddr.ip for own in family for each in own.net_connections() if each.status == "LISTEN"}
        assert listening == {"127.0.0.1"}

        stream = api.completions.create(stream=True, **ENDLESS)
        max(psutil.Process(decode.pid).children(), key=lambda own: (own.create_time(), own.pid)).kill()  # rank 1
        with pytest.raises(openai.APIError, match="has stopped"):
            list(stream)
        assert decode.wait(30) == 1


def test_with_overlap_attention_runs_while_tokens_travel(tmp_path):
    for without, overlapped in run(2, attention_in_flight, saved(tmp_path / "model")):
        assert without == [False] * 9  # three layers, in a prefill and two steps
        assert overlapped == [True] * 18
