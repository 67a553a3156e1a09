"""`vllm-overlay check`."""

import json
import multiprocessing
import os
import re
import subprocess
import sys

import pytest

from tests.conftest import HAS_GPU
from tests.null_gpu.build import environment, why_unavailable
from vllm_overlay.bench.models import write_model
from vllm_overlay.check.verdict import Verdict
from vllm_overlay.cli import main
from vllm_overlay.reasons import Reason

SMALL = ["--max-model-len=128", "--max-num-seqs=8"]


@pytest.fixture
def check(models, capsys, monkeypatch, forked_servers):
    if not HAS_GPU:
        forking = multiprocessing.get_context("forkserver")
        monkeypatch.setattr("vllm_overlay.check.command._PROCESSES", forking)

    def run(*flags, model=None):
        code = main(["check", model or models("dense"), *SMALL, *flags])
        output = capsys.readouterr()
        return code, json.loads(output.out) if "--json" in flags else output.out

    return run


def test_a_plain_server_is_on(check):
    code, text = check()
    assert code == 0
    assert "Bursts: on\nPrompt graphs: on\n" in text
    assert "Reasons" not in text
    assert "Whether the graphs pass their self-check" in text


def test_every_reason_is_listed_with_its_flag(check, monkeypatch):
    monkeypatch.setenv("VLLM_OVERLAY", "0")
    code, verdict = check(
        "--json",
        "--enforce-eager",
        "--no-async-scheduling",
        "--logits-processors=tests.support.custom:Unchanged",
    )
    assert (code, verdict["bursts"], verdict["prompt_graphs"]) == (1, False, False)
    remedies = {each["reason"]: each["remedy"] for each in verdict["reasons"]}
    assert [*remedies] == [
        "disabled",
        "sync_scheduling",
        "no_full_graphs",
        "custom_sampler",
    ]
    assert "--enforce-eager" in remedies["no_full_graphs"]
    assert "--logits-processors" in remedies["custom_sampler"]


def test_each_flag_in_a_remedy_is_one_that_vllm_serve_takes():
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    known = make_arg_parser(FlexibleArgumentParser())._option_string_actions
    named = {flag for each in Reason for flag in re.findall(r"--[\w-]+", each.remedy)}
    assert len(named) > 20
    assert named - known.keys() == set()


def test_an_error_is_named_in_json_too(check, tmp_path):
    code, verdict = check("--json", model=str(tmp_path))
    assert code == 2
    assert str(tmp_path) in verdict["error"]
    code, verdict = check("--json", "--no-such-flag")
    assert (code, verdict["error"]) == (2, "vllm serve would refuse these flags.")


@pytest.mark.parametrize(
    ("ms", "words"),
    [(0.4, "small enough to gain."), (4.8, "The GPU is the limit"), (None, "depends")],
)
def test_the_gain_goes_by_the_time_to_read_the_weights(ms, words):
    verdict = Verdict("m", active_weight_bytes=10**9, weight_read_ms=ms)
    assert words in "\n".join(verdict.lines())


@pytest.mark.release
def test_a_large_model_is_checked_on_a_small_card_with_no_weights(
    tmp_path, monkeypatch
):
    if why := why_unavailable():
        pytest.skip(why)
    env = os.environ | environment("l4")
    monkeypatch.setenv("VLLM_OVERLAY_DEVICE", "auto")
    model, _ = write_model("qwen3-30b-a3b", tmp_path)
    command = [sys.executable, "-m", "vllm_overlay", "check", model, "--json"]
    output = subprocess.check_output([*command, "--moe-backend=triton"], env=env)
    verdict = json.loads(output)
    assert verdict["bursts"]
    assert 6e9 < verdict["active_weight_bytes"] < 7e9  # of 61 GB
    assert verdict["small_enough"] is False
