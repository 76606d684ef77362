"""Attention in latent space. All heads and new tokens of a row share one pass over its cache.

Threads take separate spans of the keys, each with a running softmax, and the spans are merged at the end.
"""

import math
from typing import Any

import numba
import numpy as np
import torch
from numba import prange
from torch import Tensor

from mla_moe.modeling.kernels.cpu.elements import F32, empty, exp, fill, filled, matrix_at, narrow, read
from mla_moe.modeling.kernels.cpu.products import add_dots, add_mix, share
from mla_moe.modeling.kernels.cpu.runtime import STORAGE, helper, kernel, launch, readable, threaded_helper
from mla_moe.modeling.kernels.visibility import Visibility

_KEY_BLOCK = 128
_HIDDEN = F32(-1e30)  # finite, so that a block with no visible key gives no NaN; a later visible key outweighs it
_PEAK, _TOTAL = range(2)  # the running softmax of one query


@helper
def _absorb(
    queries: np.ndarray, key_up: np.ndarray, head: int, absorbed: np.ndarray, turned: np.ndarray, scale: float
) -> None:
    """Fill one head's rows of the two scaled queries, which are ordered by token and then by head."""
    tokens, heads, nope = len(queries), len(absorbed) // len(queries), len(key_up)
    width = nope + turned.shape[1]
    own, mixed = empty(tokens, width), filled(tokens, key_up.shape[1], 0.0)
    for token in range(tokens):
        source = queries[token, head * width :]
        for column in range(width):
            own[token, column] = source[column] * scale
    add_mix(own, key_up, mixed)
    for token in range(tokens):
        for column in range(absorbed.shape[1]):
            absorbed[token * heads + head, column] = mixed[token, column]
        for column in range(turned.shape[1]):
            turned[token * heads + head, column] = own[token, nope + column]


@numba.njit(fastmath=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)
def _largest(values: np.ndarray, largest: np.float32) -> np.float32:
    # It vectorises only if NaNs may be ignored. They still reach the result, through exp.
    for index in range(len(values)):
        largest = values[index] if values[index] > largest else largest
    return largest


@helper
def _advance_softmax(scores: np.ndarray, state: np.ndarray, attended: np.ndarray) -> None:
    """Turn one query's block of scores into weights, and rescale what it has gathered to the new peak."""
    peak, total = _largest(scores, state[_PEAK]), F32(0)
    for index in range(len(scores)):
        scores[index] = exp(scores[index] - peak)
        total += scores[index]
    if peak > state[_PEAK]:
        shrink = exp(state[_PEAK] - peak)
        for column in range(len(attended)):
            attended[column] *= shrink
        state[_PEAK], state[_TOTAL] = peak, state[_TOTAL] * shrink
    state[_TOTAL] += total


@helper
def _attend(
    absorbed: np.ndarray,  # [queries * heads, rank]
    turned: np.ndarray,  # [queries * heads, rope]
    latent: np.ndarray,
    rope_key: np.ndarray,
    real: np.ndarray,  # [keys], or empty where there is no padding
    heads: int,
    span: tuple[int, int],
    states: np.ndarray,
    attended: np.ndarray,
) -> None:
    past = len(latent) - len(absorbed) // heads
    scores = empty(len(absorbed), _KEY_BLOCK)
    for row in range(len(absorbed)):
        states[row, _PEAK] = _HIDDEN
    for start in range(span[0], span[1], _KEY_BLOCK):
        end = min(span[1], start + _KEY_BLOCK)
        fill(scores, 0.0)
        add_dots(absorbed, latent[start:end], scores, np.int64(0), end - start)
        add_dots(turned, rope_key[start:end], scores, np.int64(0), end - start)
        for row in range(len(absorbed)):
            own_slot, block = past + row // heads, scores[row, : end - start]
            for key in range(start if len(real) else max(start, own_slot), end):
                if key > own_slot or (key < own_slot and not real[key]):
                    block[key - start] = _HIDDEN
            _advance_softmax(block, states[row], attended[row])
        add_mix(scores, latent[start:end], attended)


@helper
def _merge_and_project(
    states: np.ndarray,
    attended: np.ndarray,
    value_up: np.ndarray,
    head: int,
    sizes: tuple[int, ...],
    out: np.ndarray,
    like: Any,
) -> None:
    """One head's output: join its spans, then apply its values' up-projection."""
    queries, heads, spans = sizes
    tokens, (value_width, rank) = len(out) // heads, value_up.shape
    merged, values = filled(tokens, rank, 0.0), filled(tokens, value_width, 0.0)
    step = queries * heads
    for token in range(tokens):
        first = token // queries * spans * step + token % queries * heads + head
        peak, total = _HIDDEN, F32(0)
        for row in range(first, first + spans * step, step):
            peak = max(peak, states[row, _PEAK])
        for row in range(first, first + spans * step, step):
            total += states[row, _TOTAL] * exp(states[row, _PEAK] - peak)
        for row in range(first, first + spans * step, step):
            weight, gathered = exp(states[row, _PEAK] - peak) / total, attended[row]
            for column in range(rank):
                merged[token, column] += weight * gathered[column]
    add_dots(merged, value_up, values, np.int64(0), value_width)
    for token in range(tokens):
        for column in range(value_width):
            out[token * heads + head, column] = narrow(values[token, column], like)


