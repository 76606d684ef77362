"""Two hosts on this machine: network namespaces, joined by a virtual cable and to nothing else."""

import ctypes
import multiprocessing
import os
import shutil
import subprocess
import time
from pathlib import Path

import httpx2
import rank_training
import ranks
import servers
import torch
import torch.distributed as dist
from transformers import TrainerCallback

from mla_moe.cli import main

ADDRESSES = ["192.0.2.1", "192.0.2.2"]  # reserved for documentation
PROMPTS = servers.PROMPTS[:6]
TIMEOUT = 15
_CABLE, _KEY = "cable", "key-of-the-test"
_NEW_NETWORK, _NEW_USER = 0x40000000, 0x10000000  # flags of `unshare` and `setns`


def _system_call(name, *args):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*args):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def _ip(command):
    if error := subprocess.run(["ip", *command.split()], capture_output=True, text=True).stderr:
        raise OSError(f"ip {command}: {error}")


class Hosts:
    """Makes them, and leaves this process on the first. They end with its last child."""

    def __init__(self):
        if not (shutil.which("ip") and Path("/proc/self/ns/net").exists()):
            raise OSError("they take Linux and iproute2")
        if user := os.getuid():  # anyone may be root in a user namespace
            _system_call("unshare", _NEW_USER)
            Path("/proc/self/uid_map").write_text(f"0 {user} 1")
        self.namespaces = []
        for _ in ADDRESSES:
            _system_call("unshare", _NEW_NETWORK)
            self.namespaces.append(os.open("/proc/self/ns/net", os.O_RDONLY))
        _ip(f"link add name {_CABLE} type veth peer name {_CABLE} netns /proc/{os.getpid()}/fd/{self.namespaces[0]}")
        for host in (1, 0):
            self._enter(host)
            for command in (
                f"address add {ADDRESSES[host]}/24 dev {_CABLE}",
                "link set lo up",
                f"link set {_CABLE} up",
            ):
                _ip(command)

    def _enter(self, host):
        _system_call("setns", self.namespaces[host], _NEW_NETWORK)

    def start(self, host, variables, function, *args):
        def run():
            self._enter(host)
            os.environ.update({name: str(value) for name, value in variables.items()}, GLOO_SOCKET_IFNAME=_CABLE)
            function(*args)

        (process := multiprocessing.get_context("fork").Process(target=run, daemon=True)).start()
        return process

    def start_job(self, per_host, port, function, *args):
        """With the variables that torchrun would set."""
        job = {"WORLD_SIZE": 2 * per_host, "LOCAL_WORLD_SIZE": per_host, "TORCHELASTIC_RUN_ID": "test"}
        job |= {"MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": port, "OMP_NUM_THREADS": 1}
        return [
            self.start(rank // per_host, job | {"RANK": rank, "LOCAL_RANK": rank % per_host}, function, *args)
            for rank in range(2 * per_host)
        ]


class _CableCutter(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 2:
            dist.barrier()  # the checkpoint is whole
            if args.process_index == 0:
                _ip(f"link set {_CABLE} down")


def _train_until_cut(model, folder):
    layout = {"expert_parallel": 4, "shard_optimizer": True, "ddp_timeout": TIMEOUT}
    run = rank_training.trainer(model, folder, **rank_training.ADAMW | layout)
    run.add_callback(_CableCutter())
    run.train()


def _resume(model, folder):
    layout = {"sharded_parallel": 2, "expert_parallel": 2}  # shards within a host, and replicas across them
    result = rank_training.train(model, folder, folder / "checkpoint-2", **rank_training.ADAMW | layout)
    if dist.get_rank() == 0:
        torch.save(result, folder / "result")
    dist.barrier()


def _serve(hosts, model):
    """The second host prefills. Decoding has half of the experts on each host."""

    def serve(host, port, *flags):
        os.environ["MLA_MOE_API_KEY"] = _KEY
        options = "--name", "tiny", "--cache-gib", 0.05, "--host", ADDRESSES[host], "--port", port
        main(list(map(str, ["serve", model, *options, *flags])))

    prefill_url, url = f"http://{ADDRESSES[1]}:8001", f"http://{ADDRESSES[0]}:8000"
    workers = [hosts.start(1, {}, serve, 1, 8001, "--prefill-only")]
    workers += hosts.start_job(1, 29502, serve, 0, 8000, "--prefill-url", prefill_url, "--expert-parallel", 2)
    try:
        while not _is_healthy(url):
            assert all(worker.is_alive() for worker in workers)
            time.sleep(0.2)
        complete, options = servers.client(url, _KEY).completions.create, {"max_tokens": 6, "temperature": 0}
        return [complete(model="tiny", prompt=prompt, **options).choices[0].text for prompt in PROMPTS]
    finally:
        ranks.exit_codes(workers, 0)


def _is_healthy(url):
    try:
        return servers.plain(url).get("/health").is_success
    except httpx2.TransportError:
        return False


def everything(model, folder):
    """The results by name, or why there can be no such hosts."""
    try:
        hosts = Hosts()
    except OSError as error:
        return str(error)
    results = {"cut": ranks.exit_codes(hosts.start_job(2, 29500, _train_until_cut, model, folder), 300)}
    results["checkpoints"] = [each.name for each in folder.glob("checkpoint-*")]
    _ip(f"link set {_CABLE} up")
    assert ranks.exit_codes(hosts.start_job(2, 29501, _resume, model, folder), 300) == [0] * 4
    return results | {"resumed": torch.load(folder / "result", weights_only=False), "replies": _serve(hosts, model)}
