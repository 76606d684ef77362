import os

import pytest
import torch
from hypothesis import Phase, settings

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported, which transformers does
if simulated := os.environ.get("SIMULATED_CUDA"):  # a compute capability and a count of devices, such as 80x2
    import simulated_kernels
    import simulated_torch

    capability, devices = map(int, simulated.split("x"))
    simulated_torch.install(divmod(capability, 10), devices)
    simulated_kernels.install()
# On a GPU, each new shape compiles a kernel.
examples = 12 if torch.cuda.is_available() else 30
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=examples,
    database=None,
    phases=[Phase.generate, Phase.shrink],
)
settings.load_profile("seeded")


# A worker takes a whole file. One of these that began last would leave the other workers idle for minutes.
SLOW_FILES = {"test_convert", "test_runtime", "test_manual", "test_simulated", "test_kernels", "test_serve_command"}


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.stem not in SLOW_FILES)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session", params=["cpu", *(["cuda"] if torch.cuda.is_available() else [])])
def device(request):
    return request.param


@pytest.fixture
def folder(tmp_path):
    """A saved tiny model, with its tokenizer."""
    import tiny

    tiny.model().save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def common(tmp_path):
    """Arguments for a quiet training run on the CPU."""
    import runs

    return runs.arguments(tmp_path / "run")
