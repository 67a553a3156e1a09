import json
import re
import shlex

import pytest

from tests.conftest import HAS_GPU
from vllm_overlay.bench.device import device_name
from vllm_overlay.bench.server import Launcher, Setup, wait_until_ready
from vllm_overlay.bench.waiting import Deadline
from vllm_overlay.cli import main
from vllm_overlay.errors import OverlayError
from vllm_overlay.verify import exact
from vllm_overlay.verify.cases import Case, make_crowd
from vllm_overlay.verify.compare import deviations, first_difference
from vllm_overlay.verify.traffic import Choice, Reply, _parse
from vllm_overlay.verify.verdict import Subject

FLAGS = [
    "--max-model-len=128",
    # The small cache holds this many of the cases, so they alone preempt nothing.
    "--max-num-seqs=8",
    "--max-num-batched-tokens=256",
    "--kv-cache-memory-bytes=64M",
    "--gpu-memory-utilization=0.1",
]
FAULT = "--worker-extension-cls=tests.verify.faults."


@pytest.fixture
def verify(models, capsys, tmp_path, forked_servers):
    def run(*flags):
        status = main(["verify", models("dense"), f"--logs={tmp_path}", *FLAGS, *flags])
        return status, *capsys.readouterr()

    return run


@pytest.mark.release
def test_a_sound_build_passes_both_passes(verify, tmp_path):
    status, output, progress = verify()
    assert status == 0, output
    for event in (
        "preemptions",
        "aborts",
        "stop tokens",
        "stop strings",
        "cached tokens",
    ):
        assert int(re.search(rf"They include.* {event}: (\d+)", output)[1]) > 0
    assert "The tolerance is" in output
    assert min(map(int, re.findall(r"(\d+)% of \d+ steps", output))) > 50
    assert f"PASSED on {device_name() if HAS_GPU else 'the host platform'}" in output
    assert "exact-overlay: sending 2 for a preemption" in progress
    assert len([*tmp_path.glob("*.log")]) == 4


@pytest.mark.release
def test_an_off_by_one_in_the_burst_fails_and_names_a_request(verify):
    status, output, _ = verify("--side-by-side", FAULT + "OffByOne")
    assert status == 1
    assert re.search(r"Request [\w-]+ differs: token_ids\[\d+\] is", output)
    [command] = [line for line in output.splitlines() if "curl" in line]
    assert json.loads(shlex.split(command)[-1])["prompt"]
    assert re.search(r"From .*exact-overlay.log", output)
    assert "FAILED on" in output


@pytest.mark.release
def test_flags_that_turn_the_fast_path_off_fail(verify):
    status, output, _ = verify("--only-pass=2", "--no-async-scheduling")
    assert status == 1
    assert "sync_scheduling" in output


@pytest.mark.release
@pytest.mark.usefixtures("forked_servers")
def test_a_garbage_drafter_fails_although_its_tokens_are_right(
    models, tmp_path, capsys
):
    model = models("dense")
    speculation = {"method": "draft_model", "model": model, "num_speculative_tokens": 2}
    speculation["draft_sample_method"] = "probabilistic"
    flags = [*FLAGS, FAULT + "GarbageDrafter", "-sc", json.dumps(speculation)]
    env = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_OVERLAY_STEPS": "4"}
    setups = [Setup(m, flags, env | {"VLLM_OVERLAY": m}) for m in ("0", "strict")]
    with Launcher(model, tmp_path, Deadline()).launch(*setups) as (stock, overlay):
        wait_until_ready(stock, overlay)
        plan = exact.make_plan(stock)
        plan = plan._replace(waves={"drafts": plan.waves["drafts"]})
        stocks, sound = exact.run_plan(stock, plan), exact.run_plan(overlay, plan)
        overlay.call_worker("spoil_drafter")
        spoiled = exact.run_plan(overlay, plan)
    subject = Subject(model, setups[1], overlay.log)

    # These few requests get as far as the last check, that of what was covered.
    with pytest.raises(OverlayError, match="could not bring about preemptions"):
        exact.judge(plan, sound, stocks, subject)
    assert float(re.search(r"accepts (.*?)% of", capsys.readouterr().out)[1]) > 90
    assert not exact.judge(plan, spoiled, stocks, subject)
    output = capsys.readouterr().out
    assert "2 requests are the same" in output
    assert "accept different shares" in output


@pytest.mark.parametrize("block_size", [16, 64, 128])
@pytest.mark.parametrize("max_blocks", [5, 8, 16, 23])
def test_a_crowd_is_admitted_whole_and_outgrows_the_cache(block_size, max_blocks):
    max_len = max_blocks * block_size
    bodies = [c.body for c in make_crowd(24 * block_size, block_size, max_len, False)]
    starts = [len(body["prompt"]) for body in bodies]
    ends = [len(body["prompt"]) + body["max_tokens"] for body in bodies]
    assert max(ends) <= max_len
    first, last = (sum(-(-n // block_size) for n in each) for each in (starts, ends))
    assert first <= 23 < last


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


def test_a_tie_for_the_last_of_the_top_logprobs_is_no_difference():
    def reply(**top):
        logprobs = {"token_logprobs": [-2.0], "top_logprobs": [top]}
        choice = dict(index=0, token_ids=[7], logprobs=logprobs, prompt_logprobs=None)
        choice |= dict(finish_reason="length", stop_reason=None)
        usage = dict(prompt_tokens=1, completion_tokens=1)
        body = {"prompt": [5], "logprobs": 2}
        return _parse(body, {"choices": [choice], "usage": usage})

    within = reply(sampled=-2.0, best=-1.0)
    assert within == reply(sampled=-2.0, best=-1.0, tied=-2.0)
    assert within != reply(sampled=-2.0, best=-1.0, better=-1.5)
