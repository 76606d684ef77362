"""Constrained output from a random model, over HTTP: its validity on 50 schemas, and its throughput beside free text.

The model has the shape `small`, and SmolLM2's tokenizer. For throughput, all clients start at once with short prompts,
and sample replies that `max_tokens` cuts. The loads take turns, and each figure is the median of the runs. This needs
the jsonschema package.
"""

import argparse
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any

import httpx2
import jsonschema
from harness import checkpoint, parser
from servers import server
from tables import print_header, print_row
from transformers import AutoTokenizer

Schema = dict[str, Any]


def record(**properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


def rows_of(item: Schema, least: int, most: int) -> Schema:
    return {"type": "array", "items": item, "minItems": least, "maxItems": most}


WORD, COUNT = {"type": "string", "maxLength": 24}, {"type": "integer", "minimum": -5, "maximum": 900}
COLOUR, FLAG = {"enum": ["red", "grün", "青", None, 3]}, {"type": "boolean"}
VALUES = [
    *(WORD, COUNT, COLOUR, FLAG, {"const": {"a": [1, '"\n']}}, {"type": "number", "minimum": 0, "maximum": 1}),
    *({"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}, {"type": "string", "format": "date"}),
    *({"anyOf": [COUNT, WORD, {"type": "null"}]}, COUNT | {"multipleOf": 7}),
]
CONTAINERS = [
    lambda value: record(value=value),
    lambda value: rows_of(record(first=value, second=FLAG), 1, 3),
    lambda value: record(a=value, b=WORD, c=value) | {"required": ["b"]},
    lambda value: {"type": "array", "prefixItems": [value, COLOUR], "items": False, "minItems": 2},
    lambda value: record(inner={"$ref": "#/$defs/inner"}) | {"$defs": {"inner": record(list=rows_of(value, 0, 2))}},
]
LOADS = {
    "Free text": None,
    "One long string": record(text={"type": "string", "pattern": "^[a-zA-Z ]+!{900}$"}),
    "Records": rows_of(record(customer_name=WORD, items_in_stock=COUNT, colour=COLOUR, is_available=FLAG), 99, 99),
}


def with_tokenizer(root: Path) -> Path:
    if not ((folder := checkpoint("smollm-vocabulary", root)) / "tokenizer.json").exists():
        AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(folder)
    return folder


def ask(client: httpx2.Client, schema: Schema | None, seed: int, tokens: int) -> dict[str, Any]:
    shaped = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    body = {"prompt": f"Client {seed}:", "seed": seed, "max_tokens": tokens} | (shaped if schema else {"ignore_eos": 1})
    return client.post("/v1/completions", json=body).raise_for_status().json()


def check_validity(client: httpx2.Client, clients: ThreadPoolExecutor) -> None:
    schemas, ended = [wrap(value) for wrap, value in product(CONTAINERS, VALUES)], 0
    for schema, answer in zip(schemas, clients.map(lambda each: ask(client, each, 0, 256), schemas), strict=True):
        if (choice := answer["choices"][0])["finish_reason"] == "stop":
            jsonschema.validate(json.loads(choice["text"]), schema, format_checker=jsonschema.FormatChecker())
            ended += 1
    print(f"Of {len(schemas)} replies, {ended} ended by themselves, and all of those are valid.\n")


def speed(client: httpx2.Client, clients: ThreadPoolExecutor, schema: Schema | None, args: argparse.Namespace) -> float:
    started = time.perf_counter()
    answers = list(clients.map(lambda seed: ask(client, schema, seed, args.reply), range(args.clients)))
    return sum(each["usage"]["completion_tokens"] for each in answers) / (time.perf_counter() - started)


def main() -> None:
    options = parser(__doc__)
    for name, default in {"clients": 16, "reply": 128, "runs": 3}.items():
        options.add_argument(f"--{name}", type=int, default=default)
    args = options.parse_args()
    with (
        server("mla-moe", with_tokenizer(args.models)) as url,
        httpx2.Client(base_url=url, timeout=None, trust_env=False) as client,
        ThreadPoolExecutor(args.clients) as clients,
    ):
        check_validity(client, clients)
        runs = [[speed(client, clients, schema, args) for schema in LOADS.values()] for _ in range(args.runs)]
    speeds = [statistics.median(each) for each in zip(*runs, strict=True)]
    print_header(["Load", "Tokens per second", "Of free text"])
    for name, own in zip(LOADS, speeds, strict=True):
        print_row([name, f"{own:,.0f}", f"{own / speeds[0]:.0%}"])


if __name__ == "__main__":
    main()
