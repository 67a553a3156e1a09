import contextlib
import io
import json
import os
import random
import string
import subprocess
import sys
from itertools import product

import numpy as np
import pytest
import xgrammar as xgr

from tests.conftest import HAS_GPU
from tests.support.rust import needs_rust
from vllm_overlay.bench.comparison import Comparison, contenders
from vllm_overlay.bench.flags import with_dotted_compilation_config, without_secrets
from vllm_overlay.bench.gpu_probe import covered_length
from vllm_overlay.bench.offline import engine_args
from vllm_overlay.bench.report import print_report
from vllm_overlay.bench.schemas import read_schemas
from vllm_overlay.bench.server import Launcher
from vllm_overlay.bench.waiting import Deadline
from vllm_overlay.bench.workloads import INTERFACES, Workload, parse_workloads
from vllm_overlay.cli import main

SMALL = [
    "--max-model-len=512",
    "--kv-cache-memory-bytes=64M",
    "--gpu-memory-utilization=0.1",
]


COUNTED = ["greedy:6", "chat:2", "json:2"]
SAME_TOKENS = [f"logprobs:2/{interface}" for interface in INTERFACES] + [
    "logprobs:2@50%"
]


def bench(models, folder, workloads):
    path = folder / "results.json"
    options = ["--workloads", workloads, "--json", str(path), f"--logs={folder}"]
    assert main(["bench", models("dense"), *options, "--max-num-seqs=8", *SMALL]) == 0
    return json.loads(path.read_text())


@pytest.fixture(scope="module")
def benchmark(models, tmp_path_factory, forked_servers):
    """One run for several tests: its folder, its servers' results and its table."""
    folder, table = tmp_path_factory.mktemp("bench"), io.StringIO()
    with contextlib.redirect_stdout(table):
        results = bench(models, folder, ",".join(COUNTED + SAME_TOKENS))
    return folder, results["servers"], table.getvalue()


@pytest.mark.skipif(HAS_GPU, reason="set VLLM_OVERLAY_DEVICE=host to run it")
@pytest.mark.release
def test_a_decode_step_takes_at_most_five_launches_and_no_wait(benchmark):
    _, servers, table = benchmark
    for workload in "greedy:6", "chat:2":
        stock, overlay = (
            server["workloads"][workload]["counts"] for server in servers.values()
        )
        assert overlay["steps"] > 3 * overlay["turns"]
        assert overlay["launches"] <= 5 * overlay["steps"]
        assert overlay["waits"] == 0
        assert stock["launches"] > 15 * stock["steps"]
    assert "launches/step" in table
    assert "json:2: a step waits" in table
    guided = servers["overlay"]["workloads"]["json:2"]["counts"]
    assert guided["launches"] > 4 * guided["steps"] > 12 * guided["turns"]
    assert "tokens/s" not in table


@pytest.mark.release
def test_every_interface_and_a_fixed_rate_make_the_same_tokens(benchmark):
    servers = benchmark[1].values()
    names = [str(Workload.parse(name)) for name in SAME_TOKENS]
    rows = [server["workloads"][name] for server in servers for name in names]
    assert len({run["tokens"] for row in rows for run in row["runs"]}) == 1
    rates = [row["rate"] for row in rows if row["rate"]]
    assert rates == rates[:1] * len(servers)


@pytest.mark.release
def test_the_logs_and_the_share_of_graphed_steps_are_kept(benchmark):
    folder, servers, table = benchmark
    for name in "overlay.log", "overlay-LLM.log":
        assert "vllm-overlay is on" in (folder / name).read_text()
    assert [*servers["overlay"]["workloads"]["greedy:6"]["steps"]] == ["graph"]
    assert "100.0%" in table


@pytest.mark.cuda
def test_all_servers_make_the_same_number_of_tokens(models, tmp_path):
    servers = bench(models, tmp_path, "greedy:4")["servers"]
    assert list(servers) == [setup.name for setup in contenders(on_host=False)]
    for server in servers.values():
        row = server["workloads"]["greedy:4"]
        assert [run["tokens"] for run in row["runs"]] == [4 * 256] * 3
        assert row["gpu_seconds_per_token"] > 0


def test_format_1_results_print_ratios_against_the_better_stock(capsys):
    def server(*seconds, load=0.1):
        run = dict(
            tokens=1000, first_token_ms=20, gap_ms=2, gap_p99_ms=3, client_load=load
        )
        row = {
            "runs": [run | {"seconds": s} for s in seconds],
            "gpu_seconds_per_token": 9e-4,
        }
        return {"startup_seconds": 1, "workloads": {"greedy:1": row}}

    servers = {
        "stock": server(2, 3, 4),
        "tuned": server(5, 5, 5),
        "overlay": server(1, 1, 1, load=0.9),
    }
    versions = {"vllm": "0.36.0"}
    print_report(
        dict(
            format=1, model="[red]m", device="H100", versions=versions, servers=servers
        )
    )
    output = capsys.readouterr().out
    (row,) = [line for line in output.splitlines() if "1,000" in line]
    assert row.count("3.00x (2.00-4.00)") == 2
    assert "90%" in row
    assert "[red]m on H100" in output
    assert "overlay: the client was near its limit" in output


def test_agent_requests_share_only_their_prefix():
    first, second = (Workload.parse("agent:2").requests(seed) for seed in range(2))
    prompts = [tuple(body["prompt"]) for body in first + second]
    assert len(set(prompts)) == len(prompts) == 24
    assert len({prompt[:1024] for prompt in prompts}) == 1
    assert first == Workload.parse("agent:2").requests(0)


