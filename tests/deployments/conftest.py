import pytest

from tests.deployments.rollouts import JOBS
from tests.support.engine import Engine


@pytest.fixture(scope="session")
def stocks_rollouts(models):
    """From engines that never slept, and started with the weights."""
    runs = []
    for name in "dense", "perturbed":
        with Engine(models(name), overlay="0") as engine:
            runs.append(engine.run(JOBS))
    before, after = runs
    assert before.completions[0, 0].logprobs != after.completions[0, 0].logprobs
    return before, before, after
