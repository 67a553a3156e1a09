"""Holds `vllm-overlay check` to what each of the tests' engines then does."""

import contextlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import patch

from tests.conftest import HAS_GPU
from vllm_overlay.series.target import why_unpatched

_args = None  # Not all of them pickle, so the fork inherits them.


@contextlib.contextmanager
def held_to_the_check(may_fail_self_check):
    """Around `LLM(...)`. The check runs first, in a fork, on the same arguments."""
    import torch
    from vllm.v1.engine.llm_engine import LLMEngine

    start = LLMEngine.from_engine_args

    def check_and_start(engine_args, usage_context):
        global _args
        _args = engine_args, usage_context
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            prediction = pool.submit(_examine)
        engine = start(engine_args, usage_context)  # Its own error says more.
        assert_agrees(prediction.result(), engine, may_fail_self_check)
        return engine

    # A CUDA context does not survive a fork, and on a real GPU an import may make one.
    can_fork = not (HAS_GPU or torch.cuda.is_initialized())
    applies = can_fork and os.environ["VLLM_OVERLAY"] != "0" and not why_unpatched()
    with patch.object(
        LLMEngine, "from_engine_args", check_and_start if applies else start
    ):
        yield


def _examine():
    os.environ["VLLM_OVERLAY"] = "1"
    from vllm_overlay.check.examine import examine

    return examine(*_args)


def _has_prompt_graphs(worker):
    from vllm_overlay.worker.graphs.forward import max_ragged_tokens

    return max_ragged_tokens(worker.model_runner) > 0


def assert_agrees(verdict, engine, may_fail_self_check):
    from vllm.plugins import get_engine_extension

    why_off = get_engine_extension().get_status()
    if why_off is None:  # The plugin did not load.
        return
    if not may_fail_self_check:
        assert verdict.prompt_graphs == all(engine.collective_rpc(_has_prompt_graphs))
    elif why_off == "self_check":
        why_off = ""
    assert verdict.bursts == (not why_off), (verdict, why_off)
    assert not why_off or why_off in [each.reason for each in verdict.reasons], verdict
