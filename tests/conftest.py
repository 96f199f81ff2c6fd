import contextlib
import gc

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

# The tensors are tiny and the tests run in several processes, so more threads only contend.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.default_generator.manual_seed(0)


@pytest.fixture
def own_batch_norm(monkeypatch):
    """The runtime's channels-last batch norm takes small feature maps too."""
    monkeypatch.setattr("ranvier.runtime.normalization._SMALL", 0)


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # so that later collections skip the modules and the tests


def pytest_addoption(parser):
    parser.addoption(
        "--device", default="cpu", help="where the layers' contract and test_devices.py run"
    )


@pytest.fixture
def device(request):
    """Makes the chosen device torch's default."""
    chosen = request.config.getoption("--device")
    with contextlib.nullcontext() if chosen == "cpu" else torch.device(chosen):
        yield torch.device(chosen)
