"""Every Triton kernel compiles for Ampere and Hopper. This needs no GPU, and a process without the interpreter."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import sys, torch, triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type
from mla_moe.modeling.kernels import cuda
from mla_moe.modeling.kernels.routing import RoutingRule
from mla_moe.modeling.kernels.visibility import Visibility

def compile_instead(kernel, *args, grid, warmup, **options):
    values = dict(zip(kernel.arg_names, args)) | {name: options.pop(name) for name in kernel.arg_names[len(args):]}
    fixed = {p.name: values[p.name] for p in kernel.params if p.is_constexpr or values[p.name] is None}
    signature = {name: "constexpr" if name in fixed else mangle_type(value) for name, value in values.items()}
    triton.compile(ASTSource(kernel, signature, fixed), GPUTarget("cuda", int(sys.argv[1]), 32), options)
    print(kernel.__name__)

JITFunction.run = compile_instead
half = lambda *shape: torch.zeros(shape, dtype=torch.bfloat16)
x, query = half(1, 600), half(1, 1, 16, 192)
cuda.linear(x, half(8, 600), half(8))
cuda.rms_norm(x, x[0], 1e-6)
cuda.rotate(query, half(1, 1, 64), torch.zeros(1, 1, 64), True)
routing = cuda.route(x, half(12, 600), torch.zeros(12), RoutingRule(3, 4, 2, True, 2.5))
cuda.routed_experts(x, routing.chosen, routing.gates, half(12, 48, 600), half(12, 600, 24))
visibility = Visibility(1, torch.tensor([70]), torch.ones(1, 99, dtype=torch.bool))
cuda.latent_attention(query, half(1, 99, 512), half(1, 99, 64), half(16 * 256, 512), visibility, 0.1)
"""


@pytest.mark.parametrize("capability", ["80", "90"])
def test_kernels_compile(capability):
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    compiled = subprocess.check_output([sys.executable, "-c", SCRIPT, capability], env=environment, text=True)
    kernels = "_project _rms_norm _rotate _select _activations _combine _attend _merge"
    assert set(compiled.split()) == set(kernels.split())
