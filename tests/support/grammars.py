"""Structured requests of every kind, and a check that owes nothing to the engine."""

import json
import random

from tests.support.engine import Job
from tests.support.mixes import greedy, random_prompt


def _record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


WORD = {"type": "string", "maxLength": 4}
SCHEMAS = [
    _record(a={"type": "boolean"}, b=WORD),
    _record(n={"type": "integer", "minimum": -5, "maximum": 900}),
    _record(tag={"enum": ["red", "tan", None]}, inner=_record(x={"const": 1})),
    {"type": "array", "items": WORD, "minItems": 2, "maxItems": 3},
    {"anyOf": [{"type": "null"}, {"type": "string", "pattern": "^[a-f]{3}-[0-9]$"}]},
]
_TAG = {"type": "tag", "begin": "<f>", "end": "</f>"}
_TAG["content"] = {"type": "json_schema", "json_schema": SCHEMAS[0]}
CONSTRAINTS = [
    *({"json": schema} for schema in SCHEMAS),
    {"json_object": True},
    {"regex": "([0-4][a-e]){9}"},
    {"choice": ["tea", "teal", "the sea"]},
    {"grammar": 'root ::= "(" root ")" | "ab" root | "."'},
    {"structural_tag": json.dumps({"type": "structural_tag", "format": _TAG})},
]


def guided(constraint, prompt=(5, 6), arrives=0, **params):
    from vllm.sampling_params import StructuredOutputsParams

    structured = StructuredOutputsParams(**constraint)
    params = dict(temperature=0, max_tokens=40, structured_outputs=structured) | params
    return Job(list(prompt), params, arrives)


def guided_mix(seed, is_greedy, **shared):
    """Each constraint once, among plain requests."""
    rng = random.Random(seed)
    jobs = [greedy(random_prompt(rng, 9), 30, logprobs=1), greedy([7], 9, arrives=4)]
    for constraint in CONSTRAINTS:
        params = {"logprobs": rng.choice([None, 0]), "seed": rng.randrange(99)}
        params["temperature"] = 0 if is_greedy else rng.choice([0, 0.8, 1.5])
        params |= rng.choice([{}, {}, {"top_p": 0.9}, {"frequency_penalty": 1.0}])
        prompt = random_prompt(rng, rng.choice([1, 3, 8, 55]))
        jobs.append(guided(constraint, prompt, rng.randrange(6), **params | shared))
    return jobs


def is_matched(tokenizer, schema, completion):
    import xgrammar as xgr

    info = xgr.TokenizerInfo.from_huggingface(tokenizer)
    matcher = xgr.GrammarMatcher(xgr.GrammarCompiler(info).compile_json_schema(schema))
    return (
        all(map(matcher.accept_token, completion.token_ids)) and matcher.is_terminated()
    )
