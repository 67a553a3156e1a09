"""A worker extension that gives the null GPU's steps a duration, and their tokens."""

import functools
import time
from collections import Counter
from types import SimpleNamespace

import numpy as np
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.worker.gpu.async_utils import AsyncOutput

from tests.null_gpu.driver import occupy
from tests.null_gpu.simulate.fit import FITS
from tests.null_gpu.simulate.tokens import Replies


class SimulatedDevice:
    """It takes over only when asked, so the server starts as on any null GPU."""

    def simulate(self, deployment, workload):
        if not hasattr(self, "_simulation"):
            self._simulation = _Simulation(self.model_runner)
        cost = functools.partial(FITS[deployment].cost, workload)
        self._simulation.cost_of = functools.cache(cost)

    def read_simulation(self):
        """The wait for the first step after this call does not count as starved."""
        self._simulation.busy_until = None
        return dict(self._simulation.totals)


def _after(owner, name, hook):
    """Calls `hook(result, *args)` after each call. It may give another result."""
    real = getattr(owner, name)

    def call(*args, **kwargs):
        result = real(*args, **kwargs)
        return hook(result, *args) or result

    setattr(owner, name, call)


class _Simulation:
    """A download here happens at its launch, so its zeros can be replaced at once."""

    def __init__(self, runner):
        self.cost_of, self.busy_until, self.totals = None, None, Counter()
        self._runner, self._replies = runner, Replies(runner)
        # Of the step that is being launched
        self._cost = self._slots = self._token_ids = None
        # The plugin's tokens are made up too late for a grammar.
        Scheduler.update_from_output = Scheduler.update_from_output.__wrapped__
        _after(runner, "add_requests", self._admit)
        self._follow_vllms_steps()
        if turns := getattr(runner, "turns", None):
            self._follow_graphs(turns.graphs)
            _after(runner.grammars, "read_back", self._fill_readback)

    def _spend(self, seconds):
        now = time.monotonic()
        start = max(now, busy_until := self.busy_until or now)
        self.totals["starved"] += start - busy_until
        self.totals["busy"] += seconds
        self.busy_until = start + seconds
        occupy(seconds)

    def _admit(self, _, step):
        self.totals["turns"] += step.total_num_scheduled_tokens > 0
        for new in step.scheduled_new_reqs:
            self._replies.admit(
                self._runner.req_states.req_id_to_index[new.req_id], new
            )

    def _forward(self, slots, num_tokens):
        """An eager pass ends when this time or its launches do, whichever is later."""
        prompts = max(num_tokens - len(slots) * self._runner.decode_query_len, 0)
        self._slots, self._cost = slots, self.cost_of(len(slots), prompts)
        self.totals["steps"] += 1
        self._spend(self._cost.forward)

    def _follow_vllms_steps(self):
        """It keeps off what `frozen.py` watches, or the overlay would stop bursting."""
        step, handler = SimpleNamespace(), self._runner.draft_tokens_handler
        download, set_draft_tokens = AsyncOutput.__init__, handler.set_draft_tokens

        def forward(_, batch, is_full):
            step.batch = batch
            self._forward(batch.idx_mapping_np, batch.num_tokens)

        def sample(output, **kwargs):
            self._spend(self._cost.sample)
            download(output, **kwargs)
            if (num_drafts := step.batch.num_draft_tokens_per_req) is None:
                num_drafts = 0
            self._token_ids = token_ids = self._replies.sample(
                self._slots, step.batch.num_scheduled_tokens, num_drafts
            )
            width = output.sampled_token_ids.shape[1]
            output.sampled_token_ids[:] = token_ids[:, :width]
            output.num_sampled_tokens_np[:] = (token_ids >= 0).sum(axis=1)
            if logprobs := output.logprobs_tensors:
                logprobs.logprob_token_ids.numpy()[:, 0] = token_ids[:, 0]
            if output.num_drafted_tokens_per_req_np is not None:
                output.num_drafted_tokens_per_req_np[:] = num_drafts
                output.num_verified_tokens_per_req_np[:] = num_drafts

        def draft(batch, drafts):
            self._spend(self._cost.draft)
            set_draft_tokens(batch, drafts)
            if batch.has_structured_output_reqs:
                for id_, row in zip(batch.req_ids, self._replies.drafts(self._slots)):
                    copy, _ = handler._draft_tokens_by_req[id_]
                    copy[:] = row[: len(copy)]

        _after(self._runner.step_timing, "record_batch", forward)
        AsyncOutput.__init__, handler.set_draft_tokens = sample, draft

    def _follow_graphs(self, graphs):
        segment = SimpleNamespace()

        def stage(batch, *_):
            segment.batch, segment.steps = batch, []
            segment.num_tokens = int(batch.rows.query_lens.sum())
            return batch._replace(sample=SimpleNamespace(replay=sample))

        def forward(*_):
            self.totals["graphed"] += 1
            self._forward(segment.batch.rows.slots, segment.num_tokens)

        def sample():
            segment.batch.sample.replay()
            self._spend(self._cost.sample + self._cost.draft)
            rows = segment.batch.rows
            is_live = rows.num_steps > len(segment.steps)
            self._token_ids = self._replies.sample(
                rows.slots, rows.query_lens, rows.num_drafts, is_live
            )
            segment.steps.append(self._token_ids)

        def fill_results(results, *_):
            results.token_ids[:] = np.stack(segment.steps, axis=1)
            results.logprob_token_ids[..., :1] = results.token_ids[..., None]

        _after(graphs, "stage", stage)
        _after(graphs, "replay_forward", forward)
        _after(graphs.buffers, "download", fill_results)

    def _fill_readback(self, *_):
        readback = self._runner.grammars.readback
        readback._token_ids[:] = self._token_ids[:, : readback._token_ids.shape[1]]
        if readback._drafts is not None:
            readback._drafts[self._slots] = self._replies.drafts(self._slots)
