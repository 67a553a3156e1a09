"""What the front end's cost is measured on."""

from dataclasses import dataclass, field
from pathlib import Path

from tests.support.clients import CHAT, MESSAGES, SCHEMA, TOOL

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
NUM_REQUESTS = NUM_TOKENS = 256
PROMPT_IDS = list(range(400, 432))

_WORDS = (Path(__file__).parents[2] / "LICENSE").read_text().replace('"', "").split()
PROSE = " ".join(_WORDS[100:500]).replace(". ", " — 終 🌧. ")
THOUGHT = f"<think>{PROSE[:700]}</think>{PROSE}"
CALL = (
    f'{PROSE[:300]}<tool_call>\n{{"name": "sail", "arguments": '
    f'{{"port": "{PROSE[:600]}"}}}}\n</tool_call>'
)
XML_CALL = (
    f"<tool_call>\n<function=sail>\n<parameter=port>\n{PROSE[:850]}\n</parameter>\n"
    "</function>\n</tool_call>"
)


@dataclass
class Workload:
    path: str | None  # None is `LLM.generate`.
    body: dict
    text: str = PROSE
    parsers: dict = field(default_factory=lambda: dict(tool_parser="hermes"))


def _chat(text=PROSE, **body):
    body = dict(messages=MESSAGES, max_tokens=NUM_TOKENS) | body
    return Workload("/v1/chat/completions", body, text)


def _parsed(workload, **parsers):
    workload.parsers |= parsers
    return workload


_COMPLETION = dict(prompt=PROMPT_IDS, max_tokens=NUM_TOKENS)
_RESPONSE = dict(input=MESSAGES, max_output_tokens=NUM_TOKENS)
_RESPONSE["tools"] = [{"type": "function", "strict": False, **TOOL}]
_MESSAGE = dict(messages=MESSAGES, max_tokens=NUM_TOKENS)
_MESSAGE["tools"] = [{"name": TOOL["name"], "input_schema": SCHEMA}]

WORKLOADS = {
    "completions": Workload("/v1/completions", _COMPLETION),
    "chat": _chat(),
    "chat-tools": _chat(**CHAT),
    "chat-call": _chat(CALL, **CHAT),
    "chat-qwen3_coder": _parsed(_chat(XML_CALL, **CHAT), tool_parser="qwen3_coder"),
    "chat-qwen3": _parsed(_chat(THOUGHT), reasoning_parser="qwen3"),
    "chat-deepseek_r1": _parsed(_chat(THOUGHT), reasoning_parser="deepseek_r1"),
    "responses": Workload("/v1/responses", _RESPONSE),
    "messages": Workload("/v1/messages", _MESSAGE),
    "completions-logprobs": Workload("/v1/completions", _COMPLETION | {"logprobs": 5}),
    "chat-logprobs": _chat(logprobs=True, top_logprobs=5),
    "generate": Workload(None, dict(max_tokens=NUM_TOKENS)),
}
