"""vLLM's own path in the engine under test, since a second engine is slow to start."""

import contextlib
from unittest.mock import patch

from tests.support.engine import run_jobs, runner_of


@contextlib.contextmanager
def on_vllms_path(llm, eager_prompts=False):
    """Bursts are off for as long as a method that their graphs hold is replaced."""
    runner = runner_of(llm)
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            patch.object(
                runner, "sample", lambda *args: type(runner).sample(runner, *args)
            )
        )
        drafters = getattr(runner.speculator, "prefill_cudagraph_manager", None)
        for manager in filter(None, [runner.cudagraph_manager, drafters]):
            if eager_prompts:
                stack.enter_context(patch.object(manager, "_candidates", {}))
        yield


def run_on_vllms_path(llm, jobs, eager_prompts=False):
    llm.reset_prefix_cache()
    with on_vllms_path(llm, eager_prompts):
        run = run_jobs(llm, jobs)
    assert run.counts["graph"] == 0
    return run
