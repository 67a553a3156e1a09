import os
import subprocess
import sys
from unittest.mock import patch

import pytest
from prometheus_client import REGISTRY

from tests.support.engine import DEFAULTS, Engine
from tests.support.mixes import greedy
from vllm_overlay.errors import OverlayError
from vllm_overlay.settings import Settings, read_settings

GENERATE = f"""
import prometheus_client, sys, vllm
llm = vllm.LLM(sys.argv[1], **{DEFAULTS})
params = vllm.SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
(output,) = llm.generate({{"prompt_token_ids": [5, 6]}}, params)
print(vllm.__file__, output.outputs[0].token_ids)
print(prometheus_client.generate_latest().decode())
"""


def test_on_unpatched_vllm_it_runs_as_stock_and_names_the_command(
    models, stock, unpatched
):
    command = [sys.executable, "-c", GENERATE, models("dense")]
    env = os.environ | {"VLLM_OVERLAY": "1"}
    result = subprocess.run(
        command, cwd=unpatched, env=env, capture_output=True, text=True
    )
    expected = stock.run([greedy([5, 6], 8)]).completions[0, 0].token_ids
    assert f"{unpatched}/vllm/__init__.py {expected}" in result.stdout, result.stderr
    assert (result.stdout + result.stderr).count("Run `vllm-overlay apply`") == 1
    assert (
        'vllm_overlay_bursts_on{engine="",model_name="",reason="unpatched"} 0'
        in result.stdout
    )


def _register(llm, mode, fault):
    from vllm_overlay.plugin import register

    faults = {
        "import_error": patch.dict(sys.modules, {"vllm_overlay.extension": None}),
        "unpatched": patch(
            "vllm_overlay.series.target.why_unpatched", lambda: "Apply."
        ),
    }
    with faults[fault], patch.dict(os.environ, VLLM_OVERLAY=mode):
        register()
    return REGISTRY.get_sample_value(
        "vllm_overlay_bursts_on", {"model_name": "", "engine": "", "reason": fault}
    )


@pytest.mark.parametrize(
    ("fault", "why"), [("import_error", "it does not import"), ("unpatched", "Apply")]
)
def test_strict_refuses_what_would_otherwise_serve_as_stock(stock, fault, why):
    with pytest.raises(OverlayError, match=f"VLLM_OVERLAY=strict: {why}"):
        stock.call(_register, "strict", fault)
    assert stock.call(_register, "1", fault) == 0


def test_the_entry_point_imports_nothing_that_could_fail():
    """vLLM would log that error, and serve."""
    code = "import sys, vllm_overlay.plugin; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-S", "-c", code], text=True)
    assert "vllm_overlay.plugin" in imported.split()


@pytest.mark.parametrize(
    ("reason", "options"),
    [
        ("sync_scheduling", {"async_scheduling": False}),
        ("custom_sampler", {"logits_processors": ["tests.support.custom:Unchanged"]}),
    ],
    ids=["configuration", "model"],
)
def test_strict_refuses_a_server_with_no_bursts(models, reason, options):
    with pytest.raises(OverlayError, match=rf"cannot burst \({reason}\)"):
        Engine(models("dense"), max_num_seqs=1, **options)


def test_a_bad_value_stops_the_server_at_start_up():
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", "no-model"]
    env = os.environ | {"VLLM_OVERLAY_STEPS": "0"}
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode != 0
    assert "Use auto or a whole number from 1 to 32" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("name", "value", "valid"),
    [
        ("VLLM_OVERLAY", "yes", "1, 0 or strict"),
        ("VLLM_OVERLAY_STEPS", "33", "1 to 32"),
        ("VLLM_OVERLAY_STEPS", "2.5", "1 to 32"),
        ("VLLM_OVERLAY_DEVICE", "cpu", "auto or host"),
        ("VLLM_OVERLAY_METRICS", "9100", "HOST:PORT"),
        ("VLLM_OVERLAY_METRICS", "localhost:99999", "HOST:PORT"),
        ("VLLM_OVERLAY_METRICS", "http://localhost:9100", "HOST:PORT"),
    ],
)
def test_a_bad_value_lists_the_valid_ones(monkeypatch, name, value, valid):
    monkeypatch.setenv(name, value)
    with pytest.raises(OverlayError, match=f"{name}='{value}'.*{valid}"):
        read_settings()


def test_values_from_an_env_file_read_the_same(monkeypatch):
    monkeypatch.setenv("VLLM_OVERLAY", "Strict\r")
    monkeypatch.setenv("VLLM_OVERLAY_STEPS", " 4 ")
    monkeypatch.setenv("VLLM_OVERLAY_DEVICE", "")
    monkeypatch.setenv("VLLM_OVERLAY_METRICS", "[::1]:9100\r")
    assert read_settings() == Settings(
        enabled=True, strict=True, steps=4, on_host=False, metrics=("::1", 9100)
    )


def _compile_factors(llm):
    from vllm import envs

    return list(envs.environment_variables), list(envs.compile_factors())


def test_settings_are_known_to_vllm_but_stay_out_of_the_compile_cache_key(stock):
    known, hashed = stock.call(_compile_factors)
    assert "VLLM_OVERLAY_STEPS" in known
    assert [name for name in hashed if "OVERLAY" in name] == []
