"""Every streaming parser assembles the same message, however many tokens come at once.

The tokens pass through vLLM's real output processor and chat stream processor.
"""

import asyncio
import functools
import inspect
import random
import re
import sys

import pytest
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.chat_completion.stream_processor import ChatStreamProcessor
from vllm.outputs import token_by_token
from vllm.parser.parser_manager import ParserManager
from vllm.reasoning import ReasoningParserManager
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.tool_parsers import ToolParserManager
from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest, FinishReason
from vllm.v1.engine.output_processor import OutputProcessor

from tests.support.models import make_tokenizer

ARGUMENTS = '{"city": "Zürich", "days": 3}'
CALL = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
DEEPSEEK_V31 = (
    "Checking.<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>"
    f"{ARGUMENTS}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
)
WELL_FORMED = {
    "deepseek_v31": DEEPSEEK_V31,
    "hermes": f"Checking.<tool_call>\n{CALL}\n</tool_call>",
    "llama3_json": CALL,
    "pythonic": '[weather(city="Zürich", days=3)]',
}
REQUEST = ChatCompletionRequest(
    messages=[],
    model="any",
    tools=[{"type": "function", "function": {"name": "weather", "parameters": {}}}],
    tool_choice="auto",
)
# Markers that some parsers put together at run time.
BUILT_MARKERS = [
    "<think>",
    "</think>",
    "<tool_calls>",
    "</tool_calls>",
    "[TOOL_CALLS]",
    "Ġ</",
    "</",
    "think",
]
# These need their model's own tokenizer, or another package. The last test here covers
# them: it shows that every parser's input is the same.
NEEDS_ITS_MODEL = {
    "beam",
    "cohere_command3",
    "cohere_command4",
    "hf",
    "openai",
    "response_template",
}
MARKER = re.compile(r"""["'](</?[^\s"'()\\*?{}<>]+>|\[/?[A-Z_]+\])["']""")


def stream(tokenizer, token_ids, chunk_size, lag=1, **params):
    """What the API server receives. A consumer that lags gets several deltas merged."""
    sampling = SamplingParams(
        output_kind=RequestOutputKind.DELTA,
        skip_special_tokens=False,
        max_tokens=999,
        **params,
    )
    request = EngineCoreRequest("r", [9], None, sampling, None, 0.0, None, None, None)
    request.external_req_id = "r"
    processor = OutputProcessor(tokenizer, collect_stats=False)
    processor.add_request(request, prompt=None)
    outputs = []
    for index, start in enumerate(range(0, len(token_ids), chunk_size)):
        is_last = start + chunk_size >= len(token_ids)
        delta = EngineCoreOutput(
            "r",
            token_ids[start : start + chunk_size],
            finish_reason=FinishReason.LENGTH if is_last else None,
        )
        for output in processor.process_outputs([delta]).request_outputs:
            if index % lag:
                outputs[-1].add(output, aggregate=True)
            else:
                outputs.append(output)
    return outputs


def recut(outputs):
    async def source():
        for output in outputs:
            yield output

    async def collect():
        return [output async for output in token_by_token(source())]

    return asyncio.run(collect())


def assemble(parser_cls, tokenizer, outputs):
    parser = parser_cls(tokenizer, REQUEST.tools)
    chat = ChatStreamProcessor(
        REQUEST, parser, enable_auto_tools=True, parser_cls=parser_cls
    )
    message = {"content": "", "reasoning": "", "calls": {}}
    for output in outputs:
        (piece,) = output.outputs
        delta, message["finish"] = chat.step(
            piece.text, piece.token_ids, piece.finish_reason, [9]
        )
        if delta is None:
            continue
        message["content"] += delta.content or ""
        message["reasoning"] += delta.reasoning or ""
        for call in delta.tool_calls:
            parts = message["calls"].setdefault(call.index, ["", ""])
            if call.function:
                parts[0] += call.function.name or ""
                parts[1] += call.function.arguments or ""
    return message


def parser_class(kind, name):
    return ParserManager.get_parser(
        **{f"{kind}_parser_name": name}, enable_auto_tools=True
    )


@functools.cache
def markers_in(module_name):
    source = inspect.getsource(sys.modules[module_name])
    return tuple(dict.fromkeys(MARKER.findall(source)))


def markers_of(parser_cls):
    """The marker strings in the source of a parser, its bases and its engine."""
    inner = parser_cls.tool_parser_cls or parser_cls.reasoning_parser_cls
    classes = [
        *inner.__mro__,
        *getattr(getattr(inner, "_parser_engine_cls", None), "__mro__", ()),
    ]
    modules = [cls.__module__ for cls in classes if cls.__module__.startswith("vllm.")]
    return list(
        dict.fromkeys(marker for module in modules for marker in markers_in(module))
    )


PARSERS = [("tool", name) for name in ToolParserManager.list_registered()]
PARSERS += [("reasoning", name) for name in ReasoningParserManager.list_registered()]


@pytest.mark.parametrize(("kind", "name"), PARSERS)
def test_same_message_at_1_to_32_tokens_a_chunk(kind, name):
    if name in NEEDS_ITS_MODEL:
        pytest.skip("needs its model's tokenizer or package")
    parser_cls = parser_class(kind, name)
    markers = markers_of(parser_cls)
    tokenizer = make_tokenizer(markers=[*markers, *BUILT_MARKERS])
    fillers = ["so ", "weather", CALL, "\n"]
    text = WELL_FORMED.get(name) or "Hm 🌧" + "".join(
        marker + fillers[i % 4]
        for i, marker in enumerate(markers[:6] or ["<think>", "</think>"])
    )
    token_ids = tokenizer.encode(text)
    expected = assemble(parser_cls, tokenizer, stream(tokenizer, token_ids, 1))
    if kind == "tool" and name in WELL_FORMED:
        assert expected["calls"][0][0] == "weather"
    for size in range(1, 33):
        assert (
            assemble(parser_cls, tokenizer, recut(stream(tokenizer, token_ids, size)))
            == expected
        )


def test_without_recutting_a_parser_loses_arguments():
    parser_cls = parser_class("tool", "deepseek_v31")
    tokenizer = make_tokenizer(markers=markers_of(parser_cls))
    token_ids = tokenizer.encode(DEEPSEEK_V31)
    calls = [
        assemble(parser_cls, tokenizer, stream(tokenizer, token_ids, size))["calls"]
        for size in range(1, 9)
    ]
    assert calls[0] == {0: ["weather", ARGUMENTS]}
    assert any(found != calls[0] for found in calls)


@pytest.mark.parametrize("seed", range(40))
def test_recut_deltas_are_those_of_one_token_at_a_time(seed):
    rng, tokenizer = random.Random(seed), _plain_tokenizer()
    text = "".join(rng.choices(["the ", "ü", "🌧", "end", "a"], k=30))
    params = dict(
        stop=rng.choice([[], ["ea", "never seen"], ["🌧the"], ["ende", "ü🌧"]]),
        include_stop_str_in_output=rng.random() < 0.5,
        min_tokens=rng.choice([0, 9]),
        detokenize=True,
    )

    def pieces(outputs):
        deltas = ((o.outputs[0], o.finished) for o in outputs)
        return [
            (d.text, list(d.token_ids), d.finish_reason, done) for d, done in deltas
        ]

    token_ids = tokenizer.encode(text)
    chunked = stream(
        tokenizer, token_ids, rng.randint(1, 32), rng.randint(1, 3), **params
    )
    assert pieces(recut(chunked)) == pieces(stream(tokenizer, token_ids, 1, **params))


_plain_tokenizer = functools.cache(make_tokenizer)
