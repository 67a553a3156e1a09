"""vLLM's engine loop and KV manager, and the real `BurstScheduler`, with no model.

The worker here keeps a KV cache of hashes. It checks each slot that a step reads, so a
block that is missing, shared, freed early or cached unwritten fails at once.
"""

import pickle
import queue
from collections import Counter, deque
from concurrent.futures import Future
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.single_type_kv_cache_manager import (
    FullAttentionManager,
    SlidingWindowManager,
)
from vllm.v1.engine.core import EngineCore
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup
from vllm.v1.outputs import AsyncModelRunnerOutput, LogprobsLists, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from vllm_overlay.plan import Capabilities, TurnOutput
from vllm_overlay.scheduler.burst import BurstScheduler
from vllm_overlay.worker.graphs.buffers import BurstResults
from vllm_overlay.worker.graphs.sample import all_kinds
from vllm_overlay.worker.graphs.slots import MAX_PARKING_IDS
from vllm_overlay.worker.turn.output import AsyncTurnOutput, FirstStep

BLOCK_SIZE, WINDOW, VOCAB_SIZE = 4, 6, 40
_EVENT = SimpleNamespace(synchronize=lambda: None)


def contexts_of(tokens):
    """What the KV cache should hold at each position."""
    return [hash(tuple(tokens[: end + 1])) for end in range(len(tokens))]


def next_token(tokens):
    return hash((*tokens, -5)) // 7 % VOCAB_SIZE


class Row:
    def __init__(self, new, max_model_len):
        params = self.params = new.sampling_params
        self.tokens, self.prompt_len = list(new.prefill_token_ids), new.prompt_len
        self.prefill_len, self.contexts = len(self.tokens), contexts_of(self.tokens)
        self.num_computed = new.num_computed_tokens
        self.block_ids = [list(ids) for ids in new.block_ids]
        self.max_len = min(new.prompt_len + params.max_tokens, max_model_len)
        stops = [params.eos_token_id, *sorted(params.stop_token_ids_set)]
        self.parking_ids = stops[:MAX_PARKING_IDS]

    @property
    def has_stopped(self):
        return len(self.tokens) > self.prefill_len and (
            self.tokens[-1] in self.parking_ids or len(self.tokens) >= self.max_len
        )

    def append(self, token):
        self.tokens.append(token)
        self.contexts.append(hash(tuple(self.tokens)))

    def slot(self, group, position):
        block, offset = divmod(position, BLOCK_SIZE)
        return self.block_ids[group][block], offset


@dataclass
class Ready(AsyncModelRunnerOutput):
    output: ModelRunnerOutput

    def get_kv_connector_output(self):
        return None

    def get_output(self):
        return pickle.loads(pickle.dumps(self.output))


