"""Estimates a device's peak tensor memory, by category. Training is assumed to use AdamW."""

from collections import Counter

from mla_moe.modeling.cache.paged import with_room
from mla_moe.modeling.generation.chunked_prefill import CHUNK_TOKENS
from mla_moe.modeling.kernels.cross_entropy import CPU_TILE
from mla_moe.modeling.parallel.estimate import Device
from mla_moe.modeling.recompute import LEAST_CPU_VALUES

DITHER_BYTES = 2**24  # the trainers' table for rounding 16-bit weights. They lie above us, so a test pins it


def peak_memory(device: Device) -> dict[str, float]:
    """Bytes, at the fullest of a step's moments."""
    weights = {"weights": sum(each.bytes for each in device.local_tensors)}
    if not device.trains:
        return weights | _generating(device)
    trained = [each for each in device.local_tensors if each.kind.trained]
    gradients, is_sliced = sum(each.bytes for each in trained), device.layout.shard_optimizer
    numel = sum(each.numel / each.fsdp_size / each.optimizer_slices for each in trained)
    # A 16-bit weight also has its fp32 remainder there. ZeRO-1 adds a copy of its slice.
    weights["optimizer"] = sum(
        each.bytes / each.optimizer_slices * (is_sliced + (6 if each.kind.itemsize == 2 else 2)) for each in trained
    )
    weights["optimizer"] += DITHER_BYTES * any(each.kind.itemsize == 2 for each in trained)
    buckets = gradients if device.layout.is_data_parallel and device.ranks > 1 else 0  # DDP's
    accumulating = device.work.gradient_accumulation_steps * device.micro_batches > 1
    kept, gathered, head = _kept_activations(device), _gathered(device), _head(device)
    working = _most_working(device)
    # The optimizer steps in fp32. Before that, ZeRO-1 holds the gradients and their reduced slices.
    stepping = max(4 * numel, gradients + is_sliced * numel * device.work.itemsize)
    moments = [
        {"gradients": gradients * accumulating, "activations": kept + head[0], "gathered": gathered[0]},
        {"gradients": gradients * accumulating, "activations": kept + head[1] + working, "gathered": gathered[1]},
        {"gradients": gradients, "activations": working, "gathered": gathered[1]},
        {"gradients": gradients, "activations": _deferred_activations(device) + working, "gathered": 0},
        {"gradients": stepping, "activations": 0, "gathered": 0},
    ]
    fullest = max(moments, key=lambda moment: sum(moment.values()))
    return weights | fullest | {"gradients": fullest["gradients"] + buckets}


def _generating(device: Device) -> dict[str, float]:
    config, work = device.config, device.work
    width = len(device.layers) * sum(config.cached_widths().values()) * work.itemsize
    tokens = work.rows * work.length
    prefill = _most_working(device) / 2 * min(1, CHUNK_TOKENS / tokens)
    return {"cache": with_room(tokens) * width, "activations": prefill, "gathered": _gathered(device)[1]}


def _gathered(device: Device) -> tuple[float, float]:
    """FSDP's unsharded weights: the root unit's, and those plus the largest layer's with its buffers and gradients."""
    units = Counter[int | None]()
    for each in device.local_tensors:
        if each.fsdp_size > 1:
            units[each.kind.layer] += int(each.gathered)
    root, copies = units.pop(None, 0), {"train": 4, "lora": 3, "generate": 2}[device.work.task]
    return root, root + copies * max(units.values(), default=0)


def _feed_forward(device: Device, layer: int) -> float:
    """The bytes that a layer's MLP or MoE keeps for each token."""
    config, layout, itemsize = device.config, device.layout, device.work.itemsize
    width = config.moe_intermediate_size * config.n_shared_experts if device.is_moe(layer) else config.intermediate_size
    kept = 4 * width * itemsize / layout.tensor_parallel
    if device.is_moe(layer):
        is_spread = layout.expert_parallel * layout.tensor_parallel > 1
        routed = config.num_experts_per_tok * (2 * config.moe_intermediate_size + is_spread * config.hidden_size)
        kept += routed * itemsize / layout.tensor_parallel + 4 * config.n_routed_experts
        kept += 4 * config.hidden_size * (itemsize < 4)  # the router's input, in fp32
    return kept


