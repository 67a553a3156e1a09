"""Counts a turn's accepted drafts step by step, as vLLM counts a single step's."""

from vllm.v1.request import Request
from vllm.v1.spec_decode.metrics import SpecDecodingStats

from vllm_overlay.plan import TurnOutput


class Acceptance:
    """The speculation metrics of one turn's output, gathered while it is settled."""

    def __init__(self, output: TurnOutput, num_drafts: int, detailed: bool) -> None:
        assert output.step_lens is not None
        assert output.num_verified_tokens_per_req is not None
        rows = zip(output.step_lens, output.num_verified_tokens_per_req)
        self._rows = dict(zip(output.req_ids, rows))
        self._num_drafts, self._detailed = num_drafts, detailed
        self.stats = SpecDecodingStats.new(num_drafts)

    def count(self, request: Request, num_kept: int) -> int:
        """Returns how many steps gave the `num_kept` tokens that the request took."""
        step_lens, num_verified = self._rows[request.request_id]
        num_drafts, num_steps = self._num_drafts, 0
        while num_kept > 0:
            num_accepted = step_lens[num_steps] - 1
            if num_verified:
                self.stats.observe_draft_stats_per_req(
                    num_drafts, num_accepted, num_verified
                )
                if request.spec_decode_metrics is not None:
                    request.spec_decode_metrics.observe(
                        num_draft_tokens=num_drafts,
                        num_accepted=num_accepted,
                        detailed=self._detailed,
                        num_verified_tokens=num_verified,
                    )
            num_kept -= num_accepted + 1
            num_verified = num_drafts
            num_steps += 1
        return num_steps
