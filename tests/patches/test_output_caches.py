"""What the output processor remembers, copies or frees changes no output."""

import asyncio
import copy
import dataclasses
import json
import random
from unittest import mock

import pytest
from tokenizers import decoders
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.tokenizers.detokenizer_utils import convert_ids_list_to_tokens
from vllm.v1.engine import detokenizer
from vllm.v1.engine.output_processor import RequestOutputCollector
from vllm.v1.metrics.stats import RequestStateStats

from tests.support.clients import MESSAGES, events
from tests.support.models import make_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:max_tokens is deprecated")

PIECES = ["the ", "rain", "ü", "🌧", "\ufffd", '"\\\n', "<|image_pad|>", "<think>"]


def detokenize(tokenizer, prompt, bursts, params):
    """All that the detokenizer shows of each burst, and the steps of its stream."""
    request = mock.NonCallableMock(sampling_params=params, prompt_token_ids=prompt)
    state = detokenizer.FastIncrementalDetokenizer(tokenizer, request)
    step, steps, shown = state._protected_step, [], []
    state._protected_step = lambda token_id: steps.append(token_id) or step(token_id)
    for burst in bursts:
        is_last = burst is bursts[-1]
        stop = state.update(burst, stop_terminated=is_last)
        text = state.get_next_output_text(is_last or bool(stop), delta=True)
        shown.append((stop, text, [*state.token_ids], [*state._unsent_texts]))
        if stop:
            break
    return shown, len(steps)


def test_remembered_texts_are_those_of_the_decode_stream():
    rng = random.Random(0)
    tokenizer = make_tokenizer(markers=["<think>"])
    saved = 0
    for _ in range(300):
        ids = tokenizer.encode("".join(rng.choices(PIECES, k=25)))
        for _ in range(3):  # Broken characters, and ids beyond the vocabulary
            ids[rng.randrange(len(ids))] = rng.randrange(len(tokenizer) + 40)
        cuts = sorted(rng.sample(range(1, len(ids)), len(ids) // 3))
        prompt, *bursts = (ids[a:b] for a, b in zip([0, *cuts], [*cuts, None]))
        params = SamplingParams(
            output_kind=RequestOutputKind.DELTA,
            stop=rng.choice([[], [], ["n🌧", "e ü"], ["rainthe r"]]),
            min_tokens=rng.choice([0, 9]),
            include_stop_str_in_output=rng.random() < 0.3,
            skip_special_tokens=rng.random() < 0.5,
            spaces_between_special_tokens=rng.random() < 0.8,
        )
        fast, fewer = detokenize(tokenizer, prompt, bursts, params)
        with mock.patch.object(detokenizer, "_get_known_texts", return_value=None):
            slow, more = detokenize(tokenizer, prompt, bursts, params)
        assert fast == slow
        saved += more - fewer
    assert saved > 300


def test_nothing_is_remembered_where_neighbours_change_a_text():
    tokenizer = make_tokenizer()
    tokenizer.backend_tokenizer.decoder = decoders.WordPiece()
    ids = tokenizer.encode("ab.ab.ab.ab.")
    _, steps = detokenize(tokenizer, ids, [[i] for i in ids], SamplingParams())
    assert steps == len(ids) - 1


def test_a_token_in_logprobs_is_decoded_once():
    tokenizer = make_tokenizer()
    ids = tokenizer.encode("".join(PIECES) * 2)
    expected = [tokenizer.decode([token_id]) for token_id in ids]
    with mock.patch.object(tokenizer, "decode", wraps=tokenizer.decode) as decode:
        assert convert_ids_list_to_tokens(tokenizer, ids[:9]) == expected[:9]
        assert convert_ids_list_to_tokens(tokenizer, ids) == expected
    assert decode.call_count == len(set(ids))


@pytest.mark.parametrize("bursts", [[1], [2, 5]])
@pytest.mark.parametrize("interval", [None, 7])
def test_logprobs_still_complete_characters_once_freed(server, bursts, interval):
    server.restart()
    server.script("a🌧🌧ü終1234567 🌧", bursts)
    body = dict(model="model", messages=MESSAGES, logprobs=True, stop="終123456Z")

    def logprobs(**params):
        chunks = events(server.post, "/v1/chat/completions", body | params)
        found = [chunk["choices"][0]["logprobs"] for chunk in chunks]
        return [entry for each in found if each for entry in each["content"]]

    whole = logprobs(stream=False)
    assert [entry["token"] for entry in whole].count("🌧") == 3
    assert logprobs(stream=True, stream_interval=interval) == whole


def test_a_stream_keeps_few_logprobs(server):
    server.restart()
    server.script("0123456789" * 3)
    states = server.llm.output_processor.request_states.values()
    params = SamplingParams(output_kind=RequestOutputKind.DELTA, logprobs=0)

    async def kept():
        outputs = server.llm.generate({"prompt_token_ids": [9]}, params, "request")
        return [
            len(s.logprobs_processor.logprobs) async for _ in outputs for s in states
        ]

    assert max(server.run(kept())) == 4


def test_a_delta_has_tool_calls_only_if_there_are_some(server):
    server.restart("hermes")
    server.script('"\n<tool_call>{"name": "sail"')
    body = dict(model="model", messages=MESSAGES, stream=True, tool_choice="auto")
    body["tools"] = [{"type": "function", "function": {"name": "sail"}}]
    chunks = events(server.post, "/v1/chat/completions", body)
    _, quote, newline, call, _ = (chunk["choices"][0]["delta"] for chunk in chunks)
    assert (quote, newline) == ({"content": '"'}, {"content": "\n"})
    assert json.dumps(call["tool_calls"][0]["function"]) == '{"name": "sail"}'


def test_a_copy_of_a_request_s_stats_has_every_field():
    stats = RequestStateStats(*range(1, 1 + len(dataclasses.fields(RequestStateStats))))
    assert copy.copy(stats) == stats
    assert copy.copy(stats) is not stats


def test_a_cancelled_wait_loses_no_output():
    async def wait_twice():
        collector = RequestOutputCollector(RequestOutputKind.DELTA, "request")
        for output in "first", "second":
            waiting = asyncio.create_task(collector.get())
            await asyncio.sleep(0)
            if output == "first":
                waiting.cancel()
                waiting = collector.get()
            collector.put(output)
            assert await waiting == output
        assert collector.get_nowait() is None

    asyncio.run(wait_twice())
