"""Many mixed requests, some cancelled and some malformed: how each ends, and whether the server's memory stays flat."""

import asyncio
import json
from collections import Counter
from pathlib import Path
from typing import Any

import httpx2
import numpy as np
from harness import parser
from prometheus_client.parser import text_string_to_metric_families
from servers import servable, server, words
from tables import print_header, print_row

CLIENTS, REPORTS = 24, 8
FAULTS = [
    {"n": 10**6},
    {"max_tokens": 10**9},
    {"temperature": -1},
    {"stop": 7},
    {"model": "x"},
    {"logit_bias": {-1: 1}},
]


def request(random: np.random.Generator) -> tuple[str, dict[str, Any]]:
    shared = words(np.random.default_rng(random.integers(4)), 20 * random.integers(3), 100)
    text = f"{shared} {words(random, random.integers(1, 16), 100)}"
    body = {"n": int(random.choice([1, 1, 1, 3])), "max_tokens": int(random.integers(1, 10)), "stop": ["77"]}
    body |= {"stream": random.random() < 0.5, "temperature": int(random.integers(2)), "top_p": 0.9}
    if random.random() < 0.5:
        return "/v1/completions", body | {"prompt": text}
    return "/v1/chat/completions", body | {"messages": [{"role": "user", "content": text}], "logprobs": True}


async def outcome(http: httpx2.AsyncClient, random: np.random.Generator) -> str:
    (path, body), kind = request(random), random.choice(["good", "cancelled", "malformed"], p=[0.7, 0.15, 0.15])
    if kind == "malformed":
        faulty = json.dumps(body | random.choice(FAULTS))
        response = await http.post(path, content=faulty[: random.choice([len(faulty) // 2, len(faulty)])])
        return "refused" if response.is_client_error and response.json()["error"]["message"] else "wrong"
    if kind == "cancelled":
        try:
            async with asyncio.timeout(random.uniform(0, 0.5)):
                body |= {"max_tokens": 1000, "stop": None, "ignore_eos": True}
                response = await http.post(path, json=body)
        except TimeoutError:
            return "cancelled"
    else:
        response = await http.post(path, json=body)
    bodies = response.text.removesuffix("data: [DONE]\n\n").split("data: ")[1:] if body["stream"] else [response.text]
    ends = [own["index"] for each in bodies for own in json.loads(each).get("choices", ()) if own["finish_reason"]]
    return "answered" if response.is_success and sorted(ends) == list(range(body["n"])) else "wrong"


async def soak(url: str, requests: int) -> None:
    outcomes, random = Counter[str](), np.random.default_rng(0)
    kinds = "answered", "cancelled", "refused", "wrong"
    print_header(["Requests", *map(str.capitalize, kinds), "Slots held", "Slots reusable", "Resident MiB"])
    async with httpx2.AsyncClient(base_url=url, timeout=None, trust_env=False) as http:

        async def keep_asking(left: list[np.random.Generator]) -> None:
            while left:
                outcomes.update([await outcome(http, left.pop())])

        for _ in range(REPORTS):
            left = random.spawn(requests // REPORTS)
            await asyncio.gather(*(keep_asking(left) for _ in range(CLIENTS)))
            await asyncio.sleep(0.5)  # for the last cancellations
            families = text_string_to_metric_families((await http.get("/metrics")).text)
            now = {sample.name: int(sample.value) for family in families for sample in family.samples}
            memory = (
                now["mla_moe_slots_in_use"],
                now["mla_moe_slots_reusable"],
                now["process_resident_memory_bytes"] >> 20,
            )
            print_row([outcomes.total(), *(outcomes[kind] for kind in kinds), *memory])


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--model", type=Path, help="a chat model's folder (the shape small)")
    options.add_argument("--requests", type=int, default=2000)
    options.add_argument("--cache-gib", default=0.01, help="small, so that it is full from early on")
    args = options.parse_args()
    with server("mla-moe", args.model or servable("small", args.models), "--cache-gib", args.cache_gib) as url:
        asyncio.run(soak(url, args.requests))


if __name__ == "__main__":
    main()
