import os
import subprocess
import sys

import pytest

from tests.support.engine import DEFAULTS
from tests.support.mixes import greedy
from vllm_overlay.errors import OverlayError
from vllm_overlay.settings import Settings, read_settings

GENERATE = f"""
import sys, vllm
llm = vllm.LLM(sys.argv[1], **{DEFAULTS})
params = vllm.SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
(output,) = llm.generate({{"prompt_token_ids": [5, 6]}}, params)
print(vllm.__file__, output.outputs[0].token_ids)
"""


def test_on_unpatched_vllm_it_runs_as_stock_and_names_the_command(
    models, stock, unpatched
):
    command = [sys.executable, "-c", GENERATE, models("dense")]
    result = subprocess.run(command, cwd=unpatched, capture_output=True, text=True)
    expected = stock.run([greedy([5, 6], 8)]).completions[0, 0].token_ids
    assert f"{unpatched}/vllm/__init__.py {expected}" in result.stdout, result.stderr
    assert (result.stdout + result.stderr).count("Run `vllm-overlay apply`") == 1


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
    assert read_settings() == Settings(
        enabled=True, strict=True, steps=4, on_host=False
    )


def _compile_factors(llm):
    from vllm import envs

    return list(envs.environment_variables), list(envs.compile_factors())


def test_settings_are_known_to_vllm_but_stay_out_of_the_compile_cache_key(stock):
    known, hashed = stock.call(_compile_factors)
    assert "VLLM_OVERLAY_STEPS" in known
    assert [name for name in hashed if "OVERLAY" in name] == []
