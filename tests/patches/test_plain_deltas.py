"""A parser that takes a burst in one call sends the bytes that it would have sent."""

import json
import random
import re
from unittest import mock

import pytest
from prometheus_client import REGISTRY
from vllm.parser import DelegatingParser
from vllm.parser.metrics import init_parser_metrics
from vllm.reasoning.deepseek_r1_reasoning_parser import DeepSeekR1ReasoningParser
from vllm.tool_parsers.utils import partial_tag_overlap

from tests.patches.formats import CONTENT, REASONING, TOOL_FORMATS, markers_in
from tests.patches.test_streams import CASES, THINKING
from tests.support.clients import CHAT, USAGE

RANDOM = re.compile(r'"(id|created)":("[^"]*"|\d+)')
pytestmark = pytest.mark.filterwarnings("ignore:max_tokens is deprecated")

PIECES = ["the rain ", "is due", "ü", "🌧", " ", "\n\n", '"', "\\", "\x00", "\u2028"]
NEAR_MISSES = ["<", "</", "<tool", "</tool_", ">", "{", "}", "[", "<|image_pad|>"]
IN_CI = {"hermes+", "hermes+qwen3", "qwen3_coder+qwen3", "+deepseek_r1", "glm47+"}


def prose(rng, *more):
    return "".join(rng.choices(PIECES * 3 + NEAR_MISSES + [*more], k=30))


def calls_saved(server, rng, text, bursts=None, **body):
    """Streams `text` both ways, compares them, and counts the calls to the parser."""
    server.script(text, bursts or rng.choices([1, 2, 3, 5, 8], k=5))
    body = dict(model="model", stream=True, **USAGE) | CHAT | body
    body["include_reasoning"] = rng.random() < 0.8
    body["stop"] = rng.choice([[], ["due!", "\n\n\n\n\n"]])
    spy = dict(autospec=True, side_effect=DelegatingParser.parse_delta)

    def stream():
        with mock.patch.object(DelegatingParser, "parse_delta", **spy) as parse:
            reply = server.post("/v1/chat/completions", body)
        return RANDOM.sub("", reply), parse.call_count

    fast, fewer = stream()
    with mock.patch.object(DelegatingParser, "is_plain_delta", return_value=False):
        slow, more = stream()
    assert fast == slow, (text, body)
    return more - fewer


def cases():
    for tool, reasoning, text in CASES:
        name = f"{tool or ''}+{reasoning}"
        marks = () if name in IN_CI else pytest.mark.extended
        yield pytest.param(tool, reasoning, text, name in IN_CI, id=name, marks=marks)


@pytest.mark.parametrize(("tool", "reasoning", "text", "is_fast"), list(cases()))
def test_every_parser_sends_the_same_bytes(server, tool, reasoning, text, is_fast):
    rng = random.Random(f"{tool} {reasoning}")
    server.restart(tool, reasoning, **THINKING)
    saved = 0
    for choice, strays in ("auto", []), ("none", []), ("auto", markers_in(text)):
        longer = text.replace(CONTENT, prose(rng, *strays))
        longer = longer.replace(REASONING, prose(rng, *strays))
        longer = longer.replace("Tórshavn", json.dumps(prose(rng))[1:-1])
        choice = choice if tool else "none"
        saved += calls_saved(server, rng, longer, tool_choice=choice)
    assert saved > 0 or not is_fast


@pytest.mark.parametrize("tool", ["qwen3_coder", "glm47", "deepseek_v4", "minimax_m2"])
@pytest.mark.parametrize("rounds", [1, pytest.param(30, marks=pytest.mark.extended)])
def test_a_long_argument_is_parsed_in_bursts(server, tool, rounds):
    rng = random.Random(tool)
    server.restart(tool, thinking=False, enable_thinking=False)
    call = TOOL_FORMATS[tool].removeprefix(CONTENT)
    for _ in range(rounds):
        value = "0123456789" * 5 + prose(rng, *markers_in(call), "</parameter>")
        assert calls_saved(server, rng, call.replace("Tórshavn", value), [5]) > 20


@pytest.mark.parametrize("rounds", [15, pytest.param(200, marks=pytest.mark.extended)])
def test_hermes_sends_the_same_bytes_for_broken_calls(server, rounds):
    rng = random.Random(rounds)
    server.restart("hermes")
    opening = '<tool_call>{"name": "sail", "arguments": '
    parts = [opening, opening + '{"port": "', '"}}', "}", "</tool_call>", "<tool_call>"]
    parts += ['{"arguments": {"days": 3}, "name": "sail"}', "12345678"]
    saved = sum(calls_saved(server, rng, prose(rng, *parts)) for _ in range(rounds))
    assert saved > 10 * rounds


def test_a_subclass_that_parses_in_its_own_way_gets_single_tokens(server):
    class Renamed(DeepSeekR1ReasoningParser):
        end_token = "</seed:think>"

    class Plugin(Renamed):
        def extract_reasoning_streaming(self, *args):
            raise NotImplementedError

    assert Renamed(server.tokenizer).is_plain_delta(["a", "b"], [70, 71])
    assert not Plugin(server.tokenizer).is_plain_delta(["a", "b"], [70, 71])


def test_the_counter_counts_each_call_to_a_tool_parser(server):
    server.restart("hermes")
    init_parser_metrics(model_name="counted")
    server.script("0123456789!", bursts=[1, 4, 4, 3])
    server.post("/v1/chat/completions", dict(model="model", stream=True, **CHAT))
    labels = dict(mode="streaming", outcome="no_tool_call", model_name="counted")
    name = "vllm:tool_call_parser_invocations_total"
    for kind, count in ("chat_completions", 6), ("responses", 0):
        assert REGISTRY.get_sample_value(name, labels | {"request_type": kind}) == count


def test_the_longest_start_of_a_tag_is_found():
    rng = random.Random(0)
    for _ in range(2000):
        text, tag = ("".join(rng.choices("<ü>", k=rng.randrange(7))) for _ in "12")
        sizes = [size for size in range(len(tag)) if text.endswith(tag[:size])]
        assert partial_tag_overlap(text, tag) == max(sizes, default=0)


def test_a_plain_burst_is_one_event_on_v1_responses(server):
    server.restart("hermes")
    server.script("0123456789" * 2, bursts=[4])
    reply = server.post("/v1/responses", dict(model="model", input="hi", stream=True))
    deltas = re.findall(r'"delta":\s*"(\d+)"', reply)
    assert "".join(deltas) == "0123456789" * 2
    assert deltas[-4:] == ["4567", "8901", "2345", "6789"]
