import json
import re
from xml.etree import ElementTree

import pytest
import transformers as hf

from tests.conftest import HAS_GPU
from vllm_overlay.bench.deployments import DEPLOYMENTS
from vllm_overlay.bench.models import write_model
from vllm_overlay.bench.summary import draw_chart, print_summary
from vllm_overlay.cli import main

SERVERS = ["stock", "tuned", "overlay"]


@pytest.mark.release
@pytest.mark.skipif(HAS_GPU, reason="scripts/gpu-check.sh runs the suite")
@pytest.mark.usefixtures("forked_servers")
def test_parts_add_up_in_one_folder(tmp_path, capsys):
    def run(part, *flags):
        small = ["--kv-cache-memory-bytes", "64M", "--gpu-memory-utilization", "0.1"]
        small += ["--max-model-len", "128", "--max-num-seqs", "8", *flags]
        return main(["bench", f"--suite={tmp_path}", "--only", part, *small])

    assert run("llama3-8b-eagle3/stock") == 0
    assert "overlay" not in capsys.readouterr().out.replace("vllm-overlay", "")
    assert run("llama3-8b-eagle3", "--seed=1") == 2
    assert "is for other flags" in capsys.readouterr().err
    assert run("llama3-8b-eagle3") == 0
    assert "stock: starting" not in capsys.readouterr().err
    [results] = json.loads((tmp_path / "suite.json").read_text())[
        "deployments"
    ].values()
    counts = results["servers"]["overlay"]["workloads"]["greedy:8"]["counts"]
    assert 0 < counts["launches"] <= 6 * counts["steps"]
    assert "llama3-8b-eagle3 greedy:8" in (tmp_path / "suite.svg").read_text()


def made_up_suite(overlay_seconds):
    """Format 1. Stock takes 12 s for each workload, and tuned stock 8 s."""

    def server(roles, seconds):
        run = dict(tokens=1000, first_token_ms=20, gap_ms=2, gap_p99_ms=60 / seconds)
        runs = [run | {"seconds": seconds, "client_load": 0.1}]
        row = {"runs": runs, "gpu_seconds_per_token": 0.004}
        rows = dict.fromkeys(roles, row)
        return {"startup_seconds": 90, "kv_blocks": 100, "workloads": rows}

    deployments = {}
    for name, deployment in DEPLOYMENTS.items():
        roles = {str(workload): role for workload, role in deployment.roles().items()}
        times = zip(SERVERS, (12, 8, overlay_seconds))
        deployments[name] = {
            "model": name,
            "device": "<H100>",
            "versions": {"vllm": "0.36.0"},
            "roles": roles,
            "servers": {key: server(roles, seconds) for key, seconds in times},
        }
    return {"format": 1, "deployments": deployments}


def test_each_target_is_met_missed_or_not_measured(capsys):
    def summary(suite):
        print_summary(suite)
        return re.sub(" +", " ", capsys.readouterr().out)

    output = summary(suite := made_up_suite(4.5))
    for line in [
        "mean, over stock at least 2.5 2.667 met",
        "mean, over tuned stock at least 2 1.778 MISSED",
        "GPU is busy at least 0.9 0.889 MISSED",
        "stock or 25 ms at most 1 0.533 met",
    ]:
        assert line in output
    del suite["deployments"]["llama3-8b"]["servers"]["overlay"]
    assert "suite: geometric mean, over stock at least 2.5 not" in summary(suite)
    assert "hybrid: geometric mean, over stock at least 2.5 2.667 met" in summary(suite)


def test_the_overlay_under_rust_has_a_mean_of_its_own(capsys):
    suite, faster = made_up_suite(4), made_up_suite(2)
    servers = suite["deployments"]["tools"]["servers"]
    servers["overlay-rust"] = faster["deployments"]["tools"]["servers"]["overlay"]
    servers["overlay-rust"]["front_end"] = "Python"
    print_summary(suite)
    output = re.sub(" +", " ", capsys.readouterr().out)
    assert "overlay-rust 500 6.00x 4.00x" in output
    assert output.count("vLLM chose its Python front end") == 1
    for role, figure in ("tools", "4.000 met"), ("suite", "not measured"):
        target = f"{role}: geometric mean, with Rust over tuned stock at least 2"
        assert f"{target} {figure}" in output


def test_a_run_that_ended_early_shows_what_it_measured(capsys):
    suite = made_up_suite(4)
    for results in suite["deployments"].values():
        for server in results["servers"].values():
            for row in server["workloads"].values():
                row.pop("gpu_seconds_per_token", None)
                row["steps"] = {"graph": 3, "num_tokens": 1}
    del suite["deployments"]["llama3-8b"]["servers"]["overlay"]["workloads"]["json:256"]
    print_summary(suite)
    output = re.sub(" +", " ", capsys.readouterr().out)
    assert "GPU is busy at least 0.9 not measured" in output
    assert "mean, over stock at least 2.5 not measured" in output
    assert "guard rows, over stock at least 0.98 3.000 met" in output
    assert "75.0%" in output
    assert "chat:32: steps on vLLM's own path: 1 for num_tokens." in output


def test_the_chart_has_every_server_and_row(tmp_path):
    draw_chart(made_up_suite(4), tmp_path / "chart.svg")
    texts = list(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())
    assert {*SERVERS, "qwen3-1.7b-eagle3 json:64", "3", "1.5"} <= set(texts)
    assert "Tokens per second over stock's, on <H100>" in texts


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("qwen3-0.6b", 0.6),
        ("qwen3-1.7b", 1.7),
        ("llama3-8b", 8),
        ("qwen3.5-0.8b", 0.8),  # without its vision tower
        ("qwen3-30b-a3b", 30.5),
    ],
)
def test_a_shape_has_its_models_size(tmp_path, monkeypatch, name, billions):
    import torch

    monkeypatch.setenv("VLLM_OVERLAY_DEVICE", "auto")
    folder, _ = write_model(name, tmp_path)
    config = hf.AutoConfig.from_pretrained(folder).get_text_config()
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(config)
    assert round(model.num_parameters() / 1e9, 1) == billions
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    assert (len(tokenizer), len(tokenizer.encode("a b c"))) == (config.vocab_size, 3)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("{", [], "is not JSON"),
        ('{"mine": 1}', [], "does not hold a suite"),
        ('{"format": 2, "deployments": {}}', [], "from a newer"),
        ("", ["--only=latency/fast"], "is not a part"),
        ("", ["--workloads=chat:1"], "has its own workloads"),
    ],
)
def test_bad_input_is_named_and_nothing_is_lost(
    tmp_path, capsys, text, options, message
):
    (tmp_path / "suite.json").write_text(text)
    assert main(["bench", "--suite", str(tmp_path), *options]) == 2
    assert message in capsys.readouterr().err
    assert (tmp_path / "suite.json").read_text() == text
