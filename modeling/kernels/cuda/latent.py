"""Split-KV attention over the latent cache. All heads and new tokens of a row share one pass over its cache.

Programs take separate spans of the keys, each with a running softmax, and a second launch merges the spans. The spans
follow the cache's length on the device, so one captured launch serves every length. With a table of slots, the cache
is a pool, and each row has a length of its own.
"""

import functools
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from mla_moe.modeling.kernels.cuda.elementwise import has_slot_table
from mla_moe.modeling.kernels.cuda.formats import readable
from mla_moe.modeling.kernels.matmul import compute_dtype
from mla_moe.modeling.kernels.metadata import AttentionMetadata
from mla_moe.modeling.kernels.weights import Weight

_MAX_RANK = 512
_KEY_BLOCK_BYTES = 64  # per channel: 32 keys in bf16
_STAGES = 4  # key blocks in flight, which fills an H100's shared memory at the largest rank


@triton.jit(do_not_specialize=["past", "queries", "real_stride", "slots_stride"])
def _attend(
    absorbed: tl.tensor,  # [heads, batch * queries, rank]
    query: tl.tensor,  # [batch * queries, heads, nope + rope]
    latent: tl.tensor,
    rope_key: tl.tensor,
    real: tl.tensor,
    device_past: tl.tensor,
    slots: tl.tensor,
    partial: tl.tensor,  # [heads, batch * queries, spans, rank]
    log_totals: tl.tensor,  # [heads, batch * queries, spans]
    past: int,
    queries: int,
    latent_stride: int,
    rope_stride: int,
    real_stride: int,
    slots_stride: int,
    scale: float,
    HEADS: tl.constexpr,
    NOPE: tl.constexpr,
    ROPE: tl.constexpr,
    RANK: tl.constexpr,
    ROPE_BLOCK: tl.constexpr,
    RANK_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    row, span, spans = tl.program_id(2).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    if device_past is not None:
        past = tl.load(device_past if slots is None else device_past + row).to(tl.int32)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)  # by query, then by head
    live, own_slot, token = rows < queries * HEADS, past + rows // HEADS, row * queries + rows // HEADS
    by_head = rows % HEADS * tl.num_programs(2) * queries + token
    ranks, ropes = tl.arange(0, RANK_BLOCK), tl.arange(0, ROPE_BLOCK)
    in_rank, in_rope = ranks < RANK, ropes < ROPE
    # Keys are the rows of each product, since tensor cores want many rows and there may be only 16 heads.
    absorbed_query = tl.load(absorbed + by_head[None, :] * RANK + ranks[:, None], live[None, :] & in_rank[:, None], 0.0)
    turned = query + (token * HEADS + rows % HEADS) * (NOPE + ROPE) + NOPE
    turned_query = tl.load(turned[None, :] + ropes[:, None], live[None, :] & in_rope[:, None], 0.0)

    length = tl.cdiv(tl.cdiv(past + queries, spans), KEYS) * KEYS
    end = tl.minimum(past + queries, (span + 1) * length)
    latent, rope_key = latent + row * latent_stride, rope_key + row * rope_stride
    # The peak is finite, so that a span with no visible key gives no NaN.
    peak, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    attended = tl.zeros([RANK_BLOCK, ROWS], tl.float32)
    for start in range(span * length, end, KEYS):
        keys = start + tl.arange(0, KEYS)
        filled = (keys < end)[:, None]
        cached = keys if slots is None else tl.load(slots + row * slots_stride + keys, keys < end, 0)
        latents = tl.load(latent + cached[:, None] * RANK + ranks[None, :], filled & in_rank[None, :], 0.0)
        turned_keys = tl.load(rope_key + cached[:, None] * ROPE + ropes[None, :], filled & in_rope[None, :], 0.0)
        scores = tl.dot(turned_keys, turned_query, input_precision="ieee")
        scores = tl.dot(latents, absorbed_query, scores, input_precision="ieee")
        earlier = keys[:, None] < own_slot[None, :]
        if real is not None:
            earlier &= tl.load(real + row * real_stride + keys, keys < end, 0)[:, None] != 0
        scores = tl.where(earlier | (keys[:, None] == own_slot[None, :]), scores * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 0))
        weights, shrink = tl.exp2(scores - new_peak[None, :]), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * shrink + tl.sum(weights, 0)
        attended = tl.dot(
            tl.trans(latents), weights.to(latents.dtype), attended * shrink[None, :], input_precision="ieee"
        )

    total = tl.where(total == 0, 1.0, total)
    places = by_head * spans + span
    tl.store(
        partial + places[None, :] * RANK + ranks[:, None], attended / total[None, :], live[None, :] & in_rank[:, None]
    )
    tl.store(log_totals + places, peak + tl.log2(total), live)


