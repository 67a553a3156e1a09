"""`vllm serve` on vLLM's real CUDA path, under `strict`."""

import json
import re

import jsonschema
import pytest

from tests.null_gpu.build import environment
from tests.support.drafters import write_eagle_head
from tests.support.grammars import SCHEMAS
from tests.support.models import make_tokenizer
from tests.support.serving import serve
from vllm_overlay.verify.traffic import read_counts

FLAGS = [
    "--max-model-len=128",
    "--max-num-seqs=8",
    "--max-num-batched-tokens=48",
    "--kv-cache-memory-bytes=8M",
    "--gpu-memory-utilization=0.05",
]
slow = pytest.mark.release


@pytest.fixture(
    scope="module",
    params=[
        "h100",
        pytest.param("h100-eagle3", marks=slow),
        pytest.param("h100-fp8-kv", marks=slow),
        pytest.param("a100", marks=pytest.mark.extended),
    ],
)
def deployment(request):
    return request.param


@pytest.fixture(scope="module")
def server(models, deployment):
    flags = FLAGS + ["--kv-cache-dtype=fp8"] * ("fp8" in deployment)
    if "eagle3" in deployment:
        drafts = {"method": "eagle3", "num_speculative_tokens": 3}
        drafts["model"] = write_eagle_head(models("dense"))
        drafts["draft_load_config"] = {"load_format": "dummy"}
        flags.append(f"--speculative-config={json.dumps(drafts)}")
    env = environment(deployment[:4]) | {"VLLM_OVERLAY_STEPS": "4"}
    with serve(models("dense"), flags, env) as running:
        yield running


def chat(server, deployment, **body):
    before = read_counts(server)
    body["messages"] = [{"role": "user", "content": "the tide is in"}]
    reply = json.loads(server.request("/v1/chat/completions", body))
    counts = read_counts(server) - before
    assert counts["graph"] > 2 * counts["vllm_overlay_turns_total"] > 0
    assert counts["stock"] == 0
    assert (counts["vllm:spec_decode_num_drafts_total"] > 0) == ("eagle3" in deployment)
    return reply


def test_it_runs_the_cards_own_backend(server, deployment):
    log = server.log.read_text()
    version = {"a100": 2, "h100-fp8-kv": 4}.get(deployment, 3)
    assert re.search(f"FlashAttention version {version}", log)
    assert "vllm-overlay is on" in log


def test_the_gauge_is_there_before_any_request(server):
    [gauge] = [s for s in server.samples() if s.name == "vllm_overlay_bursts_on"]
    assert (gauge.labels["reason"], gauge.value) == ("", 1)


@pytest.mark.parametrize(
    "sampling",
    [{"temperature": 0}, {"top_p": 0.9, "presence_penalty": 1, "logprobs": True}],
    ids=["greedy", "sampled"],
)
def test_chat_comes_from_bursts(server, deployment, sampling):
    reply = chat(server, deployment, max_tokens=24, ignore_eos=True, **sampling)
    assert reply["usage"]["completion_tokens"] == 24


def test_a_json_schema_holds_in_bursts(server, deployment):
    reply = chat(
        server,
        deployment,
        structured_outputs={"json": SCHEMAS[2]},
        # A random model would write whitespace for ever.
        logit_bias=dict.fromkeys(make_tokenizer().encode("\t \n\r  "), -100),
    )
    answer = json.loads(reply["choices"][0]["message"]["content"])
    jsonschema.validate(answer, SCHEMAS[2])