def _attended(device: Device) -> float:
    """The bytes of one token's queries, or keys, or padded values."""
    config = device.config
    width = max(config.qk_nope_head_dim + config.qk_rope_head_dim, config.v_head_dim)
    return config.num_attention_heads * width * device.work.itemsize / device.layout.tensor_parallel


def _kept(device: Device, layer: int) -> float:
    """The bytes per token that a layer saves for its backward pass."""
    config, hidden = device.config, device.config.hidden_size * device.work.itemsize
    balance = 4 * 5 * config.n_routed_experts * device.is_moe(layer)
    is_mtp = layer >= config.num_hidden_layers
    if device.work.activation_checkpointing:
        return hidden * (1 + 2 * is_mtp) + balance
    kept = hidden * (3 + 6 * is_mtp) + _attended(device) + _feed_forward(device, layer) + balance
    if device.tokens * config.hidden_size < LEAST_CPU_VALUES:  # such a pass recomputes nothing on a CPU
        latents = ((config.q_lora_rank or 0) + config.kv_lora_rank) * device.work.itemsize
        kept += 4 * _attended(device) + 5 * hidden + 3 * latents  # the inputs of attention, projections and norms
    return kept


def _working(device: Device, layer: int) -> float:
    """The temporary bytes of a layer's backward pass, beyond the saved activations."""
    hidden, feed_forward = device.config.hidden_size * device.work.itemsize, _feed_forward(device, layer)
    attention = 8 * _attended(device) + 3 * hidden
    if device.work.activation_checkpointing or not device.trains:
        return device.tokens * (3 * hidden + max(attention, 1.5 * feed_forward + _attended(device)))
    return device.tokens * max(attention - feed_forward, 0.5 * feed_forward + 2 * hidden)


def _most_working(device: Device) -> float:
    """Layers differ only in whether they have experts, and those that have none come first."""
    return max(_working(device, min(device.layers)), _working(device, max(device.layers)))


def _pipeline_buffers(device: Device) -> float:
    """torch's schedule has a buffer for each micro-batch that it receives, and keeps those that it sends."""
    hidden = device.config.hidden_size * device.work.itemsize * device.tokens
    return (8 if device.position else 4) * device.micro_batches * hidden * (device.layout.stages > 1)


def _deferred_activations(device: Device) -> float:
    """Late in a step, pipeline rank r has r + 1 passes that keep each matrix's input and its output's gradient."""
    config, top_k = device.config, device.config.num_experts_per_tok
    moe = 3 * (top_k + config.n_shared_experts) * config.moe_intermediate_size + 2 * top_k * config.hidden_size
    split = sum(moe if device.is_moe(layer) else 3 * config.intermediate_size for layer in device.layers)
    values = split / device.layout.tensor_parallel + 4 * config.hidden_size * len(device.layers)
    stage = (values * device.work.itemsize + 3 * _attended(device) * len(device.layers)) / 2 * device.tokens
    return device.defers * ((device.position + 1) * stage + _pipeline_buffers(device))


def _kept_activations(device: Device) -> float:
    """Saved activations, for as many micro-batches as a stage has in flight, plus the pipeline's buffers."""
    config, layout = device.config, device.layout
    ranges, total = layout.layers_of_stages(config), 0.0
    for stage in layout.stages_of(device.position):
        mtp = [layer for layer in device.layers if layer >= config.num_hidden_layers and stage == layout.stages - 1]
        total += (layout.stages - stage) * sum(_kept(device, layer) for layer in (*ranges[stage], *mtp))
    return total * device.tokens + _pipeline_buffers(device)


def _head(device: Device) -> tuple[float, float]:
    """The head's bytes during the loss computation, and after it. Each loss holds a gradient of the head, in fp32."""
    if device.position:
        return 0, 0
    config, losses = device.config, 1 + device.config.num_nextn_predict_layers
    gradient = 4 * config.vocab_size * config.hidden_size * (device.work.task == "train")
    logits = 4 * config.vocab_size * min(CPU_TILE[0], device.tokens)
    states = 3 * losses * device.tokens * config.hidden_size * device.work.itemsize
    return losses * gradient + states + max(gradient, 2 * logits), losses * gradient + states / 3
