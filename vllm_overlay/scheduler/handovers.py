"""How the scheduler gives a request's grammar to the workers."""

import itertools
from collections.abc import Iterable

from vllm.v1.request import Request

from vllm_overlay.plan import Handover, Ticket

_serials = itertools.count()


def hand_over(request: Request, in_process: bool) -> Handover:
    params, structured = request.sampling_params, request.structured_output_request
    assert params is not None
    assert structured is not None
    if not in_process:
        structured = structured.without_grammar()
    ticket = Ticket(request.request_id, next(_serials))
    return Handover(ticket, params, structured, is_shared=in_process)


class Handovers:
    """The scheduler's record of the grammars that are on their way to the workers."""

    def __init__(self, in_process: bool) -> None:
        self._in_process = in_process
        self._unsent: dict[str, Handover] = {}
        self._compiling: dict[str, Ticket] = {}

    def __len__(self) -> int:
        return len(self._unsent.keys() | self._compiling.keys())

    def add(self, request: Request) -> None:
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
