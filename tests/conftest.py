"""End-to-end tests run on a GPU if there is one, and on the host platform otherwise."""

import functools
import os

import pytest
import torch

HAS_GPU = (
    os.environ.get("VLLM_OVERLAY_DEVICE") != "host" and torch.cuda.device_count() > 0
)

os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_OVERLAY="strict",
    VLLM_OVERLAY_STEPS="auto",
)
if HAS_GPU:
    os.environ["VLLM_BATCH_INVARIANT"] = "1"  # Otherwise two runs of stock differ.
else:
    os.environ.update(
        VLLM_OVERLAY_DEVICE="host",
        OMP_NUM_THREADS="1",
        VLLM_WORKER_MULTIPROC_METHOD="fork",  # So a server imports vLLM only once.
    )

# These start servers. They go first, so that none is left to run alone at the end.
SLOW_FOLDERS = "null_gpu", "verify", "bench", "load", "release"


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.parent.name not in SLOW_FOLDERS)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not HAS_GPU:
        pytest.skip("needs a GPU")
    ranks = item.get_closest_marker("ranks")
    if ranks and HAS_GPU and torch.cuda.device_count() < ranks.args[0]:
        pytest.skip(f"needs {ranks.args[0]} GPUs")


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Maps the name of a tiny model to its folder, making it on first use."""
    from tests.support.models import save_model

    root = tmp_path_factory.mktemp("models")
    return functools.cache(lambda name: str(save_model(name, root / name)))


@pytest.fixture(scope="session")
def stock(models):
    """The oracle for the default tiny model."""
    from tests.support.engine import Engine

    with Engine(models("dense"), overlay="0") as engine:
        yield engine


@pytest.fixture(scope="session")
def unpatched():
    """A folder in which Python imports vLLM as it ships."""
    from vllm_overlay.bench.shipped import shipped_vllm

    return shipped_vllm()


def pytest_addoption(parser):
    parser.addoption(
        "--schemas", help="JSON Lines of schemas to test in place of the built-in ones"
    )
    parser.addoption(
        "--soak-rounds", type=int, default=6, help="how long the soak runs"
    )
