"""How the CPU kernels live in a process: threads, forks and the choice of back end."""

import subprocess
import sys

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


def test_an_unknown_back_end_is_named():
    with pytest.raises(ValueError, match="opencl"), use_backend("opencl"):
        pass
