"""How the CPU kernels live in a process: threads, forks, other processors and the choice of back end."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from mla_moe import use_backend


def test_kernels_keep_torchs_thread_count_and_survive_a_fork():
    script = """
import os, torch
from mla_moe.modeling import kernels
torch.set_num_threads(1)
torch.set_grad_enabled(False)
project = lambda: kernels.linear(torch.ones(1, 4), torch.ones(3, 4), None).sum().item()
assert project() == 12 and torch.get_num_threads() == 1
if not os.fork():
    os._exit(project() != 12)
assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_kernels_pass_with_narrow_vectors_and_bounds_checks(tmp_path):
    """A generic CPU gets the tiles of AVX2 and Arm."""
    settings = {"NUMBA_CPU_NAME": "generic", "NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    tests = [Path(__file__).with_name("test_kernels.py"), "-q", "-k", "cpu and bf16"]
    subprocess.run([sys.executable, "-m", "pytest", *tests], env=os.environ | settings, check=True)


def test_an_unknown_back_end_is_named():
    with pytest.raises(ValueError, match="opencl"), use_backend("opencl"):
        pass
