"""A client assembles the unstreamed reply, however the tokens arrive.

Scripted engine outputs pass through vLLM's whole API server.
"""

import random

import pytest
from vllm.reasoning import ReasoningParserManager
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.tool_parsers import ToolParserManager

from tests.patches.formats import (
    ARGUMENTS,
    CONTENT,
    NEED_THEIR_MODEL,
    REASONING,
    REASONING_FORMATS,
    TOOL_FORMATS,
    markers_in,
)
from tests.support.clients import APIS, ask

pytestmark = pytest.mark.filterwarnings("ignore:max_tokens is deprecated")

PARSED_APIS = ["chat", "responses", "messages", "generate-derender"]
TAKE_AN_INTERVAL = [api for api in APIS if api not in ("responses", "messages")]
THINKING = dict(thinking=True, enable_thinking=True, reasoning_effort="high")


def both(tool, reasoning):
    text = REASONING_FORMATS[reasoning].replace(CONTENT, TOOL_FORMATS[tool])
    return tool, reasoning, text


def twice(tool):
    call = TOOL_FORMATS[tool].removeprefix(CONTENT)
    return tool, "", CONTENT + call + call


# Muse's calls are messages, whose framing only its reasoning parser reads.
CASES = [
    (name, name if name.startswith("muse") else "", text)
    for name, text in TOOL_FORMATS.items()
]
CASES += [(None, name, text) for name, text in REASONING_FORMATS.items()]
CASES += [
    both("deepseek_v31", "deepseek_r1"),
    both("hermes", "qwen3"),
    both("qwen3_coder", "deepseek_r1"),
    both("qwen3_coder", "qwen3"),
    twice("hermes"),
    twice("glm47"),
]


def arrive_at_random(rng, server, text, api):
    """Scripts the bursts, and returns the request's interval."""
    server.script(text, rng.choices([1, 2, 3, 5, 8, 32], k=4), rng.choice([1, 1, 3]))
    if api not in TAKE_AN_INTERVAL:
        return {}
    return dict(stream_interval=rng.choice([None, 1, 2, 3, 7]))


def near_misses(rng, text):
    """Stop strings that the text begins, and never completes."""
    starts = rng.sample(range(len(text)), 2)
    return ["ZZ", *(text[at : at + rng.randint(1, 20)] + "Z" for at in starts)]


def test_every_parser_has_a_format():
    tools = {*TOOL_FORMATS, *NEED_THEIR_MODEL["tool"]}
    assert tools == set(ToolParserManager.list_registered())
    reasoning = {*REASONING_FORMATS, *NEED_THEIR_MODEL["reasoning"]}
    assert reasoning == set(ReasoningParserManager.list_registered())


