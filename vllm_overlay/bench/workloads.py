"""The requests that a workload sends. `name:N` keeps N of them in flight."""

import base64
import io
import itertools
import math
import random
import re
import string
from typing import Any, NamedTuple

from vllm_overlay.errors import OverlayError

Body = dict[str, Any]

TOKEN_IDS = range(16, 512)  # Ordinary tokens in any vocabulary.
_RECORD_FIELDS = {
    "id": {"type": "integer"},
    # Random weights would never close a string that had no limit.
    "name": {"type": "string", "maxLength": 16},
    "email": {"type": "string", "maxLength": 24},
    "score": {"type": "number"},
    "active": {"type": "boolean"},
}
_RECORDS = {
    "type": "array",
    "minItems": 16,  # So that the length limit ends every request.
    "items": {
        "type": "object",
        "properties": _RECORD_FIELDS,
        "required": list(_RECORD_FIELDS),
        "additionalProperties": False,
    },
}


class Shape(NamedTuple):
    prompt_tokens: tuple[int, int]  # least and most
    output_tokens: tuple[int, int]
    sampling: Body
    rounds: int = 1  # requests for each one in flight
    shared_tokens: int = 0
    only_the_first: Body | None = None  # more sampling, for one request
    image_side: int = 0  # in pixels


def _plain(**sampling: Any) -> Shape:
    return Shape((32, 32), (256, 256), {"temperature": 0} | sampling)


SHAPES = {
    "greedy": _plain(),
    "chat": Shape((64, 512), (32, 192), {"temperature": 0.7, "top_p": 0.9}, rounds=3),
    "agent": Shape((2, 48), (16, 64), {"temperature": 0}, rounds=6, shared_tokens=1024),
    "json": Shape(
        (32, 32),
        (160, 160),
        {
            "temperature": 0.7,
            "structured_outputs": {"json": _RECORDS},
            "ignore_eos": False,
        },
    ),
    "image": Shape((16, 16), (64, 256), {"temperature": 0}, rounds=3, image_side=448),
    "logprobs": _plain(logprobs=5),
    "penalties": _plain(presence_penalty=0.5, repetition_penalty=1.2),
    "choices": _plain(n=4, temperature=1),
    "long": Shape((7900, 7900), (256, 256), {"temperature": 0}),
    "odd": _plain()._replace(only_the_first={"logprobs": 1, "logprob_token_ids": [16]}),
}
GPU_WORKLOADS = "greedy:1,greedy:64,greedy:256,chat:32,agent:32,json:64,json:256"
INTERFACES = "completions", "completions-whole", "chat", "chat-whole", "generate"
_SYNTAX = re.compile(r"(\w+):(\d+)(?:/([\w-]+))?(?:@(\d+(?:\.\d+)?%?))?", re.ASCII)


class Workload(NamedTuple):
    name: str
    concurrency: int
    interface: str = INTERFACES[0]
    rate: str | None = None  # requests a second, or a percentage of what stock serves
    schemas: tuple[str, ...] = ()  # as JSON, in place of the built-in one

    def __str__(self) -> str:
        interface = f"/{self.interface}" * (self.interface != INTERFACES[0])
        rate = f"@{self.rate}" if self.rate else ""
        return f"{self.name}:{self.concurrency}{interface}{rate}"

    @property
    def has_grammar(self) -> bool:
        return "structured_outputs" in SHAPES[self.name].sampling

    @property
    def is_offline(self) -> bool:
        return self.interface == "generate"

    @property
    def num_rows(self) -> int:
        return self.concurrency * SHAPES[self.name].sampling.get("n", 1)

    def count_blocks(self, block_size: int, spare_per_row: int) -> int:
        """The KV blocks with which no request waits, or is preempted."""
        shape = SHAPES[self.name]
        own = math.ceil((shape.prompt_tokens[1] + shape.output_tokens[1]) / block_size)
        shared = math.ceil(shape.shared_tokens / block_size)
        return shared + self.num_rows * (own + spare_per_row)

    @classmethod
    def parse(cls, text: str) -> "Workload":
        match = _SYNTAX.fullmatch(text.strip())
        name, count, interface, rate = match.groups() if match else ("", 0, "", "")
        has_images = name in SHAPES and SHAPES[name].image_side
        interface = interface or ("chat" if has_images else INTERFACES[0])
        workload = cls(name, int(count), interface, rate)
        if name not in SHAPES or workload.interface not in INTERFACES or not int(count):
            raise OverlayError(
                f"{text!r} is not a workload. Write NAME:N[/INTERFACE][@RATE], such as "
                f"greedy:64, where NAME is one of {', '.join(SHAPES)}, N is at least "
                f"1, and INTERFACE is one of {', '.join(INTERFACES)}."
            )
        if rate and (workload.is_offline or not float(rate.rstrip("%"))):
            raise OverlayError(f"In {text!r}, a rate must be over 0, and go over HTTP.")
        if has_images and not interface.startswith("chat"):
            raise OverlayError(f"In {text!r}, images need chat or chat-whole.")
        return workload

    def requests(self, seed: int, max_tokens: int | None = None) -> list[Body]:
        """Each seed has its own prompts, so only a shared prefix hits the cache."""
        shape, rng = SHAPES[self.name], random.Random(f"{self} {seed}")
        shared = random.Random(0).choices(TOKEN_IDS, k=shape.shared_tokens)
        bodies: list[Body] = []
        for index in range(shape.rounds * self.concurrency):
            prompt = rng.choices(TOKEN_IDS, k=rng.randint(*shape.prompt_tokens))
            length = rng.randint(*shape.output_tokens)
            body: Body = {
                "prompt": shared + prompt,
                "max_tokens": min(length, max_tokens or length),
                "ignore_eos": True,
            }
            body |= shape.sampling
            if self.schemas and self.has_grammar:
                schema = self.schemas[index % len(self.schemas)]
                body["structured_outputs"] = {"json": schema}
            bodies.append(body)
        bodies[0] |= shape.only_the_first or {}
        if self.interface.startswith("chat"):
            bodies = list(map(_as_chat, bodies))
        if shape.image_side:
            for body in bodies:
                _add_image(body["messages"][0], shape.image_side, rng)
        if self.interface in ("completions", "chat"):
            for body in bodies:
                body |= {"stream": True, "stream_options": {"include_usage": True}}
        return bodies


def parse_workloads(names: str) -> list[Workload]:
    return list(dict.fromkeys(map(Workload.parse, names.split(","))))


def _as_chat(body: Body) -> Body:
    """A one-letter word is one token, in any vocabulary."""
    words = (string.ascii_lowercase[id_ % 26] for id_ in body.pop("prompt"))
    body["messages"] = [{"role": "user", "content": " ".join(words)}]
    if "logprobs" in body:
        body |= {"logprobs": True, "top_logprobs": body["logprobs"]}
    return body


def _add_image(message: Body, side: int, rng: random.Random) -> None:
    """No two are alike, so none is found in a cache."""
    from PIL import Image

    tiles, file = Image.frombytes("RGB", (8, 8), rng.randbytes(8 * 8 * 3)), io.BytesIO()
    tiles.resize((side, side), Image.Resampling.NEAREST).save(file, "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    message["content"] = [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": message["content"]},
    ]


def arrival_times(count: int, rate: float, seed: int) -> list[float]:
    """A Poisson process, the same for every server."""
    rng = random.Random(seed)
    return list(itertools.accumulate(rng.expovariate(rate) for _ in range(count)))
