"""How the CPU kernels live in a process: threads, forks, their cache, other processors and the choice of back end."""

import os
import subprocess
import sys
from pathlib import Path

import numba
import pytest

from mla_moe import use_backend
from mla_moe.modeling.kernels.cpu.compiling import compile_cached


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
    settings["NUMBA_OPT"] = "1"  # most of this test is compiling
    files = [Path(__file__).with_name(name) for name in ("test_kernels.py", "test_ggml.py", "test_experts.py")]
    tests = [*files, "-q", "-k", "cpu and bf16 or Q4_K and (linear or finite)"]
    subprocess.run([sys.executable, "-m", "pytest", *tests], env=os.environ | settings, check=True)


def doubled(number):
    return 2 * number


@pytest.mark.parametrize("decorator", [numba.njit, numba.cfunc])
@pytest.mark.parametrize("ending", ["nbi", "nbc"])
@pytest.mark.parametrize("damage", [lambda _: b"", lambda content: content[:40], lambda content: content[::-1]])
def test_a_damaged_cache_file_is_replaced(decorator, ending, damage, tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    compile_cached(decorator, doubled, "int64(int64)")
    [file] = tmp_path.rglob(f"*.{ending}")
    file.write_bytes(damage(file.read_bytes()))
    compiled = compile_cached(decorator, doubled, "int64(int64)")
    assert getattr(compiled, "ctypes", compiled)(21) == 42
    again = compile_cached(decorator, doubled, "int64(int64)")
    assert getattr(again, "stats", again).cache_hits


def test_a_cache_file_that_can_be_neither_read_nor_replaced_is_done_without(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    compile_cached(numba.njit, doubled, "int64(int64)")
    [file] = tmp_path.rglob("*.nbc")
    file.unlink()
    file.mkdir()
    assert compile_cached(numba.njit, doubled, "int64(int64)")(21) == 42


def test_kernels_run_with_nowhere_to_cache_them(tmp_path):
    """No folder can be made inside a file, even by root."""
    (tmp_path / "file").touch()
    settings = {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator", "NUMBA_CACHE_DIR": str(tmp_path / "file")}
    script = """
import torch
from mla_moe.modeling.kernels import cpu
assert cpu.add(torch.ones(1, 4), torch.ones(1, 4)).sum() == 8
"""
    done = subprocess.run([sys.executable, "-c", script], env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0 and done.stderr.count("cannot be kept on disk") == 1, done.stderr


def test_an_unknown_back_end_is_named():
    with pytest.raises(ValueError, match="opencl"), use_backend("opencl"):
        pass
