"""Rollouts on Ray's executor, in a local cluster that the test starts and stops."""

import functools
import os
import tempfile
from unittest.mock import patch

import pytest

from tests.conftest import HAS_GPU
from tests.deployments.checks import NO_DNS, assert_same_in_bursts
from tests.deployments.rollouts import JOBS, reload_from_disk, rollouts
from tests.support.engine import Engine, core_of

# The second is Ray's switch for a cluster on one machine. Without it, Ray finds its own
# address by way of a public DNS server's, and listens there.
LOCAL_ONLY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


def _start_ray(folder, num_gpus):
    import ray
    from ray._private import node, ray_constants

    ray_constants.ENABLE_RAY_CLUSTER = False  # vLLM imported Ray before `env` was set.
    with (
        patch.dict(os.environ),
        # That server asks three clouds' metadata services where it is, even with
        # usage stats and the dashboard off.
        patch.object(node.Node, "start_api_server"),
    ):
        if not HAS_GPU:  # Ray's GPUs are then only numbers.
            del os.environ["CUDA_VISIBLE_DEVICES"]
        ray.init(
            address="local",
            num_cpus=0,
            num_gpus=num_gpus,
            resources={"TPU": 0},  # Ray asks a metadata service about any TPU.
            include_dashboard=False,
            object_store_memory=80 << 20,
            _temp_dir=folder,
        )
    assert ray.util.get_node_ip_address() == "127.0.0.1"


def _stop_ray(llm):
    import ray

    core_of(llm).model_executor.shutdown()
    ray.shutdown()


def _in_rays_actor(worker):
    import ray

    return ray.get_runtime_context().get_actor_id() is not None


def _workers_are_actors(llm):
    return llm.collective_rpc(_in_rays_actor)


@pytest.mark.parametrize(
    "ranks",
    [
        pytest.param(1, marks=pytest.mark.release),
        pytest.param(2, marks=[pytest.mark.extended, pytest.mark.ranks(2)]),
    ],
)
def test_rollouts_are_stocks(models, stocks_rollouts, ranks):
    with (
        # Its sockets' paths must be short, which those of pytest's folders are not.
        tempfile.TemporaryDirectory(prefix="ray") as folder,
        Engine(
            models("dense"),
            steps=4,
            env=LOCAL_ONLY | NO_DNS,
            before=functools.partial(_start_ray, folder, ranks),
            distributed_executor_backend="ray",
            tensor_parallel_size=ranks,
            enable_sleep_mode=True,
            max_num_seqs=4,
        ) as engine,
    ):
        try:
            assert engine.call(_workers_are_actors) == [True] * ranks
            runs = engine.call(rollouts, reload_from_disk, models("perturbed"))
        finally:
            engine.call(_stop_ray)
    for run, expected in zip(runs, stocks_rollouts, strict=True):
        assert_same_in_bursts(JOBS, run, expected)
