"""Compiles grammars beside the steps, in a worker with a process of its own."""

from collections import Counter, deque
from concurrent.futures import Future, ThreadPoolExecutor

from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from vllm_overlay.plan import Handover, Ticket
from vllm_overlay.worker.grammar.ranks import from_all_ranks


class Compiler:
    """The scheduler admits a request only once `take_compiled` has named it."""

    def __init__(self, manager: StructuredOutputManager, num_threads: int) -> None:
        self._manager = manager
        self._num_ranks = manager.vllm_config.parallel_config.world_size
        self._threads = ThreadPoolExecutor(num_threads, "overlay-compile")
        self._ended: deque[Ticket] = deque()  # The other ranks have not heard of these.
        # Until it is named. Both have the same keys on every rank.
        self._compiles: dict[Ticket, Future] = {}
        self._num_ranks_done: Counter[Ticket] = Counter()

    def shutdown(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def start(self, handover: Handover) -> None:
        ticket, params, structured, _ = handover
        request = Request(ticket.req_id, [], params, None)
        request.structured_output_request = structured
        future = self._threads.submit(self._manager.compile_grammar, request)
        structured.grammar = self._compiles[ticket] = future
        # A compile that failed has ended too. Its matcher then ends the request.
        future.add_done_callback(lambda _: self._ended.append(ticket))

    def forget(self, ticket: Ticket) -> None:
        if future := self._compiles.pop(ticket, None):
            future.cancel()
            del self._num_ranks_done[ticket]

    def take_compiled(self) -> list[Ticket]:
        """Those that the last rank has compiled since the call before."""
        if not self._compiles:
            return []
        compiled = []
        ended = [self._ended.popleft() for _ in range(len(self._ended))]
        for ticket in filter(self._compiles.__contains__, from_all_ranks(ended)):
            self._num_ranks_done[ticket] += 1
            if self._num_ranks_done[ticket] == self._num_ranks:
                compiled.append(ticket)
                self.forget(ticket)
        return compiled
