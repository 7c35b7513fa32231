import os

import pytest
from hypothesis import HealthCheck, settings

import tiny
import workbench as wb
from workbench.runtime.session import choose_device

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("EXAMPLES", 60)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["WORKBENCH_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def minilm(own_cache):
    return wb.EmbeddingModel(tiny.MINILM, device="cpu")


@pytest.fixture
def cuda():
    if choose_device("auto") == "cpu":
        pytest.skip("no usable CUDA device")
    return "cuda"