class Worker:
    """Also the executor. A token's logprob is minus its position."""

    def __init__(self, config, windows, rng):
        self.config, self.windows, self.rng = config, windows, rng
        self.decode_len = config.uniform_decode_query_len
        self.rows, self.kv, self.seen = {}, {}, Counter()
        self.compiling = {}  # ticket -> turns left
        self.fails_at = {}  # request id -> the output token that its grammar refuses

    def execute_model(self, turn, non_block):
        self.step = turn
        self._update_requests(turn)
        if not turn.plan.segments:
            return self._future(Ready(ModelRunnerOutput([])), is_last=True)
        return self._future(None)

    def sample_tokens(self, grammar_output, non_block):
        (first, *others), _, early = self.step.plan
        self.first = self._graphed(first) if first.sampler else self._step_as_vllm()
        if not others:
            return self._future(self.first, is_last=True)
        self.seen["early parts"] += bool(early)
        return self._future(self.first) if early else self.finish_batch(non_block)

    def finish_batch(self, non_block):
        (_, burst), reason, early = self.step.plan
        self.seen["splits"] += bool(reason)
        output = self._graphed(burst, FirstStep(self.first, early))
        return self._future(output, is_last=True)

    def _future(self, output, is_last=False):
        output = output and output.get_output()
        if output and (self.fails_at or self.compiling):
            if not isinstance(output, TurnOutput):
                names = ModelRunnerOutput.__dataclass_fields__
                output = TurnOutput(**{name: getattr(output, name) for name in names})
            output.num_valid_tokens = {
                req_id: index
                for req_id, index in self.fails_at.items()
                if (row := self.rows.get(req_id))
                and len(row.tokens) - row.prompt_len >= index
            }
            if is_last:
                output.compiled = [t for t, left in self.compiling.items() if not left]
                self.compiling = {t: n - 1 for t, n in self.compiling.items() if n}
        future = Future()
        future.set_result(output)
        return future

    def _update_requests(self, step):
        for req_id in step.finished_req_ids | (step.preempted_req_ids or set()):
            self.rows.pop(req_id, None)
        for handover in step.handovers:
            self.compiling[handover.ticket] = self.rng.randrange(8)
        for new in step.scheduled_new_reqs:
            assert all(ticket.req_id != new.req_id for ticket in self.compiling)
            self.rows[new.req_id] = Row(new, self.config.model_config.max_model_len)
            self.seen["cache hits"] += new.num_computed_tokens > 0
        cached = step.scheduled_cached_reqs
        for req_id, new_ids in zip(cached.req_ids, cached.new_block_ids):
            for block_ids, more in zip(self.rows[req_id].block_ids, new_ids or ()):
                block_ids += more

    def _first_query(self, req_id):
        drafts = self.step.scheduled_spec_decode_tokens.get(req_id, ())
        return self.step.num_scheduled_tokens[req_id], len(drafts)

    def _forward(self, row, query_len, num_drafts, parks):
        """Returns (token, position) for each sampled token."""
        if parks and row.has_stopped:
            self.seen["parked steps"] += 1
            return []
        start, sampled = row.num_computed, []
        num_known = start + query_len - num_drafts
        assert num_known <= len(row.tokens)
        assert start + query_len <= self.config.model_config.max_model_len
        if num_known == len(row.tokens):
            is_prompt = start < row.prefill_len  # Its drafts are only padding.
            tokens = list(row.tokens)
            for _ in range(1 + self.rng.randint(0, 0 if is_prompt else num_drafts)):
                sampled.append((next_token(tokens), len(tokens)))
                tokens.append(sampled[-1][0])
            for token, _ in sampled:
                if not (parks and row.has_stopped):
                    row.append(token)
        row.num_computed = len(row.tokens) - 1 if sampled else num_known
        end = start + query_len + self.config.num_lookahead_tokens
        end = min(end, self.config.model_config.max_model_len)
        for group, window in enumerate(self.windows):
            for position in range(max(start - window + 1, 0), start):
                assert self.kv[row.slot(group, position)] == row.contexts[position]
            for position in range(start, end):
                is_kept = position < row.num_computed
                context = row.contexts[position] if is_kept else "a rejected draft"
                self.kv[row.slot(group, position)] = context
        return sampled

    def _step_as_vllm(self):
        by_id = {  # In this order, since a prompt may hit the blocks of one before it.
            req_id: self._forward(self.rows[req_id], *self._first_query(req_id), False)
            for req_id in self.step.num_scheduled_tokens
        }
        req_ids = self.rng.sample(list(by_id), len(by_id))
        queries = list(map(self._first_query, req_ids))
        rows, sampled = map(self.rows.get, req_ids), list(map(by_id.get, req_ids))
        output = ModelRunnerOutput(
            req_ids, sampled_token_ids=[[token for token, _ in s] for s in sampled]
        )
        num_drafts, starts = [n for _, n in queries], None
        if any(num_drafts):
            output.num_drafted_tokens_per_req = num_drafts
            output.num_verified_tokens_per_req = num_drafts
            starts = np.cumsum([0, *(n + 1 for n in num_drafts)]).tolist()
        if wanted := [r.params.logprobs for r in rows if r.params.logprobs is not None]:
            padded = [(s + [(-1, 0)] * 9)[: n + 1] for s, n in zip(sampled, num_drafts)]
            tokens, positions = np.concatenate(padded).T
            wide = np.ones(max(wanted) + 1, np.int32)
            values = np.outer(-positions, wide).astype(np.float32)
            ids = np.outer(tokens, wide)
            output.logprobs = LogprobsLists(ids, values, positions, starts)
        return Ready(output)

    def _graphed(self, segment, first_step=None):
        num_steps = dict(zip(segment.req_ids, segment.num_steps))
        is_first = not segment.is_burst
        self.seen["bursts"] += max(segment.num_steps) > 1
        width = 1 if segment.num_logprobs < 0 else 4 + 2 * segment.num_logprobs
        shape = len(num_steps), max(num_steps.values()), self.decode_len, width
        packed = np.full(shape, -1, np.int32)
        decode = self.decode_len, self.decode_len - 1
        queries = [self._first_query(id_) if is_first else decode for id_ in num_steps]
        for step in range(shape[1]):
            for index, (req_id, limit) in enumerate(num_steps.items()):
                if step < limit:
                    sampled = self._forward(self.rows[req_id], *queries[index], True)
                    for result, (token, position) in zip(packed[index, step], sampled):
                        result[::2], result[1:2] = token, position
                        result.view(np.float32)[3::2] = -position
        self.seen["steps with no token"] += is_first and (packed[..., 0] < 0).all()
        num_drafts = np.array([n for _, n in queries])
        results = BurstResults(packed)
        return AsyncTurnOutput(
            [*num_steps], num_drafts, results, None, _EVENT, False, first_step
        )


