"""llama.cpp's block formats: random bytes, against the `gguf` package's reading of them."""

import gguf_files
import llvmlite.binding as llvm
import numba
import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
from gguf import GGMLQuantizationType as Kind
from gguf import quants
from llvmlite import ir
from numba.extending import intrinsic
from quantized import plain, random_blocks
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from mla_moe.modeling import kernels
from mla_moe.modeling.kernels import cpu
from mla_moe.modeling.kernels.cpu import integers
from mla_moe.modeling.kernels.cpu.emitter import I64, LANES, WORDS, Emitter, lowered
from mla_moe.modeling.kernels.experts import LowRank
from mla_moe.modeling.kernels.ggml import LAYOUTS, GgmlWeight, MixedParts
from mla_moe.modeling.kernels.metadata import AttentionMetadata

every_kind = pytest.mark.parametrize("kind", LAYOUTS, ids=lambda kind: kind.name)


@pytest.fixture(autouse=True)
def threads_restored():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def on_the_grid(tokens, width):
    """Activations that 8 bits hold exactly, with another scale in each group."""
    codes = torch.randint(-127, 128, (tokens, width // 32, 32))
    codes[..., 5] = 127
    return (codes * 2.0 ** torch.randint(-8, -5, (tokens, width // 32, 1))).flatten(1)


def assert_near(result, expected):
    """Rounding to 8 bits adds noise of 0.6% to each product."""
    assert (result.float() - expected).norm() < 0.02 * expected.norm()


@every_kind
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_dequantizing_is_exact(kind, backend):
    weight = random_blocks(kind, 3, 7, 768)
    with kernels.use_backend(backend):
        assert torch.equal(weight.dequantize(torch.bfloat16), plain(weight).bfloat16())
        assert torch.equal(weight.expert(1).dequantize(torch.float64), plain(weight)[1].double())
        assert weight.expert(torch.tensor([], dtype=torch.int64)).dequantize(torch.bfloat16).shape == (0, 7, 768)


@every_kind
def test_dequantizing_stays_on_the_device(kind):
    out = GgmlWeight(random_blocks(kind, 2, 256).blocks.to("meta"), kind).dequantize(torch.bfloat16)
    assert out.is_meta and out.shape == (2, 256)


@every_kind
def test_linear_is_exact_and_batch_invariant(kind):
    for tokens, outputs, inputs in [(2, 3, 256), (7, 421, 768), (101, 37, 5 * LAYOUTS[kind].weights)]:
        x, weight = on_the_grid(tokens, inputs), random_blocks(kind, outputs, inputs)
        torch.set_num_threads(3)
        out = cpu.linear(x, weight, None)
        assert_close(out, F.linear(x.double(), plain(weight).double()).float(), atol=2e-5, rtol=1e-5)
        torch.set_num_threads(1)
        assert torch.equal(out, torch.cat([cpu.linear(row[None], weight, None) for row in x]))


@every_kind
def test_the_largest_codes_do_not_overflow(kind):
    weight, layout = random_blocks(kind, 1, 256), LAYOUTS[kind]
    for field in layout.fields:
        stored = weight.blocks.view(-1, layout.size)[:, field.start :][:, : layout.weights * field.bits // 8]
        stored.fill_(128 if field.bits == 8 else 255)
    x = torch.tensor([[1.0], [-1.0]]).repeat(1, 256)
    assert_close(cpu.linear(x, weight, None), F.linear(x, plain(weight)))


def use_only(instruction, monkeypatch):
    for flag in ("HAS_VNNI", "_HAS_MADDUBS", "_HAS_SDOT"):
        monkeypatch.setattr(integers, flag, flag == instruction)


@pytest.mark.parametrize("bits", [4, 5, 6, 8])
@pytest.mark.parametrize("instruction", [None, *["_HAS_MADDUBS"] * integers._HAS_MADDUBS])
def test_other_processors_dot_products_are_exact(bits, instruction, monkeypatch):
    def emit(e, codes, x, out):
        steps = ([[e.read(each, I64(row), I64(0), LANES, True) for each in (codes, x)]] for row in range(8))
        e.write(out, I64(0), I64(0), *integers.dot(e, [e.read(out, I64(0), I64(0), LANES, True)], steps, bits), True)

    use_only(instruction, monkeypatch)
    add = intrinsic(lambda _, codes, x, out: lowered(numba.types.none, [codes, x, out], emit))
    codes = torch.randint(2**bits, (8, LANES, 4)).to(torch.int8)
    x, out = torch.randint(-127, 128, codes.shape, dtype=torch.int8), np.ones((1, LANES), np.int32)
    codes[:, :2], x[:, 0], x[:, 1] = -128 if bits == 8 else 2**bits - 1, 127, -127
    numba.njit(lambda a, b, c: add(a, b, c))(*(each.flatten(1).view(torch.int32).numpy() for each in (codes, x)), out)
    assert out[0].tolist() == (1 + (codes.int() * x).sum((0, 2))).tolist()


def test_arms_dot_product_compiles(monkeypatch):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    use_only("_HAS_SDOT", monkeypatch)
    function = ir.Function(ir.Module(), ir.FunctionType(WORDS, [WORDS] * 3), "dot")
    builder, (total, codes, x) = ir.IRBuilder(function.append_basic_block()), function.args
    builder.ret(*integers.dot(Emitter(None, builder), [total], [[(codes, x)]], 8))
    machine = llvm.Target.from_triple("aarch64-linux-gnu").create_target_machine(features="+dotprod")
    assert machine.emit_assembly(llvm.parse_assembly(str(function.module))).count("sdot") == LANES // 4


@every_kind
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_values_that_are_not_finite_stay_so(kind, value):
    x, weight = torch.randn(4, 256), random_blocks(kind, 5, 256)
    x[1, 40], x[2], x[3] = value, 0, 1e-40
    weight.blocks.view(torch.float16)[3, LAYOUTS[kind].scale // 2] = value
    with np.errstate(invalid="ignore"):
        values = plain(weight)
    expected = F.linear(x, values).isfinite()
    assert torch.equal(cpu.dequantize(weight, torch.bfloat16).isfinite(), values.isfinite())
    assert torch.equal(cpu.linear(x, weight, None).isfinite(), expected)
    assert torch.equal(torch.cat([cpu.linear(row[None], weight, None) for row in x]).isfinite(), expected)


@pytest.mark.parametrize("tokens", [1, 150])
def test_experts(tokens):
    x, (gates, chosen) = torch.randn(tokens, 256).bfloat16(), torch.rand(tokens, 3).topk(2)
    stacks = random_blocks(Kind.Q4_K, 3, 2 * 96, 256), random_blocks(Kind.Q5_0, 3, 256, 96)
    changes = [LowRank(torch.randn(3, 4, i) / 16, torch.randn(3, o, 4) / 2) for _, o, i in (s.shape for s in stacks)]
    mlp = [GgmlWeight(half, Kind.Q4_K) for half in stacks[0].blocks[0].chunk(2)] + [stacks[1].expert(0)]
    with kernels.use_backend("torch"):
        assert_near(cpu.swiglu(x, *mlp), kernels.swiglu(x.float(), *map(plain, mlp)))
        for lora in ([None, None], changes):
            out = cpu.adapted_experts(x, chosen, gates, *stacks, *lora)
            assert_near(out, kernels.adapted_experts(x.float(), chosen, gates, *map(plain, stacks), *lora))
            assert torch.equal(out[-1:], cpu.adapted_experts(x[-1:], chosen[-1:], gates[-1:], *stacks, *lora))


def test_experts_whose_gate_and_up_differ_in_type():
    x, (gates, chosen), kinds = torch.randn(5, 256).bfloat16(), torch.rand(5, 3).topk(2), (Kind.Q4_K, Kind.Q5_0)
    parts, down = [random_blocks(kind, 3, 96, 256) for kind in kinds], random_blocks(Kind.Q5_0, 3, 256, 96)
    both = MixedParts(torch.cat([part.blocks for part in parts], -1), kinds)
    lora = LowRank(torch.randn(3, 4, 256) / 16, torch.randn(3, 192, 4) / 2), None
    with kernels.use_backend("torch"):
        stacks = torch.cat(list(map(plain, parts)), 1), plain(down)
        expected = kernels.adapted_experts(x.float(), chosen, gates, *stacks, *lora)
    assert_near(cpu.adapted_experts(x, chosen, gates, both, down, *lora), expected)


def test_latent_attention():
    query, latent, rope_key = (torch.randn(shape).bfloat16() for shape in [(1, 2, 3, 14), (1, 9, 64), (1, 9, 4)])
    up, rest = random_blocks(Kind.Q8_0, 3 * 17, 64), (AttentionMetadata(2, 7), 0.3)
    expected = cpu.latent_attention(query, latent, rope_key, plain(up).bfloat16(), *rest)
    assert torch.equal(cpu.latent_attention(query, latent, rope_key, up, *rest), expected)


def test_a_tape_replays_the_products():
    x, weight = torch.randn(1, 256), random_blocks(Kind.Q6_K, 256, 256)

    def step():
        return cpu.linear(cpu.linear(x, weight, None), weight, None)

    with cpu.Tape([x, *weight.tensors]) as tape:
        out = step()
    x.normal_()
    tape.replay()
    assert tape.is_complete and torch.equal(out, step())


def test_what_has_no_kernel_is_declined():
    x, weight = torch.randn(1, 32), random_blocks(Kind.Q4_0, 32, 32)
    other = GgmlWeight(torch.from_numpy(quants.quantize(plain(weight).numpy(), Kind.Q4_1)), Kind.Q4_1)
    assert cpu.linear(x, other, None) is None and cpu.linear(x.repeat(1, 2), weight, None) is None
    assert cpu.swiglu(x, weight, plain(weight), weight) is None
    assert_close(kernels.linear(x, other, None), F.linear(x, plain(other)))


def test_a_whole_decode_step_replays_and_drafts_change_nothing(tmp_path, monkeypatch):
    gguf_files.write(tmp_path / "model.gguf")
    model, replays, replay = AutoModelForCausalLM.from_pretrained(tmp_path / "model.gguf"), [], cpu.Tape.replay
    monkeypatch.setattr(cpu.Tape, "replay", lambda tape: replays.append(replay(tape)))
    options = {"input_ids": tiny.tokens(1, 7), "max_new_tokens": 6, "do_sample": False, "eos_token_id": None}
    tokens = model.generate(**options, use_mtp=False)
    assert len(replays) == 4  # all but the prefill and the step that is recorded
    assert torch.equal(model.generate(**options, use_mtp=True), tokens)
