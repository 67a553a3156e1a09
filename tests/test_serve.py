"""A real `vllm serve`, as clients see it."""

import json
import re
import time
import urllib.request

import jsonschema
import pytest
import torch
import transformers
from prometheus_client.parser import text_string_to_metric_families

from tests.support.clients import ask
from tests.support.engine import Job, count_samples
from tests.support.grammars import SCHEMAS
from tests.support.models import make_tokenizer
from tests.support.recital import save_reciter
from tests.support.serving import serve

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOUR_STEPS = {"VLLM_OVERLAY_STEPS": "4", "VLLM_MAX_NUM_BAD_WORDS": "6"}
SMALL = [
    "--max-model-len=128",
    "--kv-cache-memory-bytes=64M",
    "--gpu-memory-utilization=0.1",
]
PROMPT = [5, 6, 7, 8]
SAMPLING = dict(temperature=1.5, seed=11, max_tokens=22, ignore_eos=True)


def counts(server):
    return count_samples(text_string_to_metric_families(server.request("/metrics")))


def post(server, path, **body):
    return json.loads(server.request(path, body))


def events(server, path, **body):
    lines = server.request(path, body | {"stream": True}).splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def test_a_real_models_greedy_output_equals_transformers():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    flags = [*SMALL, "--max-num-seqs=1", "--dtype=float32"]
    with serve(SMOLLM, flags, FOUR_STEPS) as server:
        body = dict(
            messages=messages, temperature=0, max_tokens=40, return_token_ids=True
        )
        reply = post(server, "/v1/chat/completions", **body)
        found = counts(server)

    model = transformers.AutoModelForCausalLM.from_pretrained(
        SMOLLM, dtype=torch.float32
    )
    prompt = torch.tensor([reply["prompt_token_ids"]])
    expected = model.generate(prompt, max_new_tokens=40, do_sample=False)[
        0, prompt.shape[1] :
    ]
    assert reply["choices"][0]["token_ids"] == expected.tolist()
    assert reply["choices"][0]["message"]["content"] == tokenizer.decode(expected, True)
    steps = found["graph"] + sum(
        n for name, n in found.items() if name.startswith("stock:")
    )
    assert steps / found["turns"] > 3
    assert found["graph"] / steps > 0.9


@pytest.fixture(scope="module")
def server(models):
    flags = [
        *SMALL,
        "--max-num-seqs=4",
        "--enable-auto-tool-choice",
        "--tool-call-parser=pythonic",
    ]
    with serve(
        models("dense"), [*flags, "--fail-on-environ-validation"], FOUR_STEPS
    ) as running:
        yield running


def test_one_line_says_what_is_on(server):
    lines = [
        line
        for line in server.log.read_text().splitlines()
        if "vllm-overlay is" in line
    ]
    assert len(lines) == 1
    assert re.search(r"is on: .* 4 requests and \d+ tokens, 4 steps a turn\.", lines[0])


def test_completions_equal_stock_streaming_or_not(server, stock):
    text = stock.run([Job(PROMPT, SAMPLING)]).completions[0, 0].text
    params = SAMPLING | dict(
        n=2, logprobs=2, stop=[c for c in text[12:] if c.isalpha()][:1]
    )
    expected = stock.run([Job(PROMPT, params)]).completions
    total = sum(len(completion.token_ids) for completion in expected.values())
    before = counts(server)

    body = params | dict(prompt=PROMPT, return_token_ids=True)
    whole = post(server, "/v1/completions", **body)
    *chunks, last = events(
        server, "/v1/completions", **body, stream_options={"include_usage": True}
    )
    streamed = [choice for chunk in chunks for choice in chunk["choices"]]
    for choices in whole["choices"], streamed:
        for index in range(2):
            parts, wanted = (
                [c for c in choices if c["index"] == index],
                expected[0, index],
            )
            assert [t for part in parts for t in part["token_ids"]] == wanted.token_ids
            assert "".join(part["text"] for part in parts) == wanted.text
            assert (
                parts[-1]["finish_reason"],
                parts[-1]["stop_reason"],
            ) == wanted.finish
            assert sum(len(p["logprobs"]["token_logprobs"]) for p in parts) == len(
                wanted.token_ids
            )
    assert (
        whole["usage"]["completion_tokens"]
        == last["usage"]["completion_tokens"]
        == total
    )
    grown = counts(server) - before
    assert (grown["tokens"], grown["graph"] > 0) == (2 * total, True)