class Core(EngineCore):
    def __init__(self, config, num_blocks, rng, has_window=False):
        spec = AttentionSpec(
            block_size=BLOCK_SIZE, num_kv_heads=1, head_size=1, dtype=torch.float32
        )
        layers = [FullAttentionManager.layer_config(spec)]
        if has_window:
            layers.append(
                SlidingWindowManager.layer_config(spec, sliding_window=WINDOW)
            )
        groups = [KVCacheGroup.from_layers({f"{i}": x}) for i, x in enumerate(layers)]
        config.cache_config.num_gpu_blocks = num_blocks
        self.vllm_config, self.collect_stats = config, True
        self.capabilities = Capabilities(
            max_rows=config.scheduler_config.max_num_seqs,
            max_tokens=rng.choice([0, 12, 64, 64]),
            kinds=tuple(all_kinds(20, config.speculative_config is not None)),
        )
        self.scheduler = BurstScheduler(
            lambda: self.capabilities,
            fixed_steps=4,
            vllm_config=config,
            kv_cache_config=KVCacheConfig(num_blocks, [], groups),
            structured_output_manager=StructuredOutputManager(config),
            block_size=BLOCK_SIZE,
            collect_stats=True,
        )
        windows = [config.model_config.max_model_len, WINDOW][: len(groups)]
        self.model_executor = Worker(config, windows, rng)
        self.batch_queue_size = rng.choice([2, 2, 3])
        self.batch_queue = deque(maxlen=self.batch_queue_size)
        self.aborts_queue, self.deferred_step = queue.Queue(), None
        self.is_mm_encoder_only = self.is_pooling_model = self._pp_admission = False
        self.prefill_schedule_interval, self.num_executed_steps = 1, 0
        self._weight_version = "default"
        init_none_hash(sha256)
        lookahead = config.num_hash_lookahead_tokens
        self._hasher = get_request_block_hasher(BLOCK_SIZE, sha256, lookahead)

    def add(self, req_id, prompt, params):
        request = Request(req_id, prompt, params, None, block_hasher=self._hasher)
        if structured := request.structured_output_request:
            structured.grammar = "compiled in the engine"
        self.scheduler.add_request(request)

    @property
    def is_busy(self):
        return bool(self.scheduler.has_requests() or self.batch_queue)