@triton.jit(do_not_specialize=["spans"])
def _merge(
    partial: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    spans: int,
    RANK: tl.constexpr,
    SPAN_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, ranks = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    exists, places = tl.arange(0, SPAN_BLOCK) < spans, row * spans + tl.arange(0, SPAN_BLOCK)
    logs = tl.load(log_totals + places, exists, float("-inf"))
    parts = tl.load(partial + places[:, None] * RANK + ranks[None, :], exists[:, None] & (ranks < RANK)[None, :], 0.0)
    weights = tl.exp2(logs - tl.max(logs))
    tl.store(out + row * RANK + ranks, tl.sum(parts * weights[:, None], 0) / tl.sum(weights), ranks < RANK)


@functools.cache
def _multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 8


def attend(
    absorbed: Tensor, query: Tensor, latent: Tensor, rope_key: Tensor, metadata: AttentionMetadata, scale: float
) -> Tensor:
    """The attended latents, [heads, batch * queries, rank] like the absorbed queries."""
    (batch, queries, heads, width), rank, rope = query.shape, latent.shape[2], rope_key.shape[2]
    real, past, slots = metadata.real, metadata.past, metadata.slots
    keys = (latent if slots is None else slots).shape[1]
    rows = 16 if queries * heads <= 16 else 32
    key_block = _KEY_BLOCK_BYTES // latent.element_size()
    row_blocks = triton.cdiv(queries * heads, rows)
    spans = max(1, min(triton.cdiv(keys, key_block), _multiprocessors(query.device) // (batch * row_blocks)))
    partial = query.new_empty((heads, batch * queries, spans, rank), dtype=torch.float32)
    log_totals = partial.new_empty(partial.shape[:3])
    device_past, past = (past, 0) if isinstance(past, Tensor) else (None, past)
    tensors = absorbed, query, latent, rope_key, real, device_past, slots, partial, log_totals
    strides = (0 if each is None else each.stride(0) for each in (latent, rope_key, real, slots))
    blocks = max(16, triton.next_power_of_2(rope)), max(16, triton.next_power_of_2(rank)), rows, key_block
    sizes = heads, width - rope, rope, rank, *blocks
    grid = row_blocks, spans, batch
    stages = _STAGES if slots is None else 2 * _STAGES - 1  # Triton gives half of them to loading the slots
    _attend[grid](*tensors, past, queries, *strides, scale * math.log2(math.e), *sizes, num_stages=stages)

    merged, span_block = torch.empty_like(absorbed), triton.next_power_of_2(spans)
    block = min(blocks[1], max(16, 4096 // span_block))
    _merge[heads * batch * queries, triton.cdiv(rank, block)](
        partial, log_totals, merged, spans, rank, span_block, block
    )
    return merged


def latent_attention(
    query: Tensor, latent: Tensor, rope_key: Tensor, up_projection: Weight, metadata: AttentionMetadata, scale: float
) -> Tensor | None:
    if compute_dtype(query) != query.dtype:
        return None
    up_projection = (
        up_projection.to(query.dtype) if isinstance(up_projection, Tensor) else up_projection.dequantize(query.dtype)
    )
    query, real = query.contiguous(), metadata.real
    if metadata.slots is not None:
        if not has_slot_table(metadata, query):
            return None
        latent, rope_key = (pool.expand(len(query), -1, -1) for pool in (latent, rope_key))
    elif not metadata.follows_padding_alone:
        return None
    (batch, queries, heads, width), (rows, keys, rope), rank = query.shape, rope_key.shape, up_projection.shape[1]
    if rank > _MAX_RANK or rows != batch or latent.shape != (batch, keys, rank):
        return None
    if not readable(query, query, up_projection, latent[0], rope_key[0]):
        return None
    if isinstance(metadata.past, int) and metadata.past + queries > keys:
        return None
    if real is not None and (real.shape != (batch, keys) or real.stride(1) != 1 or real.device != query.device):
        return None
    nope, per_head = width - rope, up_projection.unflatten(0, (heads, -1))
    absorbed = query.flatten(0, 1)[..., :nope].transpose(0, 1) @ per_head[:, :nope]
    try:
        attended = attend(absorbed, query, latent, rope_key, metadata, scale)
    except triton.OutOfResources:  # a GPU with less shared memory
        return None
    return (attended @ per_head[:, nope:].mT).transpose(0, 1).unflatten(0, (batch, queries))
