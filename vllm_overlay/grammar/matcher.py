"""One request's place in its grammar."""

import enum
from concurrent import futures

import xgrammar as xgr
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.backend_xgrammar import XgrammarGrammar

from vllm_overlay.grammar.handover import Handover
from vllm_overlay.log import logger


class Phase(enum.Enum):
    REASONING = enum.auto()  # vLLM's manager finds where the grammar begins.
    CONSTRAINED = enum.auto()
    ENDED = enum.auto()
    FAILED = enum.auto()


class Matcher:
    request: Request  # Its tokens are kept up only while it reasons.
    xgrammar: xgr.GrammarMatcher
    stop_ids: frozenset[int]  # Accepting one ends the grammar.

    def __init__(
        self,
        handover: Handover,
        manager: StructuredOutputManager,
        compiler: futures.Executor,
    ) -> None:
        self.req_id, self._params, self._structured = handover
        self._manager = manager
        self._began_after_reasoning = self._structured.reasoning_ended
        self._compiling = None
        if self._structured._grammar is None:
            # The first call builds the backend, which takes a second or so.
            self._compiling = compiler.submit(manager.grammar_init, self._request([]))

        self.phase = Phase.REASONING
        self._prompt_ids: list[int] | None = None
        self.output_ids: list[int] = []
        self.new_ids: list[int] = []  # sampled, and not yet matched
        self.drafts: list[int] = []  # that the next step verifies
        self.num_ahead = 0  # of the drafts, which `xgrammar` has taken for now
        self.num_acceptable, self.invalid_draft = 0, -1  # as in `GrammarOutput`
        self.first_mask = 0  # its first row in the step's bitmask

    def _request(self, prompt_ids: list[int]) -> Request:
        request = Request(self.req_id, prompt_ids, self._params, None)
        request.structured_output_request = self._structured
        return request

    def admit(self, new: NewRequestData) -> None:
        """After a preemption it goes on as it was, unless vLLM dropped some tokens."""
        token_ids = list(new.prefill_token_ids)
        self.drafts, output_ids = [], token_ids[new.prompt_len :]
        if self._prompt_ids is None or output_ids != self.output_ids:
            self._prompt_ids, self.output_ids = token_ids[: new.prompt_len], output_ids
            self.restart()

    def restart(self) -> None:
        """Match its whole output anew."""
        assert self._prompt_ids is not None
        try:
            grammar = self._grammar()
            grammar.reset()
            self.xgrammar, self.num_ahead = grammar.matcher, 0
            self.stop_ids = frozenset(grammar.matcher.stop_token_ids)
            self._structured.reasoning_ended = self._began_after_reasoning
            self.request = self._request(self._prompt_ids)
            self.accept_as_vllm(self.output_ids)
        except Exception as error:
            self.fail(error)

    def _grammar(self) -> XgrammarGrammar:
        if self._compiling is not None:
            self._compiling.result()
        if isinstance(self._structured._grammar, futures.Future):
            futures.wait([self._structured._grammar])
        if isinstance(grammar := self._structured.grammar, Exception):
            raise grammar
        assert isinstance(grammar, XgrammarGrammar)
        return grammar

    def accept_as_vllm(self, token_ids: list[int]) -> None:
        self.request.append_output_token_ids(token_ids)
        if not self._manager.accept_tokens(self.request, token_ids):
            self.fail(f"it does not accept {token_ids}")
        elif self._manager._get_constraint_bounds(self.request, ()).constraint_start:
            self.phase = Phase.REASONING
        else:
            is_over = self.xgrammar.is_terminated()
            self.phase = Phase.ENDED if is_over else Phase.CONSTRAINED

    def fail(self, cause: object) -> None:
        logger.error("Ending request %s for its grammar: %s", self.req_id, cause)
        self.phase = Phase.FAILED
