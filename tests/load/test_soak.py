"""Mixed traffic, with an operator's actions in the middle of it.

`scripts/test.sh tests/load/test_soak.py --soak-rounds 100` is the long run.
"""

import json
import time

import pytest

from tests.load.traffic import in_flight, mixed_cases, start
from tests.support.rust import needs_rust
from vllm_overlay.verify.compare import first_difference
from vllm_overlay.verify.traffic import Reply, read_counts, send

RELOAD = "/collective_rpc", {"method": "reload_weights"}
ACTIONS = [
    ["/reset_prefix_cache", "/reset_prefix_cache?reset_running_requests=true"],
    ["/pause?mode=keep", "/resume"],
    ["/sleep?mode=keep&level=1", "/wake_up"],
    ["/pause?mode=keep&clear_cache=false", RELOAD, "/resume"],
    ["/pause?mode=abort", "/resume"],
    ["/pause?mode=wait", "/resume"],
]


def act(server, action):
    for step in action:
        server.request(*((step, {}) if isinstance(step, str) else step))


@pytest.fixture(
    scope="module", params=["python", pytest.param("rust", marks=needs_rust)]
)
def front_end(request):
    return {"VLLM_USE_RUST_FRONTEND": str(int(request.param == "rust"))}


@pytest.fixture(scope="module")
def stock(models, front_end):
    with start(models("dense"), VLLM_OVERLAY="0", **front_end) as server:
        yield server


@pytest.fixture(scope="module", params=["plain", "drafts"])
def overlay(models, front_end, request):
    flags = ["--worker-extension-cls=tests.load.leaks.Extension"]
    flags.append("--enable-sleep-mode")
    if has_drafts := request.param == "drafts":
        drafts = {"model": models("perturbed"), "num_speculative_tokens": 3}
        drafts["method"] = "draft_model"
        flags.append(f"--speculative-config={json.dumps(drafts)}")
    with start(models("dense"), *flags, **front_end) as server:
        yield server, has_drafts


def was_cut_short(reply, expected):
    """By a pause, which refuses new requests and may abort the running ones."""
    if not isinstance(reply, Reply):
        return reply.startswith("HTTP 503")
    if all(choice.finish[0] != "abort" for choice in reply.choices):
        return False
    if isinstance(expected, str):  # Under Rust, only the engine finds a bad grammar.
        return not any(choice.token_ids for choice in reply.choices)
    for ours, theirs in zip(reply.choices, expected.choices):
        assert ours.token_ids == theirs.token_ids[: len(ours.token_ids)]
    return True


def assert_nothing_is_left(server):
    for _ in range(20):  # A disconnect takes a moment to reach the engine.
        if not any((left := server.call_worker("leftovers")).values()):
            return
        time.sleep(0.2)
    pytest.fail(f"left behind: {left}")


@pytest.mark.timeout(0)
def test_every_request_ends_as_stocks_does_and_frees_all(stock, overlay, pytestconfig):
    (server, has_drafts), sizes = overlay, []
    for seed in range(pytestconfig.getoption("soak_rounds")):
        cases, action = mixed_cases(seed, has_drafts), ACTIONS[seed % len(ACTIONS)]
        expected = send(stock, cases)
        assert sum(isinstance(reply, str) for reply in expected.values()) >= 3
        with in_flight(server, cases) as pending:
            act(server, action)
        replies = pending.result()
        if action[0] in ("/pause?mode=abort", "/pause?mode=wait"):
            cut = {k for k, v in replies.items() if was_cut_short(v, expected.get(k))}
            assert cut or "wait" in action[0]
            cases = [case for case in cases if case.name not in cut]
        assert first_difference(cases, replies, expected, 2e-3) is None, action
        assert_nothing_is_left(server)
        sizes.append(server.call_worker("heap"))

    counts = read_counts(server)
    print("The engine's heap after each round:", *sizes, sep="\n")
    assert counts["graph"] > counts["stock"] > 0
    assert counts["vllm:num_preemptions_total"] > 0
    assert (counts["vllm:spec_decode_num_accepted_tokens_total"] > 0) == has_drafts
    assert sizes[-1]["objects"] < 1.01 * sizes[len(sizes) // 2]["objects"]


def test_graphs_serve_new_weights_after_a_reload(models, stock, overlay):
    (server, has_drafts) = overlay
    cases = mixed_cases(0, has_drafts)[:3]
    before = send(server, cases)
    try:
        for each in stock, server:
            reload(each, models("perturbed"))
        steps, after = read_counts(server)["graph"], send(server, cases)
        assert read_counts(server)["graph"] > steps
        assert first_difference(cases, after, before, 2e-3)
        assert first_difference(cases, after, send(stock, cases), 2e-3) is None
    finally:
        for each in stock, server:
            reload(each, models("dense"))


def reload(server, folder):
    path, body = RELOAD
    act(
        server,
        ["/pause", (path, body | {"kwargs": {"weights_path": folder}}), "/resume"],
    )