@threaded_helper
def _attend_in_stages(
    addresses: tuple[int, ...], sizes: tuple[int, ...], scale: float, like: Any, threads: int
) -> None:
    query, latent, rope_key, up_projection, real, out = addresses
    batch, queries, keys, heads, nope, rope, rank, value_width, latent_stride, rope_stride, spans = sizes
    tokens, rows, per_head = batch * queries, queries * heads, nope + value_width
    inputs = read(query, tokens, heads * (nope + rope), like)
    up = matrix_at(up_projection, heads * per_head, rank, like)
    reals = matrix_at(real, batch, keys if real else 0, np.uint8(0))
    outputs = matrix_at(out, tokens * heads, value_width, like)

    absorbed, turned = empty(tokens * heads, rank), empty(tokens * heads, rope)
    for index in prange(heads):
        head = np.int64(index)
        _absorb(inputs, up[head * per_head : head * per_head + nope], head, absorbed, turned, F32(scale))

    states, attended = filled(batch * spans * rows, 2, 0.0), filled(batch * spans * rows, rank, 0.0)
    for index in prange(batch * spans):
        task = np.int64(index)
        row = task // spans
        _attend(
            absorbed[row * rows : (row + 1) * rows],
            turned[row * rows : (row + 1) * rows],
            matrix_at(latent + row * latent_stride, keys, rank, like),
            matrix_at(rope_key + row * rope_stride, keys, rope, like),
            reals[row],
            heads,
            share(keys, task % spans, spans),
            states[task * rows : (task + 1) * rows],
            attended[task * rows : (task + 1) * rows],
        )

    for index in prange(heads):
        head = np.int64(index)
        value_up = up[head * per_head + nope : (head + 1) * per_head]
        _merge_and_project(states, attended, value_up, head, (queries, heads, spans), outputs, like)


@kernel
def _latent_attention(
    addresses: tuple[int, ...], sizes: tuple[int, ...], scale: float, like: Any, threads: int
) -> None:
    _attend_in_stages(addresses, sizes, scale, like, threads)


def _row_stride(cached: Tensor, dtype: torch.dtype) -> int | None:
    """The bytes between the rows of a batch, which are apart where a cache has spare room."""
    between_rows, between_keys, between_channels = cached.stride()
    plain = type(cached) is Tensor and cached.dtype is dtype and cached.is_cpu
    return between_rows * dtype.itemsize if plain and (between_keys, between_channels) == (cached.shape[2], 1) else None


def latent_attention(
    query: Tensor, latent: Tensor, rope_key: Tensor, up_projection: Tensor, visibility: Visibility, scale: float
) -> Tensor | None:
    dtype, query = query.dtype, query.contiguous()
    if dtype not in STORAGE or not visibility.follows_padding_alone or not readable(dtype, query, up_projection):
        return None
    (batch, queries, heads, width), (rows, keys, rope), rank = query.shape, rope_key.shape, up_projection.shape[1]
    value_width = up_projection.shape[0] // heads - (width - rope)
    latent_stride, rope_stride = _row_stride(latent, dtype), _row_stride(rope_key, dtype)
    if latent_stride is None or rope_stride is None or rows != batch or latent.shape != (batch, keys, rank):
        return None
    if not batch * queries or visibility.past + queries != keys or rope > width or value_width < 1:
        return None
    real = None if visibility.real is None else visibility.real.contiguous()
    if real is not None and not (readable(torch.bool, real) and real.shape == (batch, keys)):
        return None
    threads = torch.get_num_threads()
    spans = min(threads // math.gcd(threads, batch), math.ceil(keys / 32))
    out = query.new_empty((batch, queries, heads, value_width))
    real_address = 0 if real is None else real.data_ptr()
    addresses = (
        query.data_ptr(),
        latent.data_ptr(),
        rope_key.data_ptr(),
        up_projection.data_ptr(),
        real_address,
        out.data_ptr(),
    )
    sizes = batch, queries, keys, heads, width - rope, rope, rank, value_width, latent_stride, rope_stride, spans
    launch(_latent_attention, addresses, sizes, scale, STORAGE[dtype])
    return out
