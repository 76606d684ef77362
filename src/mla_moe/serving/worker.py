"""Starts a server: in this process, on ranks that it spawns, or as one of torchrun's ranks."""

import gc
import logging
import os
import signal
import socket
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing
from transformers import PreTrainedTokenizerBase

from mla_moe.loading import without_peft_wrapper
from mla_moe.modeling.parallel import Layout, distribute, loading_hollow, part_of
from mla_moe.serving.addresses import bound_socket
from mla_moe.serving.distributed_engine import DistributedEngine
from mla_moe.serving.engine import Engine
from mla_moe.serving.fingerprint import fingerprint
from mla_moe.serving.scheduler_config import scheduler_config_for
from mla_moe.serving.served_model import ServedModel
from mla_moe.serving.server import Server
from mla_moe.serving.settings import Settings

_KILL_AFTER = 2  # seconds that the other ranks get once one has died
_TRIAL_RANKS = 8  # allowed on fewer cores, to try out a layout
_WARMING_UP = "Warming up."

logger = logging.getLogger(__name__)


def serve(settings: Settings) -> None:
    """Load the model that `settings` names, and serve it until SIGTERM or Ctrl-C."""
    layout = Layout(**settings.layout)
    if dist.is_torchelastic_launched():
        _serve_under_torchrun(settings)
    elif (ranks := settings.ranks or layout.forward_group_size) > 1:
        _start_ranks(settings, ranks)
    else:
        with bound_socket(settings) as bound:
            source = ServedModel(settings, "auto" if torch.cuda.is_available() else None)
            layout.check(source.config, 1)
            _report(f"Loading {settings.model}.")
            tokenizer = source.tokenizer()
            model = without_peft_wrapper(source.load())
            _report(_WARMING_UP)
            engine = Engine(model, scheduler_config_for(model, tokenizer, settings))
            _run_server(settings, bound, source, engine, tokenizer)


def _report(stage: str, rank: int = 0) -> None:
    if rank == 0:
        print(stage, file=sys.stderr, flush=True)


def _run_server(
    settings: Settings, bound: socket.socket, source: ServedModel, engine: Engine, tokenizer: PreTrainedTokenizerBase
) -> None:
    is_disaggregated = settings.prefill_only or settings.prefill_url
    server = Server(
        settings, bound, engine, tokenizer, fingerprint(source, source.adapters) if is_disaggregated else ""
    )
    # SIGTERM may come twice, from a supervisor and from our own launcher. Only a second Ctrl-C is impatient.
    signal.signal(signal.SIGTERM, lambda *_: server.stop())
    signal.signal(signal.SIGINT, lambda *_: server.stop(at_once=server.is_stopping))
    sizes = f"a context of {server.context:,} tokens and a cache of {engine.config.slots:,}"
    gc.freeze()  # a full collection of the libraries' objects would stall every stream
    try:
        print(f"Serving {', '.join(server.names)} at {server.url} with {sizes}.", flush=True)
        server.run()
    finally:
        gc.unfreeze()


def _start_ranks(settings: Settings, ranks: int) -> None:
    if ranks > (most := torch.cuda.device_count() or max(os.cpu_count() or 1, _TRIAL_RANKS)):
        raise ValueError(f"This machine can run {most} ranks, not {ranks}. Lower --ranks, or the layout's sizes.")
    bound_socket(settings).close()
    Layout(**settings.layout).check(ServedModel(settings).config, ranks)
    _report(f"Starting {ranks} ranks.")
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // ranks)))
    with tempfile.TemporaryDirectory() as folder:
        job = torch.multiprocessing.spawn(_serve_on_one_node, (ranks, Path(folder), settings), ranks, join=False)
        signal.signal(signal.SIGTERM, lambda *_: job.processes[0].terminate())
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends it to the ranks too
        try:
            while not job.join(grace_period=_KILL_AFTER):
                pass
        except (torch.multiprocessing.ProcessRaisedException, torch.multiprocessing.ProcessExitedException) as error:
            raise ChildProcessError(f"Rank {error.error_index} ended: {error.msg.strip().splitlines()[-1]}") from error


def _serve_under_torchrun(settings: Settings) -> None:
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if ranks > int(os.environ["LOCAL_WORLD_SIZE"]):
        _serve_rank(settings, rank, ranks, int(os.environ["LOCAL_RANK"]), "env://")
        return
    if os.environ["TORCHELASTIC_USE_AGENT_STORE"] == "True" and rank == 0:
        logger.warning("torchrun's own store listens on every interface. On one node, use --ranks in its place.")
    attempt = Path(os.environ["TORCHELASTIC_ERROR_FILE"]).parents[1]  # a private folder, new at each restart
    _serve_on_one_node(rank, ranks, attempt, settings)


def _serve_on_one_node(rank: int, ranks: int, folder: Path, settings: Settings) -> None:
    """torch.distributed has no authentication, so the ranks meet in a file and talk on loopback."""
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = socket.if_indextoname(1)
    _serve_rank(settings, rank, ranks, rank, (folder / "store").absolute().as_uri())


def _serve_rank(settings: Settings, rank: int, ranks: int, local_rank: int, store: str) -> None:
    if settings.adapter:
        raise ValueError("--adapter needs a worker of one process, so start it without torchrun.")
    with bound_socket(settings) if rank == 0 else nullcontext() as bound:
        source = ServedModel(settings)
        Layout(**settings.layout).check(source.config, ranks)
        _report(f"Loading {settings.model} on {ranks} ranks.", rank)
        tokenizer = source.tokenizer()
        if torch.cuda.is_available():
            torch.cuda.set_device(local_rank)
        dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo", store, world_size=ranks, rank=rank)
        with nullcontext() if source.is_adapter else loading_hollow():
            part = part_of(distribute(source.load(), Layout(**settings.layout)))
        assert part is not None
        part.dispatcher.set_delay(settings.dispatch_delay)
        _report(_WARMING_UP, rank)
        engine = DistributedEngine(part, scheduler_config_for(part.model, tokenizer, settings))
        if bound is not None:
            _run_server(settings, bound, source, engine, tokenizer)
        else:
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, signal.SIG_IGN)  # rank 0 says when the last request is answered
            engine.follow()
    dist.destroy_process_group()