@needs_rust
def test_tuned_stock_and_a_second_overlay_ask_for_rust(monkeypatch):
    def asked():
        setups = contenders(on_host=False)
        return {s.name: s.env.get("VLLM_USE_RUST_FRONTEND") for s in setups}

    monkeypatch.delenv("VLLM_USE_RUST_FRONTEND", raising=False)
    python = dict.fromkeys(["stock", "tuned", "overlay"])
    assert asked() == python | {"tuned": "auto", "overlay-rust": "auto"}
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", "0")
    assert asked() == python


def test_stock_and_tuned_stock_are_vllm_as_it_ships():
    command = [sys.executable, "-m", "vllm_overlay", "status", "--json"]
    states = {}
    for setup in contenders(on_host=False)[:3]:
        done = subprocess.run(command, env=os.environ | setup.env, capture_output=True)
        states[setup.name] = json.loads(done.stdout)["state"]
    assert states == {"stock": "clean", "tuned": "clean", "overlay": "applied"}


@pytest.mark.parametrize(
    ("workloads", "method", "as_shipped"),
    [
        ("greedy:1,json:1", "synthetic", False),
        ("greedy:1", "synthetic", True),
        ("json:1", "standard", True),
    ],
)
def test_stock_keeps_the_patches_for_synthetic_drafts_under_a_grammar(
    monkeypatch, tmp_path, unpatched, workloads, method, as_shipped
):
    monkeypatch.setenv("VLLM_OVERLAY_DEVICE", "auto")
    monkeypatch.setattr("vllm_overlay.bench.comparison.device_name", lambda: "a GPU")
    flags = [f"--speculative-config.rejection_sample_method={method}"]
    launcher = Launcher("model", tmp_path, Deadline())
    comparison = Comparison(launcher, flags, parse_workloads(workloads), 1, print)
    for setup in comparison.setups[:2]:
        assert setup.env["VLLM_OVERLAY"] == "0"
        assert (str(unpatched) in setup.env.get("PYTHONPATH", "")) == as_shipped


def test_each_image_request_has_an_image_of_its_own():
    bodies = Workload.parse("image:2").requests(0)
    urls = {body["messages"][0]["content"][0]["image_url"]["url"] for body in bodies}
    assert len(urls) == len(bodies) == 6


def test_random_tokens_get_through_every_field_of_a_json_record():
    schema = Workload.parse("json:1").requests(0)[0]["structured_outputs"]["json"]
    words = ["\0", *string.printable, *map("".join, product("abcdefgh", repeat=4))]
    info = xgr.TokenizerInfo(words, stop_token_ids=[0])
    matcher = xgr.GrammarMatcher(xgr.GrammarCompiler(info).compile_json_schema(schema))
    rng, mask = random.Random(0), xgr.allocate_token_bitmask(1, len(words))
    text = ""
    for _ in range(160):
        matcher.fill_next_token_bitmask(mask)
        bits = np.unpackbits(mask.numpy().view(np.uint8), bitorder="little")
        token = int(rng.choice(np.flatnonzero(bits)))
        assert matcher.accept_token(token)
        text += words[token]
    assert '"active"' in text


def test_each_json_request_takes_the_next_schema(tmp_path):
    path = tmp_path / "schemas.jsonl"
    lines = [
        "# mine",
        "// too",
        '{"type": "null"}',
        "",
        '{"name": "n", "schema": {"const": 1}} ',
    ]
    path.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    schemas = tuple(map(json.dumps, read_schemas(path)))
    bodies = Workload("json", 3, schemas=schemas).requests(0)
    assert [json.loads(body["structured_outputs"]["json"]) for body in bodies] == [
        {"type": "null"},
        {"const": 1},
        {"type": "null"},
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{}\n{", ":2 is not JSON"),
        ("[1]", ":1 must hold a schema"),
        ("\n", "no schemas"),
    ],
)
def test_a_bad_file_of_schemas_is_named(tmp_path, capsys, text, message):
    (path := tmp_path / "schemas.jsonl").write_text(text)
    assert main(["bench", "no-model", "--workloads=json:1", f"--schemas={path}"]) == 2
    assert message in capsys.readouterr().err


def test_overlapping_kernels_count_once():
    assert covered_length([(5, 9), (0, 2), (1, 3), (6, 7)]) == 7


@pytest.mark.parametrize(
    "flags",
    [["-cc", '{"backend": "eager"}'], ["-cc.backend=eager"]],
    ids=["json", "dotted"],
)
def test_a_users_compilation_config_adds_to_tuned_stocks(flags):
    tuned = contenders(on_host=False)[1]
    args = engine_args([*tuned.flags, *with_dotted_compilation_config(flags)])
    config = args.compilation_config
    assert (config.backend, config.cudagraph_mode.name) == ("eager", "FULL")


def test_a_token_is_not_saved():
    assert without_secrets(["--hf-token", "a", "-tp", "2", "--hf_token=b"]) == [
        "-tp",
        "2",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--workloads", "greedy"], "Write NAME:N"),
        (["--workloads", "fast:3"], "greedy, chat, agent, json"),
        (["--workloads", "chat:3/grpc"], "completions-whole, chat"),
        (["--workloads", "chat:3@0"], "a rate must be over 0"),
        (["--workloads", "chat:3/generate@5"], "go over HTTP"),
        (["--workloads", "image:3/generate"], "images need chat"),
        (["--only", "latency"], "needs --suite"),
        (["--repeats", "0"], "at least 1"),
        (["--workloads=chat:1", "--schemas=file"], "needs a json workload"),
        (["--port=80"], "leave out --port"),
        (["--json", "/no/such/folder/results.json"], "folder that exists"),
    ],
)
def test_bad_options_fail_before_any_server_starts(capsys, options, message):
    assert main(["bench", "no-model", *options]) == 2
    assert message in capsys.readouterr().err
