"""One request's place in its grammar."""

import enum

import xgrammar as xgr
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.backend_xgrammar import XgrammarGrammar

from vllm_overlay.log import logger
from vllm_overlay.plan import Handover


class Phase(enum.Enum):
    REASONING = enum.auto()  # vLLM's manager finds where the grammar begins.
    CONSTRAINED = enum.auto()
    ENDED = enum.auto()
    FAILED = enum.auto()


class RequestMatcher:
    """One request's xgrammar matcher, and how far it has come."""

    request: Request  # Its tokens are kept up only while it reasons.
    xgrammar: xgr.GrammarMatcher
    stop_ids: frozenset[int]  # Accepting one ends the grammar.

    def __init__(self, handover: Handover, manager: StructuredOutputManager) -> None:
        self.ticket, self._params, self._structured, _ = handover
        self.req_id, self._manager = self.ticket.req_id, manager
        self._began_after_reasoning = self._structured.reasoning_ended

        self.phase = Phase.REASONING
        self._prompt_ids: list[int] | None = None
        self.output_ids: list[int] = []
        self.num_valid = 0  # Once it has failed, only this many output tokens stand.
        self.new_ids: list[int] = []  # sampled, and not yet matched
        self.drafts: list[int] = []  # that the next step verifies
        self.num_ahead = 0  # of the drafts, which `xgrammar` has taken for now
        self.num_acceptable, self.invalid_draft = 0, -1  # as in `GrammarOutput`
        self.first_mask = 0  # its first row in the step's bitmask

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
            self.request = Request(self.req_id, self._prompt_ids, self._params, None)
            self.request.structured_output_request = self._structured
            self.accept_as_vllm(self.output_ids)
        except Exception as error:
            self.fail(error)

    def _grammar(self) -> XgrammarGrammar:
        """No request is admitted before this is compiled, so no step waits for it."""
        if isinstance(grammar := self._structured.grammar, Exception):
            raise grammar
        assert isinstance(grammar, XgrammarGrammar)
        return grammar

    def accept_as_vllm(self, token_ids: list[int], offset: int = 0) -> None:
        """If they are refused, the first `offset` of `new_ids` still stand."""
        self.request.append_output_token_ids(token_ids)
        if not self._manager.accept_tokens(self.request, token_ids):
            self.fail(f"it does not accept {token_ids}", offset)
        elif self._manager.is_reasoning(self.request):
            self.phase = Phase.REASONING
        else:
            is_over = self.xgrammar.is_terminated()
            self.phase = Phase.ENDED if is_over else Phase.CONSTRAINED

    def fail(self, cause: object, offset: int = 0) -> None:
        """The tokens in `output_ids` stand, and `offset` more."""
        logger.error(
            "Request %s can go no further in its grammar: %s", self.req_id, cause
        )
        self.num_valid, self.phase = len(self.output_ids) + offset, Phase.FAILED