@pytest.mark.parametrize(
    ("tool", "reasoning", "text"), CASES, ids=[f"{t or ''}+{r}" for t, r, _ in CASES]
)
def test_a_stream_adds_up_to_the_unstreamed_reply(server, tool, reasoning, text):
    rng = random.Random(f"{tool} {reasoning}")
    server.restart(tool, reasoning, rng.choice([1, 1, 4]), **THINKING)

    for api in PARSED_APIS:
        server.script(text)
        whole = ask(server.post, api, False, bool(tool))
        if tool:
            assert whole.calls[-1] == ("sail", ARGUMENTS)
        elif reasoning != "minimax_m2_append_think":  # It leaves the markers in.
            assert (whole.reasoning, whole.content) == (REASONING, CONTENT)
        params = arrive_at_random(rng, server, text, api)
        params["stop"] = near_misses(rng, text) if rng.random() < 0.7 else []
        assert ask(server.post, api, True, bool(tool), **params) == whole, api

    api = rng.choice(PARSED_APIS)
    at = rng.randrange(1, len(CONTENT) - 2)
    params = dict(stop=[CONTENT[at:][:4]], tools=bool(tool))
    whole = ask(server.post, api, False, **params)
    params |= arrive_at_random(rng, server, text, api)
    assert ask(server.post, api, True, **params) == whole, api

    # A stream cannot take back half a call, so a cut anywhere has a weaker oracle.
    at = rng.randrange(len(text) - 3)
    params = rng.choice([dict(stop=[text[at:][:9]]), dict(max_tokens=at // 4 + 1)])
    params["tools"] = bool(tool)
    server.script(text)
    one_by_one = ask(server.post, "chat", True, **params)
    params |= arrive_at_random(rng, server, text, "chat")
    assert ask(server.post, "chat", True, **params) == one_by_one


@pytest.mark.parametrize("api", [api for api in APIS if api != "derender"])
@pytest.mark.parametrize("interval", [1, 3])
def test_plain_text_adds_up_with_its_ids_and_logprobs(server, api, interval):
    rng = random.Random(f"{api} {interval}")
    server.restart(interval=interval)
    for _ in range(8):
        text = "".join(rng.choices(["the ", "ü", "🌧", "end", "a", "aa"], k=25))
        stops = [[], ["ea", "never seen"], ["🌧the"], ["ende", "ü🌧"], ["aaaaü", " e"]]
        params = dict(stop=rng.choice(stops), max_tokens=rng.choice([30, 200]))
        if api in TAKE_AN_INTERVAL:
            params |= dict(
                include_stop_str_in_output=rng.random() < 0.3,
                min_tokens=rng.choice([0, 9]),
                n=rng.choice([1, 2]),
            )
        if api == "responses":
            params["logprobs"] = True
        params["tools"] = False
        server.script(text)
        whole = ask(server.post, api, False, **params)
        assert text.startswith(whole.content)
        params |= arrive_at_random(rng, server, text, api)
        assert ask(server.post, api, True, **params) == whole, params


@pytest.mark.parametrize("seed", range(10))
def test_each_token_comes_with_its_own_text(server, seed):
    """This is all that a parser sees, so it covers those that have no format here."""
    rng = random.Random(seed)
    text = "".join(rng.choices(["the ", "ü", "🌧", "<think>", "a"], k=20))
    server.restart()

    async def deltas(**params):
        sampling = SamplingParams(
            output_kind=RequestOutputKind.DELTA, max_tokens=200, **params
        )
        prompt = {"type": "token", "prompt_token_ids": [9]}
        outputs = server.llm.generate(prompt, sampling, "request")
        return [output.outputs[0] async for output in outputs]

    server.script(text)
    expected = [(d.token_ids[0], d.text) for d in server.run(deltas())]
    params = arrive_at_random(rng, server, text, "chat")
    found = server.run(deltas(stop=near_misses(rng, text), **params))
    assert all(d.text == "".join(d.token_texts) for d in found)
    assert [p for d in found for p in zip(d.token_ids, d.token_texts)] == expected


def test_tokens_are_held_only_while_they_may_begin_a_stop_string(server):
    server.restart()
    server.script("1234512")
    reply = ask(server.post, "completions", True, stop=["234Z", "a long one"])
    assert reply.chunks == [1, 4, 1, 2]  # 1, 2345, 1, and 2 with EOS


@pytest.mark.parametrize("api", ["chat", "generate-derender", "derender"])
@pytest.mark.parametrize("set_by", ["request", "server"])
def test_an_interval_loses_no_arguments(server, api, set_by):
    server.restart("deepseek_v31", interval=2 if set_by == "server" else 1)
    params = dict(stream_interval=2) if set_by == "request" else {}
    for padding in "", "!":  # The call ends at either place in a chunk.
        server.script(padding + TOOL_FORMATS["deepseek_v31"].removeprefix(CONTENT))
        reply = ask(server.post, api, True, **params)
        assert reply.calls == [("sail", ARGUMENTS)]
        # A parser on another server takes each chunk as one step.
        assert set(reply.chunks[1:-1]) == (set() if api == "derender" else {2})


def test_a_parsed_burst_leaves_as_one_chat_event(server):
    server.restart("hermes", "qwen3")
    server.script("<think>1</think>23456789", bursts=[4])
    reply = ask(server.post, "chat", True)
    assert (reply.reasoning, reply.content) == ("1", "23456789")
    assert (reply.chunks, reply.mixed_events) == ([4, 4, 4], 0)
    one_each = ask(server.post, "chat", True, stream_interval=1)
    assert (one_each, one_each.chunks) == (reply, [1] * 12)


@pytest.mark.parametrize("api", ["completions", "chat", "generate-text"])
def test_an_interval_of_1_sends_one_token_an_event(server, api):
    server.restart()
    server.script("0123456789", bursts=[4])
    params = dict(stream_interval=1, tools=False)
    assert ask(server.post, api, True, stop=["345Z"], **params).chunks == [1] * 11

    server.restart(interval=4)  # The server's interval is a floor.
    assert ask(server.post, api, True, **params).chunks == [4, 4, 3]


def test_a_burst_leaves_as_one_event_by_default(server):
    server.restart()
    server.script("0123456789", bursts=[4])
    assert ask(server.post, "completions", True).chunks == [4, 4, 3]


@pytest.mark.parametrize(
    "tool", ["apertus", "functiongemma", "hermes", "hunyuan_a13b", "phi4_mini_json"]
)
@pytest.mark.parametrize("text", ["<", " a < b, and b <", "<tool_calls>no call"])
def test_text_that_looks_like_a_marker_is_not_lost(server, tool, text):
    server.restart(tool)
    server.script(text, bursts=[3])
    assert ask(server.post, "chat", True).content == text


@pytest.mark.parametrize("reasoning", ["deepseek_r1", "kimi_k3", "qwen3", "step3"])
def test_a_stop_string_may_begin_at_or_inside_a_marker(server, reasoning):
    text = REASONING_FORMATS[reasoning]
    server.restart(None, reasoning, **THINKING)
    server.script(text, bursts=[3])
    for marker in markers_in(text):
        for stop in marker, marker[2:]:
            whole = ask(server.post, "chat", False, tools=False, stop=stop)
            assert ask(server.post, "chat", True, tools=False, stop=stop) == whole


@pytest.mark.parametrize("api", ["responses", "messages"])
@pytest.mark.parametrize(("tool", "events"), [("hermes", 5), ("granite4", 11)])
def test_a_plain_burst_leaves_as_one_event_in_every_api(server, api, tool, events):
    server.restart(tool)
    server.script("0123456789!", bursts=[1, 4, 4, 3])
    texts = []

    def post(path, body):
        texts.append(server.post(path, body))
        return texts[0]

    assert ask(post, api, True).content == "0123456789!"
    kind = "response.output_text.delta" if api == "responses" else "content_block_delta"
    assert texts[0].count(f"event: {kind}") == events  # The last burst is never plain.
