"""The Rust front end gives the same reply from bursts as from single tokens."""

import random

import pytest

from tests.patches.formats import (
    ARGUMENTS,
    CONTENT,
    MARKERS,
    REASONING,
    REASONING_FORMATS,
    TOOL_FORMATS,
)
from tests.patches.test_streams import THINKING, both, near_misses, twice
from tests.rust.front_end import RustFrontEnd
from tests.support.clients import ask
from tests.support.models import make_tokenizer
from tests.support.rust import needs_rust

pytestmark = needs_rust

TOOLS = """deepseek_v3 deepseek_v31 deepseek_v32 deepseek_v4 deepseek_v41 glm45 glm47
granite4 hermes internlm kimi_k2 llama3_json llama4_json mimo minimax_m2 minimax_m3
mistral qwen3_coder qwen3_json qwen3_xml qwen4 seed_oss step5"""
REASONINGS = """deepseek_r1 deepseek_v3 deepseek_v4 deepseek_v41 glm45 glm47 kimi_k2
mimo minimax_m2 minimax_m3 mistral nemotron_v3 qwen3 qwen4 seed_oss step3 step3p5
step5"""
UNIFIED = "gemma4 hy_v3 hy_v4 inkling kimi_k3 muse musespark"  # Each parses both.

# These are stricter than the Python parsers of the same names.
CALLS = TOOL_FORMATS | {"glm45": TOOL_FORMATS["poolside_v1"]}
for name in "llama3_json", "llama4_json":
    CALLS[name] = CALLS[name].replace("arguments", "parameters")
THOUGHTS = REASONING_FORMATS | dict.fromkeys(
    ["minimax_m2", "step3"], REASONING_FORMATS["qwen3"]
)

CASES = [(name, "none", CALLS[name]) for name in TOOLS.split()]
CASES += [(None, name, THOUGHTS[name]) for name in REASONINGS.split()]
CASES += [
    (name, name, formats[name])
    for name in UNIFIED.split()
    for formats in (TOOL_FORMATS, REASONING_FORMATS)
]
CASES += [both("deepseek_v31", "deepseek_r1"), both("hermes", "qwen3")]
CASES += [(tool, "none", text) for tool, _, text in map(twice, ["hermes", "glm47"])]
BURSTS = [[2], [3], [5], [8], [32]]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    return RustFrontEnd(
        tmp_path_factory.mktemp("rust"),
        make_tokenizer(markers=[*MARKERS, "<|end_of_msg|>"]),
    )


def assert_bursts_change_nothing(server, rng, text, api, **params):
    """Single tokens are what stock sends it. Returns their reply, unstreamed."""
    for stream in True, False:
        server.script(text)
        expected = ask(server.post, api, stream, **params)
        uneven = rng.choices([1, 2, 3, 5, 8, 32], k=4)
        for bursts in [*BURSTS, uneven] if stream else [uneven]:
            server.script(text, bursts)
            assert ask(server.post, api, stream, **params) == expected, (bursts, params)
    return expected


@pytest.mark.parametrize(
    ("tool", "reasoning", "text"), CASES, ids=[f"{t or ''}+{r}" for t, r, _ in CASES]
)
def test_parsers(server, tool, reasoning, text):
    rng, has_call = random.Random(f"{tool} {reasoning}"), "sail" in text
    with server.running(tool, reasoning, **THINKING):
        for api in "chat", "responses", "messages":
            stops = rng.choice([[], near_misses(rng, text)])
            reply = assert_bursts_change_nothing(
                server, rng, text, api, tools=has_call, stop=stops
            )
            if has_call:
                assert reply.calls[-1] == ("sail", ARGUMENTS)
            else:
                assert (reply.reasoning, reply.content) == (REASONING, CONTENT)
        at = rng.randrange(len(text) - 3)
        for cut in dict(stop=[text[at:][:9]]), dict(max_tokens=at // 4 + 1):
            assert_bursts_change_nothing(
                server, rng, text, "chat", tools=has_call, **cut
            )


@pytest.mark.parametrize("wants_ids", [False, True])
def test_a_chat_event_mixes_fields_only_beside_token_ids(server, wants_ids):
    tool, reasoning, text = both("hermes", "qwen3")
    with server.running(tool, reasoning, **THINKING):
        server.script(text, [1000])
        params = dict(logprobs=False, return_token_ids=wants_ids)
        reply = ask(server.post, "chat", True, **params)
    assert (reply.reasoning, reply.content) == (REASONING, CONTENT)
    assert reply.mixed_events == wants_ids


@pytest.mark.parametrize("api", ["completions", "chat", "generate-text"])
def test_plain_text_with_its_ids_and_logprobs(server, api):
    rng = random.Random(api)
    stops = [[], ["ea", "never seen"], ["🌧the"], ["ende", "ü🌧"], ["aaaaü", " e"]]
    with server.running(None, "none"):
        for _ in range(8):
            text = "".join(rng.choices(["the ", "ü", "🌧", "end", "a", "aa"], k=25))
            reply = assert_bursts_change_nothing(
                server,
                rng,
                text,
                api,
                tools=False,
                stop=rng.choice(stops),
                max_tokens=rng.choice([30, 200]),
                include_stop_str_in_output=rng.random() < 0.3,
                min_tokens=rng.choice([0, 9]),
                n=rng.choice([1, 2]),
            )
            assert len(reply.token_ids) == len(reply.logprobs) > 0
