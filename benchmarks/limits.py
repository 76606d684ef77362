"""The most tokens per second that this CPU allows: the slower of reading memory and of multiplying, both measured."""

import functools
import time
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from numba.core import cgutils
from numba.extending import intrinsic

_STREAMS = 4  # for each thread, since one stream does not fill the memory's queue
_CHAINS = 12  # independent sums, to hide an instruction's latency
_DEPTH = 8  # products that AVX2 can add up before it must widen them


@numba.njit(parallel=True)
def _read(words: np.ndarray) -> int:
    total = 0
    for thread in numba.prange(len(words)):
        first, second, third, fourth = words[thread, 0], words[thread, 1], words[thread, 2], words[thread, 3]
        own = 0
        for index in range(len(first)):
            own ^= first[index] ^ second[index] ^ third[index] ^ fourth[index]
        total += own
    return total


@functools.cache
def _words() -> np.ndarray:
    threads = numba.get_num_threads()
    return np.random.default_rng(0).integers(2**62, size=(threads, _STREAMS, 2**26 // threads // _STREAMS + 72))


def _rate(amount: int, work: Callable[[], Any]) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return amount / min(times)


def machine() -> tuple[float, float]:
    """Bytes, and multiplications, per second."""
    squares = torch.ones(1024, 1024), torch.ones(1024, 1024, dtype=torch.bfloat16)
    products = max(_rate(1024**3, functools.partial(torch.nn.functional.linear, x, x)) for x in squares)
    return _rate(_words().nbytes, lambda: _read(_words())), products


@functools.cache
def _integer_loop() -> tuple[Callable[[int], Any], int]:
    """A loop of the CPU's 8-bit dot products on registers, and the multiplications in each of its steps.

    torch's int8 matmul is no limit: it can be slower than bf16's.
    """
    from mla_moe.modeling.kernels.cpu.emitter import I32, LANES, lowered
    from mla_moe.modeling.kernels.cpu.integers import dot

    @intrinsic
    def multiply(_: Any, steps: Any, seed: Any) -> Any:
        def emit(e: Any, steps: Any, seed: Any) -> Any:
            builder = e.builder
            cells = [cgutils.alloca_once_value(builder, e.splat(builder.add(seed, I32(n)))) for n in range(_CHAINS)]
            factors = [e.splat(builder.mul(seed, I32(n + 1))) for n in range(_DEPTH)]
            with e.loop(steps, 1):
                for cell in cells:  # an operand is the sum so far, so that the compiler can save nothing
                    total = builder.load(cell)
                    builder.store(*dot(e, [total], [[(total, factor)] for factor in factors], 4), cell)
            return builder.extract_element(functools.reduce(builder.xor, map(builder.load, cells)), I32(0))

        return lowered(numba.int32, [numba.int64, numba.int32], emit)

    @numba.njit(parallel=True)
    def loop(steps: int, threads: int = numba.get_num_threads()) -> int:
        total = 0
        for thread in numba.prange(threads):
            total += multiply(steps, thread + 1)
        return total

    return loop, numba.get_num_threads() * _CHAINS * _DEPTH * 4 * LANES


def _integer_products() -> float:
    (loop, each), steps = _integer_loop(), 2**21
    return _rate(steps * each, lambda: loop(steps))


def limits(shape: dict[str, Any], batch: int, context: int, packed_bytes: float | None = None) -> tuple[float, float]:
    """For decoding and for prefill, with evenly chosen experts.

    Weights are bf16, or else take `packed_bytes` each and are multiplied as 8-bit integers.
    """
    hidden, heads, layers, dense = (
        shape[n] for n in ("hidden_size", "num_attention_heads", "num_hidden_layers", "first_k_dense_replace")
    )
    rank, nope, rope, value = (shape[n] for n in ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    experts, top_k, query_rank = shape["n_routed_experts"], shape["num_experts_per_tok"], shape["q_lora_rank"]
    query = query_rank * (hidden + heads * (nope + rope)) if query_rank else hidden * heads * (nope + rope)
    attention = query + hidden * (rank + rope) + heads * (rank * (nope + value) + value * hidden)
    expert, head = 3 * hidden * shape["moe_intermediate_size"], hidden * shape["vocab_size"]

    def weights(routed: float) -> float:
        moe = (routed + shape["n_shared_experts"]) * expert + experts * hidden
        return layers * attention + dense * 3 * hidden * shape["intermediate_size"] + (layers - dense) * moe

    def speed(tokens: int, cached_bytes: int, by_weights: float, in_attention: float) -> float:
        read = (packed_bytes or 2) * (weights(experts * (1 - (1 - top_k / experts) ** tokens)) + head) + cached_bytes
        return tokens / max(read / bandwidth, tokens * (by_weights / weight_products + in_attention / products))

    bandwidth, products = machine()
    weight_products = max(products, _integer_products()) if packed_bytes else products
    keys = layers * context
    return (
        speed(batch, 2 * batch * keys * (rank + rope), weights(top_k) + head, keys * heads * (2 * rank + rope)),
        speed(batch * context, 0, weights(top_k), keys / 2 * heads * (nope + rope + value)),
    )
