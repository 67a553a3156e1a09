"""How the scheduler gives a request's grammar to the workers."""

import dataclasses
import itertools
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from vllm.sampling_params import SamplingParams
    from vllm.v1.request import Request
    from vllm.v1.structured_output.request import StructuredOutputRequest

_serials = itertools.count()


class Ticket(NamedTuple):
    """Names one handover. An aborted request's id may come back with a new grammar."""

    req_id: str
    serial: int


class Handover(NamedTuple):
    """Sent on arrival, so that other processes compile it while the engine does."""

    ticket: Ticket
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
    return Handover(Ticket(request.request_id, next(_serials)), params, structured)


class Handovers:
    """The scheduler's record of the grammars that are on their way to the workers."""

    def __init__(self, in_process: bool) -> None:
        self._in_process = in_process
        self._unsent: dict[str, Handover] = {}
        self._compiling: dict[str, Ticket] = {}

    def __len__(self) -> int:
        return len(self._unsent.keys() | self._compiling.keys())

    def add(self, request: "Request") -> None:
        handover = hand_over(request, self._in_process)
        self._unsent[request.request_id] = handover
        if not self._in_process:
            self._compiling[request.request_id] = handover.ticket

    def discard(self, req_id: str) -> None:
        self._unsent.pop(req_id, None)
        self._compiling.pop(req_id, None)

    def take_unsent(self) -> list[Handover]:
        unsent, self._unsent = self._unsent, {}
        return list(unsent.values())

    def mark_compiled(self, tickets: Iterable[Ticket]) -> None:
        for ticket in tickets:
            if self._compiling.get(ticket.req_id) == ticket:
                del self._compiling[ticket.req_id]

    def is_compiling(self, req_id: str) -> bool:
        return req_id in self._compiling
