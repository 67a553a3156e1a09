"""What the overlay does so that the Rust front end can be chosen, and watched."""

import socket

import pytest
from vllm import EngineArgs
from vllm.entrypoints.launchers.frontend_selection import resolve_frontend
from vllm.v1.metrics.stats import SchedulerStats

from tests.patches.front_end import arguments_for
from tests.support.models import make_tokenizer
from tests.support.rust import needs_rust
from vllm_overlay.errors import OverlayError
from vllm_overlay.scheduler import reporting
from vllm_overlay.settings import Address


@needs_rust
def test_the_plugin_leaves_autos_choice_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", "auto")
    decision = resolve_frontend(arguments_for(tmp_path, make_tokenizer()))
    assert (decision.frontend, decision.mode) == ("rust", "auto"), decision


@pytest.fixture(scope="module")
def config(models):
    return EngineArgs(models("dense"), max_model_len=64).create_engine_config()


def test_the_log_has_the_counts_since_its_last_line(config, monkeypatch):
    lines = []
    monkeypatch.setattr(reporting.logger, "info", lambda f, *a: lines.append(f % a))
    reporter = reporting.EngineReporter(config, "", None)
    for seconds, stock in (
        ("1e9", {"batch_size": 1}),
        ("1e-9", {"lora": 2}),
        ("1e-9", {}),
    ):
        monkeypatch.setenv("VLLM_LOG_STATS_INTERVAL", seconds)
        counts = dict(turns=3, graph_steps=8, stock_steps=stock, split_outcomes={})
        reporter.record(SchedulerStats(extension_stats=counts | {"why_off": ""}))
    assert lines == [
        "vllm-overlay: 6 turns, 16 graphed steps, 3 on vLLM's own path "
        "(lora 2, batch_size 1)",
        "vllm-overlay: 3 turns, 8 graphed steps, 0 on vLLM's own path",
    ]


def test_a_port_that_is_taken_is_named(config):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = Address(*taken.getsockname())
        with pytest.raises(OverlayError, match=f"VLLM_OVERLAY_METRICS.*{address.port}"):
            reporting.EngineReporter(config, "", address)
