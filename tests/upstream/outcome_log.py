"""A pytest plugin that writes each outcome to the file that $OUTCOME_LOG names."""

import gc
import json
import os

if os.environ.get("VLLM_OVERLAY_DEVICE") == "host":
    # vLLM collects after each test, to free a GPU. That takes most of the time.
    gc.collect = lambda *_: 0


def pytest_runtest_logreport(report):
    if "PYTEST_XDIST_WORKER" not in os.environ:
        with open(os.environ["OUTCOME_LOG"], "a") as log:
            print(json.dumps([report.nodeid, report.passed]), file=log)


def pytest_collectreport(report):
    if not report.passed:
        pytest_runtest_logreport(report)
