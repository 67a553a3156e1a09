"""How the scheduler gives a request's grammar to the workers."""

import dataclasses
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from vllm.sampling_params import SamplingParams
    from vllm.v1.request import Request
    from vllm.v1.structured_output.request import StructuredOutputRequest


class Handover(NamedTuple):
    """Sent on arrival, so that other processes compile it while the engine does."""

    req_id: str
    params: "SamplingParams"
    # For a worker in the engine's process, the engine's own, which is being compiled.
    structured: "StructuredOutputRequest"


def can_hand_over(request: "Request") -> bool:
    structured = request.structured_output_request
    return (
        structured is not None
        and structured.params._backend == "xgrammar"
        and not request.resumable  # Its grammar can change.
    )


def hand_over(request: "Request", in_process: bool) -> Handover:
    params, structured = request.sampling_params, request.structured_output_request
    assert params is not None
    assert structured is not None
    if not in_process:
        structured = dataclasses.replace(structured, _grammar=None)
    return Handover(request.request_id, params, structured)