def test_parsers_lose_no_token_of_a_burst(server):
    words = dict(logit_bias=dict.fromkeys(range(300, 320), 50))  # Each is two letters.
    messages = [{"role": "user", "content": "hi"}]
    before = counts(server)
    chat = events(
        server,
        "/v1/chat/completions",
        **SAMPLING
        | words
        | dict(messages=messages, return_token_ids=True, logprobs=True),
    )
    choices = [event["choices"][0] for event in chat[1:]]
    sizes = {
        (len(c["token_ids"]), len(c["delta"]["content"]), len(c["logprobs"]["content"]))
        for c in choices
    }
    assert sum(len(c["token_ids"]) for c in choices) == SAMPLING["max_tokens"]
    assert sizes == {(n, 2 * n, n) for n, _, _ in sizes}
    assert max(sizes)[0] >= 4

    responses = events(
        server, "/v1/responses", input="hi", max_output_tokens=22, temperature=0
    )
    deltas = [
        event["delta"]
        for event in responses
        if event["type"] == "response.output_text.delta"
    ]
    final = responses[-1]["response"]
    assert "".join(deltas) == final["output"][0]["content"][0]["text"]
    # A front end that lags merges outputs, so their number varies from run to run.
    assert len(deltas) > 1
    assert (counts(server) - before)["graph"] > 2 * (counts(server) - before)["turns"]


def test_a_disconnect_frees_the_request(server):
    body = json.dumps(
        SAMPLING | dict(prompt=PROMPT, max_tokens=120, stream=True)
    ).encode()
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{server.url}/v1/completions", body, headers)
    with urllib.request.urlopen(request) as response:
        assert response.readline().startswith(b"data:")
    for _ in range(600):
        families = text_string_to_metric_families(server.request("/metrics"))
        gauges = {
            family.name: family.samples[0].value
            for family in families
            if family.samples
        }
        if (
            gauges["vllm:num_requests_running"]
            == gauges["vllm:kv_cache_usage_perc"]
            == 0
        ):
            return
        time.sleep(0.1)
    pytest.fail("the request still holds its blocks")


@pytest.mark.parametrize("stream", [False, True])
def test_a_forced_tool_call_keeps_to_its_schema_in_bursts(server, stream):
    function = {"name": "paint", "parameters": SCHEMAS[2]}
    body = dict(
        messages=[{"role": "user", "content": "go"}],
        tools=[{"type": "function", "function": function}],
        tool_choice={"type": "function", "function": {"name": "paint"}},
        # A random model would write whitespace for ever.
        logit_bias=dict.fromkeys(make_tokenizer().encode("\t \n\r  "), -100),
        temperature=0,
    )
    before = counts(server)
    if stream:
        chunks = events(server, "/v1/chat/completions", **body)
        parts = [chunk["choices"][0]["delta"] for chunk in chunks]
    else:
        parts = [post(server, "/v1/chat/completions", **body)["choices"][0]["message"]]
    calls = [call["function"] for part in parts for call in part.get("tool_calls", ())]
    arguments = json.loads("".join(call.get("arguments") or "" for call in calls))
    jsonschema.validate(arguments, SCHEMAS[2])
    found = counts(server) - before
    assert found["graph"] > 3 * found["turns"]


RECITAL = [
    *("<think>", "Need", " the", " chart", " first", "</think>", "Checking", "."),
    *("<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>", "sail", "<｜tool▁sep｜>"),
    *('{"', "port", '": "', "Oban", '", "', "days", '": ', "3", "}"),
    *("<｜tool▁call▁end｜>", "<｜tool▁calls▁end｜>"),
]


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    flags = [
        *SMALL,
        "--max-num-seqs=1",
        "--served-model-name=model",
        "--enable-scale-out",
        "--enable-auto-tool-choice",
        "--tool-call-parser=deepseek_v31",
        "--reasoning-parser=deepseek_r1",
    ]
    model = save_reciter(tmp_path_factory.mktemp("reciter"), RECITAL)
    with serve(model, flags, FOUR_STEPS) as running:
        yield running


def ask_in_bursts(server, api, stream, **params):
    before = counts(server)
    reply = ask(server.request, api, stream, temperature=0, max_tokens=40, **params)
    grown = counts(server) - before
    assert grown["graph"] > 2 * grown["turns"]
    reply.logprobs = len(reply.logprobs)  # Their values are rounded by batch.
    return reply


@pytest.mark.parametrize(
    ("api", "params"),
    [
        ("chat", dict(stream_interval=2)),
        ("chat", dict(stop=["ZZ"])),
        ("responses", dict(stop=["ZZ", "first</think>Z"])),
        ("messages", dict(stop=["ZZ", "3}Z"])),
        ("generate-derender", dict(stream_interval=3, stop=["ZZ"])),
    ],
)
def test_a_recited_reply_streams_whole_through_the_parsers(reciter, api, params):
    reply = ask_in_bursts(reciter, api, True, **params)
    assert (reply.reasoning, reply.content) == ("Need the chart first", "Checking.")
    assert reply.calls == [("sail", {"port": "Oban", "days": 3})]
    assert reply == ask_in_bursts(reciter, api, False, **params)


def test_an_interval_of_1_gets_one_token_an_event_from_bursts(reciter):
    assert max(ask_in_bursts(reciter, "completions", True).chunks) >= 4
    reply = ask_in_bursts(reciter, "completions", True, stream_interval=1)
    assert (reply.content, set(reply.chunks)) == ("".join(RECITAL), {1})
