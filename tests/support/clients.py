"""A client for each API, which reads a reply whole or assembles it from a stream.

Each takes `post(path, body)`, which returns the response's text. `ask` picks one.
"""

import contextlib
import json
from dataclasses import dataclass, field

MESSAGES = [{"role": "user", "content": "go"}]
SCHEMA = {
    "type": "object",
    "properties": {"port": {"type": "string"}, "days": {"type": "integer"}},
}
TOOL = {"name": "sail", "description": "Books a trip.", "parameters": SCHEMA}
CHAT = dict(
    messages=MESSAGES,
    tools=[{"type": "function", "function": TOOL}],
    tool_choice="auto",
)
USAGE = dict(stream_options={"include_usage": True})


@dataclass
class Reply:
    reasoning: str = ""
    content: str = ""
    calls: dict = field(default_factory=dict)  # index -> [name, arguments]
    finish: tuple = ()
    num_tokens: int = 0
    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    masks: list = field(default_factory=list)
    chunks: list = field(default_factory=list, compare=False)  # tokens in each
    mixed_events: int = field(default=0, compare=False)

    def add_call(self, index, name, arguments):
        call = self.calls.setdefault(index, ["", ""])
        call[0] += name or ""
        call[1] += arguments or ""

    def add_choice(self, choice):
        """A whole choice, or a chunk of one, in any of the OpenAI-like shapes."""
        message = choice.get("message") or choice.get("delta") or {}
        if "delta" in choice:  # Many clients read only the first that they find.
            fields = [message.get(n) for n in ("reasoning", "content", "tool_calls")]
            self.mixed_events += sum(map(bool, fields)) > 1
        self.reasoning += message.get("reasoning") or ""
        self.content += message.get("content") or choice.get("text") or ""
        for index, call in enumerate(message.get("tool_calls") or ()):
            function = call.get("function") or {}
            self.add_call(
                call.get("index", index),
                function.get("name"),
                function.get("arguments"),
            )
        if choice.get("finish_reason"):
            assert not self.finish
            self.finish = (choice["finish_reason"], choice.get("stop_reason"))
        if token_ids := choice.get("token_ids"):
            self.token_ids += token_ids
            self.chunks.append(len(token_ids))
        if logprobs := choice.get("logprobs"):
            self.logprobs += logprobs.get("token_logprobs") or [
                entry["logprob"] for entry in logprobs["content"]
            ]
        self.masks += choice.get("sampling_mask") or ()


def ask(post, api, stream, tools=True, **params):
    """`params` has the chat API's names. Complete arguments come back decoded."""

    def without_tools(path, body):
        return post(path, {k: v for k, v in body.items() if not k.startswith("tool")})

    body = dict(model="model", stream=stream, **params)
    reply = APIS[api](post if tools else without_tools, body)
    calls = reply.calls.values()
    for call in calls:
        with contextlib.suppress(ValueError):
            call[1] = json.loads(call[1])
    reply.calls = [tuple(call) for call in calls]
    return reply


def events(post, path, body):
    """A stream's events, or the whole response as the only one."""
    text = post(path, body)
    if not body["stream"]:
        return [json.loads(text)]
    lines = text.split("\n")
    found = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    assert not any(event.get("error") for event in found), text
    return found


def _from_choices(responses):
    """Reads the last choice, where there are several."""
    reply = Reply(num_tokens=responses[-1]["usage"]["completion_tokens"])
    choices = [choice for response in responses for choice in response["choices"]]
    last = max(choice["index"] for choice in choices)
    for choice in choices:
        if choice["index"] == last:
            reply.add_choice(choice)
    return reply


def _with_usage(body):
    return body | USAGE if body["stream"] else body


def completions(post, body):
    body = dict(prompt="go\n", max_tokens=None, logprobs=0) | _with_usage(body)
    body["return_token_ids"] = True
    return _from_choices(events(post, "/v1/completions", body))


