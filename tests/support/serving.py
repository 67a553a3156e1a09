"""Starts `vllm serve`, and holds `vllm-overlay check` to what that server turns on."""

import contextlib
import json
import os
import re
import subprocess
import sys

from vllm_overlay.bench import server


def serve(model, flags, env):
    """Stock has nothing to foretell, and under the Rust front end no gauge either."""
    start = server.serve if env.get("VLLM_OVERLAY") == "0" else _serve_beside_the_check
    return start(model, flags, env)


@contextlib.contextmanager
def _serve_beside_the_check(model, flags, env):
    command = [sys.executable, "-m", "vllm_overlay", "check", model, "--json", *flags]
    check = subprocess.Popen(command, env=os.environ | env, stdout=subprocess.PIPE)
    with check, server.serve(model, flags, env) as running:
        _assert_agrees(json.load(check.stdout), running)
        yield running


def _assert_agrees(verdict, running):
    gauges = [s for s in running.samples() if s.name == "vllm_overlay_bursts_on"]
    assert {bool(gauge.value) for gauge in gauges} == {verdict["bursts"]}, verdict
    reasons = ["", *(each["reason"] for each in verdict["reasons"])]
    assert all(gauge.labels["reason"] in reasons for gauge in gauges), verdict
    line = re.search(r"vllm-overlay is on: .* \d+ tokens", running.log.read_text())
    assert verdict["prompt_graphs"] == bool(line), verdict
