"""`mla-moe serve`: an OpenAI-compatible server."""

import argparse
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from mla_moe.serving.settings import Settings

_COUNT, _SWITCH = {"type": int, "metavar": "N"}, {"action": "store_true"}
_LAYOUT: dict[str, tuple[str, dict[str, Any]]] = {
    "expert_parallel": ("ranks over which each layer's experts are spread", _COUNT),
    "tensor_parallel": ("ranks that share requests, and split the heads", _COUNT),
    "redundant_experts": ("spare slots in each layer, for copies of its busiest experts", _COUNT),
    "replace_every": ("passes after which those are placed anew", _COUNT),
    "overlap": ("run two micro-batches, so that one computes while the other travels", _SWITCH),
    "fp8_dispatch": ("send tokens to their experts in FP8", _SWITCH),
}


def add_flags(parser: argparse.ArgumentParser, model: Callable[[str], str], positive: Callable[[str], int]) -> None:
    def flag(name: str, meaning: str, **options: Any) -> None:
        default = getattr(Settings, name.replace("-", "_"), None)
        shown = f"{meaning} ({default})".strip() if default else meaning
        parser.add_argument(f"--{name}", default=argparse.SUPPRESS, help=shown, **options)

    def named(text: str) -> tuple[str, str]:
        name, _, folder = text.partition("=")
        if not (name and folder):
            raise argparse.ArgumentTypeError(f"{text!r} is not NAME=FOLDER")
        return name, model(folder)

    parser.add_argument("model", type=model, help="GGUF file, or folder or hub id of a model or an adapter")
    flag("name", "the model's name in requests (as typed)")
    flag(
        "adapter", "one to serve beside the model; may be repeated", type=named, action="append", metavar="NAME=FOLDER"
    )
    flag("dtype", "", choices=["auto", "bfloat16", "float32"])
    flag("host", "any but loopback needs a key in MLA_MOE_API_KEY")
    flag("port", "0 takes a free one", type=int)
    flag("cache-gib", "the cache's budget on each rank (2, or half a GPU's free memory)", type=float)
    flag("max-context", "tokens in a prompt and its reply (the model's own limit)", type=positive)
    flag("max-batch", "replies written at once, and the most that one request may ask for", type=positive)
    flag("max-requests", "requests that may run or wait", type=positive)
    flag("max-body-mib", "a request's size", type=positive)
    flag("chunk", "prompt tokens read between two decoding steps", type=positive)
    flag("use-mtp", "always or never draft (where it pays)", action=argparse.BooleanOptionalAction)
    flag("prefill-only", "be a prefill worker", action="store_true")
    flag("prefill-url", "be a decode worker, with this prefill worker; may be repeated", action="append")
    flag("ranks", "processes to start on this machine (as many as the layout needs)", type=positive)
    flag("dispatch-delay", "seconds that each dispatch lasts at least, to try out a slower network", type=float)
    for name, (meaning, options) in _LAYOUT.items():
        spellings = dict.fromkeys((f"--{name.replace('_', '-')}", f"--{name}"))  # the second is the trainers'
        parser.add_argument(*spellings, default=argparse.SUPPRESS, help=meaning, **options)


def run(**options: Any) -> None:
    if not all(map(find_spec, ("fastapi", "llguidance", "prometheus_client", "uvicorn"))):
        raise ModuleNotFoundError("Serving needs the serve extra. In a clone, run pip install '.[serve]'.")
    from mla_moe.serving.worker import serve

    layout = {name: options.pop(name) for name in _LAYOUT.keys() & options}
    serve(Settings(**options, layout=layout))
