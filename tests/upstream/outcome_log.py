"""A pytest plugin that writes each outcome to the file that $OUTCOME_LOG names."""

import functools
import gc
import json
import os


def pytest_collection_finish():
    """With no GPU, spares the three things that would take most of the time."""
    if os.environ.get("VLLM_OVERLAY_DEVICE") != "host":
        return
    from transformers import TokenizersBackend
    from vllm.model_executor.models import registry

    # For the GPU's sake, vLLM collects after each test, and inspects each model class
    # in a new process.
    gc.collect = lambda *_: 0
    registry._run_in_subprocess = lambda inspect: inspect()
    # A fixture builds the vocabulary anew for each token.
    TokenizersBackend.vocab = property(functools.lru_cache(1)(lambda x: x.get_vocab()))


def pytest_runtest_logreport(report):
    if "PYTEST_XDIST_WORKER" not in os.environ:
        with open(os.environ["OUTCOME_LOG"], "a") as log:
            print(json.dumps([report.nodeid, report.passed]), file=log)


def pytest_collectreport(report):
    if not report.passed:
        pytest_runtest_logreport(report)
