import json
import re
import shlex
from pathlib import Path

import pytest

from vllm_overlay.cli import main
from vllm_overlay.verify.cases import Case
from vllm_overlay.verify.compare import deviations, first_difference
from vllm_overlay.verify.traffic import Choice, Reply

FLAGS = [
    "--max-model-len=128",
    "--max-num-seqs=32",
    "--max-num-batched-tokens=128",
    "--kv-cache-memory-bytes=64M",
    "--gpu-memory-utilization=0.1",
]


@pytest.fixture
def verify(models, capsys, monkeypatch):
    monkeypatch.setenv("VLLM_MAX_NUM_BAD_WORDS", "6")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))

    def run(*flags):
        return main(
            ["verify", models("dense"), *FLAGS, *flags]
        ), capsys.readouterr().out

    return run


@pytest.mark.release
def test_a_sound_build_passes_both_passes(verify):
    status, output = verify()
    assert status == 0, output
    assert int(re.search(r"the same, .* through (\d+) preemptions", output)[1]) > 0
    assert "The tolerance is" in output
    assert min(map(int, re.findall(r"(\d+)% of \d+ steps", output))) > 50


@pytest.mark.release
def test_an_off_by_one_in_the_burst_fails_and_names_a_request(verify):
    status, output = verify("--worker-extension-cls=tests.verify.off_by_one.Extension")
    assert status == 1
    assert re.search(r"Request [\w-]+ differs: token_ids\[\d+\] is", output)
    [command] = [line for line in output.splitlines() if "curl" in line]
    assert json.loads(shlex.split(command)[-1])["prompt"]


CASE = Case("greedy", {"prompt": [5, 6], "temperature": 0})
CHOICE = Choice([7, 8], ("length", None), [-1.0, -2.0], [[-1.0], [-2.0]])
REPLY = Reply([CHOICE], (2, 2), [])


@pytest.mark.parametrize(
    ("reply", "what"),
    [
        (
            REPLY._replace(choices=[CHOICE._replace(token_ids=[7])]),
            "token_ids[1] is None",
        ),
        (
            REPLY._replace(choices=[CHOICE._replace(finish=("stop", 8))]),
            "finish[0] is stop",
        ),
        (
            REPLY._replace(choices=[CHOICE._replace(logprobs=[-1.0, -2.01])]),
            "logprobs[1]",
        ),
        (REPLY._replace(usage=(2, 3)), "usage[1] is 3"),
        ("HTTP 500", "the overlay gave HTTP 500"),
    ],
)
def test_each_kind_of_difference_is_named(reply, what):
    stock = {CASE.name: REPLY}
    assert first_difference([CASE], stock, stock, 0) is None
    assert first_difference([CASE], {CASE.name: reply}, stock, 0).what.startswith(what)


def test_a_token_is_scored_at_its_own_position():
    scoring = Reply([], (4, 1), [(-9.0, -0.5), (-1.25, -1.25), (-2.0, -1.5)])
    found = deviations([CASE], {CASE.name: REPLY}, {f"{CASE.name}/0": scoring})
    assert [size for size, _ in found] == [0.25, 0, 0, 0.5]
