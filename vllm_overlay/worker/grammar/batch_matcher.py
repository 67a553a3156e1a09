"""Advances many matchers at once, and fills their masks, outside the GIL.

A matcher stays ahead on the drafts that it took for the masks, so an accepted draft is
not matched again.
"""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import xgrammar as xgr
from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.structured_output import StructuredOutputManager

from vllm_overlay.worker.grammar.matcher import Phase, RequestMatcher

Work = Callable[[list[RequestMatcher]], None]
Token = tuple[RequestMatcher, int]

_MIN_SHARD = 32  # Fewer masks or tokens take less time than waking a thread does.
_ALL_ALLOWED = -1


class BatchMatcher:
    """Does a step's work for all of a batch's matchers, on a few threads."""

    def __init__(self, manager: StructuredOutputManager, num_threads: int) -> None:
        config = manager.vllm_config
        self._manager, self._num_threads = manager, num_threads
        self._threads = ThreadPoolExecutor(num_threads, "overlay-grammar")
        self._decode_len = config.uniform_decode_query_len
        self._bitmask = xgr.allocate_token_bitmask(
            config.scheduler_config.max_num_seqs * self._decode_len,
            config.model_config.get_vocab_size(),
        )
        self._bitmask_np: np.ndarray = self._bitmask.numpy()
        self._batch = xgr.BatchGrammarMatcher(max_threads=1)

    def shutdown(self) -> None:
        self._threads.shutdown()

    def advance(self, matchers: list[RequestMatcher]) -> None:
        """Match each one's `new_ids`."""
        self._run(matchers, 1, self._advance_constrained, self._advance_reasoning)
        for matcher in matchers:
            matcher.output_ids += matcher.new_ids

    def fill(self, matchers: list[RequestMatcher]) -> GrammarOutput:
        """The masks for the next step. They last until the next call."""
        masked = Phase.CONSTRAINED, Phase.REASONING
        matchers = [matcher for matcher in matchers if matcher.phase in masked]
        for index, matcher in enumerate(matchers):
            matcher.first_mask = index * self._decode_len
        self._run(
            matchers, self._decode_len, self._fill_constrained, self._fill_reasoning
        )
        return GrammarOutput(
            [matcher.req_id for matcher in matchers],
            self._bitmask_np[: len(matchers) * self._decode_len],
            [matcher.num_acceptable for matcher in matchers],
            [matcher.invalid_draft for matcher in matchers],
        )

    def _run(
        self,
        matchers: list[RequestMatcher],
        work_per_row: int,
        constrained: Work,
        reasoning: Work,
    ) -> None:
        many = [matcher for matcher in matchers if matcher.phase is Phase.CONSTRAINED]
        rest = [matcher for matcher in matchers if matcher.phase is Phase.REASONING]
        n = max(min(self._num_threads, len(many) * work_per_row // _MIN_SHARD), 1)
        guarded = functools.partial(_guarded, constrained)
        others = self._threads.map(guarded, [many[i::n] for i in range(1, n)])
        guarded(many[::n])
        _guarded(reasoning, rest)
        list(others)

    def _advance_constrained(self, matchers: list[RequestMatcher]) -> None:
        left = [_not_matched(m) if m.num_ahead else m.new_ids for m in matchers]
        # All but a row's last token were drafts, so there is seldom a second round.
        for index in range(max(map(len, left))):
            rows = [
                (matcher, token_ids[index])
                for matcher, token_ids in zip(matchers, left)
                if index < len(token_ids) and matcher.phase is Phase.CONSTRAINED
            ]
            for matcher, token_id in self._accept(rows):
                num_from_here = len(left[matchers.index(matcher)]) - index
                offset = len(matcher.new_ids) - num_from_here
                matcher.fail(f"it does not accept {token_id}", offset)
            for matcher, token_id in rows:
                if token_id in matcher.stop_ids and matcher.phase is Phase.CONSTRAINED:
                    matcher.phase = Phase.ENDED

    def _advance_reasoning(self, matchers: list[RequestMatcher]) -> None:
        for matcher in matchers:
            for offset, token_id in enumerate(matcher.new_ids):
                if matcher.phase is not Phase.FAILED:
                    matcher.accept_as_vllm([token_id], offset)

    def _fill_constrained(self, matchers: list[RequestMatcher]) -> None:
        for matcher in matchers:
            matcher.num_acceptable, matcher.invalid_draft = 0, -1
        for index in range(self._decode_len):
            self._batch.batch_fill_next_token_bitmask(
                [matcher.xgrammar for matcher in matchers],
                self._bitmask,
                [matcher.first_mask + index for matcher in matchers],
            )
            if not (matchers := self._take_drafts(matchers, index)):
                break

    def _take_drafts(
        self, matchers: list[RequestMatcher], index: int
    ) -> list[RequestMatcher]:
        """Advance each by one draft. Returns those that need more masks."""
        valid, going_on = [], []
        for matcher in matchers:
            if index < len(matcher.drafts):
                word, bit = divmod(draft := matcher.drafts[index], 32)
                if self._bitmask_np.item(matcher.first_mask + index, word) >> bit & 1:
                    valid.append((matcher, draft))
                else:
                    matcher.invalid_draft = draft
        refused = dict(self._accept(valid))
        for matcher, draft in valid:
            if matcher in refused:
                continue
            matcher.num_acceptable = matcher.num_ahead = index + 1
            if draft in matcher.stop_ids:  # What follows the grammar is free.
                self._masks_of(matcher)[index + 1 :] = _ALL_ALLOWED
                matcher.num_acceptable = len(matcher.drafts)
            else:
                going_on.append(matcher)
        return going_on

    def _fill_reasoning(self, matchers: list[RequestMatcher]) -> None:
        grammar = self._manager.grammar_output(
            {matcher.req_id: matcher.request for matcher in matchers},
            [matcher.req_id for matcher in matchers],
            {matcher.req_id: matcher.drafts for matcher in matchers},
        )
        for matcher, masks, *limits in zip(
            matchers,
            grammar.grammar_bitmask.reshape(len(matchers), self._decode_len, -1),
            grammar.num_acceptable_drafts or (),
            grammar.invalid_draft_ids or (),
        ):
            self._masks_of(matcher)[:] = masks
            matcher.num_acceptable, matcher.invalid_draft = limits

    def _accept(self, rows: list[Token]) -> list[Token]:
        """Returns those that were refused."""
        # The public method takes the GIL anew for each result, and so stalls threads.
        results = xgr.base._core.BatchGrammarMatcher.batch_accept_token(
            [matcher.xgrammar._handle for matcher, _ in rows],
            [token_id for _, token_id in rows],
            False,
        )
        if 0 not in results:
            return []
        return [row for row, is_accepted in zip(rows, results) if not is_accepted]

    def _masks_of(
        self, matcher: RequestMatcher
    ) -> np.ndarray:  # [decode_len, num_words]
        return self._bitmask_np[matcher.first_mask :][: self._decode_len]


def _not_matched(matcher: RequestMatcher) -> list[int]:
    """Take back the rejected drafts, and give the tokens after the accepted ones."""
    token_ids, num_kept = matcher.new_ids, 0
    for token_id, draft in zip(token_ids, matcher.drafts[: matcher.num_ahead]):
        if token_id != draft:
            break
        num_kept += 1
    if num_kept < matcher.num_ahead:
        matcher.xgrammar.rollback(matcher.num_ahead - num_kept)
    elif token_ids[num_kept - 1] in matcher.stop_ids:
        matcher.phase = Phase.ENDED
    matcher.num_ahead = 0
    return token_ids[num_kept:]


def _guarded(work: Work, matchers: list[RequestMatcher]) -> None:
    """After an error each tries again alone, so that only the one at fault fails."""
    if not matchers:
        return
    try:
        work(matchers)
    except Exception as error:
        if len(matchers) == 1:
            matchers[0].fail(error)
            return
        for matcher in matchers:
            matcher.restart()
            if matcher.phase is not Phase.FAILED:
                _guarded(work, [matcher])
