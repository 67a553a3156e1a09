"""The requests that a workload sends. `name:N` keeps N of them in flight."""

import random
from typing import Any, NamedTuple

from vllm_overlay.errors import OverlayError

Body = dict[str, Any]

_TOKEN_IDS = range(16, 512)  # Ordinary tokens in any vocabulary.
_RECORD_FIELDS = {
    "id": {"type": "integer"},
    "name": {"type": "string"},
    "email": {"type": "string"},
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


SHAPES = {
    "greedy": Shape((32, 32), (256, 256), {"temperature": 0}),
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
}


class Workload(NamedTuple):
    name: str
    concurrency: int
    schemas: tuple[str, ...] = ()  # as JSON, in place of the built-in one

    def __str__(self) -> str:
        return f"{self.name}:{self.concurrency}"

    @property
    def has_grammar(self) -> bool:
        return "structured_outputs" in SHAPES[self.name].sampling

    @classmethod
    def parse(cls, text: str) -> "Workload":
        name, _, count = text.strip().partition(":")
        if name not in SHAPES or not count.isdecimal() or not int(count):
            raise OverlayError(
                f"{text!r} is not a workload. Write NAME:N, such as greedy:64, where "
                f"NAME is one of {', '.join(SHAPES)} and N is at least 1."
            )
        return cls(name, int(count))

    def requests(self, seed: int, max_tokens: int | None = None) -> list[Body]:
        """Each seed has its own prompts, so only a shared prefix hits the cache."""
        shape, rng = SHAPES[self.name], random.Random(f"{self} {seed}")
        shared = random.Random(0).choices(_TOKEN_IDS, k=shape.shared_tokens)
        bodies = []
        for index in range(shape.rounds * self.concurrency):
            prompt = rng.choices(_TOKEN_IDS, k=rng.randint(*shape.prompt_tokens))
            length = rng.randint(*shape.output_tokens)
            body = {
                "prompt": shared + prompt,
                "max_tokens": min(length, max_tokens or length),
                "ignore_eos": True,
                "stream": True,
                "stream_options": {"include_usage": True},
            }
            body |= shape.sampling
            if self.schemas and self.has_grammar:
                schema = self.schemas[index % len(self.schemas)]
                body["structured_outputs"] = {"json": schema}
            bodies.append(body)
        return bodies