def chat(post, body):
    body = CHAT | dict(logprobs=True, return_token_ids=True) | _with_usage(body)
    return _from_choices(events(post, "/v1/chat/completions", body))


def _rendered(post, body, output_mode):
    body = CHAT | dict(logprobs=True) | _with_usage(body)
    request = json.loads(post("/v1/chat/completions/render", body))
    return request | {"output_mode": output_mode}


def generate(output_mode):
    def client(post, body):
        request = _rendered(post, body, output_mode)
        return _from_choices(events(post, "/inference/v1/generate", request))

    return client


def derender(post, body):
    """Tokens from `/inference/v1/generate`, parsed as a second server would."""
    request = _rendered(post, body, "tokens")
    context = dict(
        model="model",
        stream=body["stream"],
        chat_request=CHAT | body,
        prompt_token_ids=request["token_ids"],
    )
    state, responses = None, []
    for event in events(post, "/inference/v1/generate", request):
        if body["stream"]:
            given = dict(generate_chunk=event, stream_state=state)
        else:
            given = dict(generate_response=event)
        response = json.loads(post("/v1/chat/completions/derender", context | given))
        state = response.get("stream_state")
        responses.append(response.get("chunk", response))
    return _from_choices(responses)


def responses(post, body):
    body["max_output_tokens"] = body.pop("max_tokens", None)
    tools = [{"type": "function", "strict": False, **TOOL}]
    body = dict(input=MESSAGES, tools=tools) | body
    if body.pop("logprobs", False):
        body["include"] = ["message.output_text.logprobs"]
    *deltas, last = events(post, "/v1/responses", body)
    final = last.get("response", last)
    reply = Reply(finish=(final["status"],), num_tokens=final["usage"]["output_tokens"])
    for index, item in enumerate([] if deltas else final["output"]):
        parts = item.get("content") or ()
        text = "".join(part["text"] for part in parts)
        for part in parts:
            reply.logprobs += [entry["logprob"] for entry in part.get("logprobs") or ()]
        reply.reasoning += text * (item["type"] == "reasoning")
        reply.content += text * (item["type"] == "message")
        if item["type"] == "function_call":
            reply.add_call(index, item["name"], item["arguments"])
    for event in deltas:
        match event:
            case {"type": "response.reasoning_text.delta"}:
                reply.reasoning += event["delta"]
            case {"type": "response.output_text.delta"}:
                reply.content += event["delta"]
                reply.logprobs += [entry["logprob"] for entry in event["logprobs"]]
            case {"type": "response.function_call_arguments.delta"}:
                reply.add_call(event["output_index"], None, event["delta"])
            case {"type": "response.output_item.added", "item": {"name": name}}:
                reply.add_call(event["output_index"], name, None)
    return reply


def messages(post, body):
    body["stop_sequences"] = body.pop("stop", None)
    tools = [{"name": TOOL["name"], "input_schema": SCHEMA}]
    body = dict(messages=MESSAGES, tools=tools, max_tokens=500) | body
    reply = Reply()
    for event in events(post, "/v1/messages", body):
        part = event.get("content_block") or event.get("delta") or event
        blocks = enumerate(event.get("content") or [part], event.get("index", 0))
        for index, block in blocks:
            reply.reasoning += block.get("thinking", "")
            reply.content += block.get("text", "")
            if "name" in block:
                whole = None if body["stream"] else json.dumps(block["input"])
                reply.add_call(index, block["name"], whole)
            if "partial_json" in block:
                reply.add_call(index, None, block["partial_json"])
        if "usage" in event:
            reply.finish = (part["stop_reason"], part.get("stop_sequence"))
            reply.num_tokens = event["usage"]["output_tokens"]
    return reply


APIS = {
    "completions": completions,
    "chat": chat,
    "responses": responses,
    "messages": messages,
    "generate-tokens": generate("tokens"),
    "generate-text": generate("text"),
    "generate-derender": generate("derender"),
    "derender": derender,
}
