"""Planning and settling turns, with a scripted worker in place of a model."""

import functools
import random
import sys
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest.mock import patch

import pytest
from vllm import EngineArgs, SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from tests.turn.scripted import BLOCK_SIZE, VOCAB_SIZE, Core, next_token
from vllm_overlay.plan import Capabilities, SamplerKind

MAX_MODEL_LEN, EOS = 48, 0


@pytest.fixture(scope="module")
def config_for(models):
    @functools.cache
    def make(method):
        drafts = {"method": method, "num_speculative_tokens": 2}
        drafts |= {"model": models("dense")} if method == "draft_model" else {}
        arguments = EngineArgs(
            models("dense"),
            skip_tokenizer_init=True,
            max_model_len=MAX_MODEL_LEN,
            max_num_seqs=5,
            max_num_batched_tokens=64,
            block_size=BLOCK_SIZE,
            distributed_executor_backend="mp",
            speculative_config=drafts if method else None,
        )
        return arguments.create_engine_config()

    return make


@dataclass
class Client:
    prompt: list
    params: SamplingParams
    arrives: int
    aborts: int | None  # at this engine step
    fails_at: int | None  # the output token that its grammar refuses
    tokens: list = field(default_factory=list)
    finish: str | None = None

    def expected(self):
        tokens, params = list(self.prompt), self.params
        for index in range(params.max_tokens):
            if index == self.fails_at:
                return tokens[len(self.prompt) :], "error"
            tokens.append(next_token(tokens))
            if tokens[-1] in (params.eos_token_id, *params.stop_token_ids):
                return tokens[len(self.prompt) :], "stop"
            if len(tokens) == MAX_MODEL_LEN:
                break
        return tokens[len(self.prompt) :], "length"

    def receive(self, output, logprobs):
        assert self.finish is None
        if self.params.logprobs is not None:
            start = len(self.prompt) + len(self.tokens)
            positions = list(range(start, start + len(output.new_token_ids)))
            ids, values, ranks, _ = logprobs
            assert ids[:, self.params.logprobs].tolist() == output.new_token_ids
            assert (-values[:, 0]).tolist() == ranks.tolist() == positions
        self.tokens += output.new_token_ids
        if output.finish_reason is not None:
            self.finish = str(output.finish_reason)


def random_client(rng, shared):
    prompt = shared[: rng.choice([0, 0, 8, 9, 16, 30])]
    length = rng.choice([0, 1, 3, 9, 25, 47])
    prompt = (prompt + rng.choices(range(VOCAB_SIZE), k=length))[: MAX_MODEL_LEN - 1]
    has_grammar = rng.random() < 0.2
    params = SamplingParams(
        max_tokens=rng.randint(1, 40),
        stop_token_ids=rng.sample(range(VOCAB_SIZE), rng.choice([0, 0, 3, 12])),
        logprobs=rng.choice([None, None, None, 0, 0, 2, 25]),  # No graph gives 25.
        prompt_logprobs=rng.choice([None] * 9 + [1]),
        structured_outputs=StructuredOutputsParams(regex=".") if has_grammar else None,
    )
    params.update_from_generation_config({}, EOS)
    if has_grammar:
        params.structured_outputs._backend = "xgrammar"
    arrives = rng.randrange(20)
    return Client(
        prompt or [1],
        params,
        arrives,
        aborts=arrives + rng.randrange(9) if rng.random() < 0.15 else None,
        fails_at=rng.randrange(20) if has_grammar else None,
    )


def step(core, clients):
    outputs, _ = core.step_with_batch_queue()
    for batch in (outputs or {}).values():
        for index, output in enumerate(batch.outputs):
            logprobs = batch.packed_logprobs and batch.packed_logprobs.slice_request(
                index
            )
            clients[output.request_id].receive(output, logprobs)


def run_at_random(config, seed):
    rng = random.Random(seed)
    has_window = rng.random() < 0.3
    num_blocks = rng.choice([14, 18, 60]) * (1 + has_window)
    core = Core(config, num_blocks, rng, has_window)
    scheduler, worker = core.scheduler, core.model_executor
    scheduler.max_num_scheduled_tokens = rng.choice([7, 16, 64])
    shared = rng.choices(range(VOCAB_SIZE), k=8)
    while len(shared) < 30:  # So a prompt can hit blocks that a burst filled.
        shared.append(next_token(shared))
    clients = {str(i): random_client(rng, shared) for i in range(rng.choice([3, 10]))}
    capabilities = core.capabilities, Capabilities(why_none="model_changed")

    for now in range(1000):
        for req_id, client in clients.items():
            if now == client.arrives:
                core.add(req_id, client.prompt, client.params)
                if client.fails_at is not None:
                    worker.fails_at[req_id] = client.fails_at
            if now == client.aborts and client.finish is None:
                core.abort_requests([req_id])
                client.finish = "abort"
        if rng.random() < 0.02:
            assert scheduler.reset_prefix_cache(reset_running_requests=True)
        elif rng.random() < 0.03 and scheduler.running:
            scheduler._preempt_request(scheduler.running.pop(), 0.0)
        if now >= 20 and not core.is_busy:
            break
        scheduler._fixed_steps = rng.choice([1, 2, 3, 5, 8, 32])
        core.capabilities = rng.choices(capabilities, [19, 1])[0]
        step(core, clients)
        worker.seen["preemptions"] += any(
            request.num_preemptions for request in scheduler.requests.values()
        )

    for client in clients.values():
        tokens, finish = client.expected()
        if client.finish == "abort":
            tokens, finish = tokens[: len(client.tokens)], "abort"
        assert (client.tokens, client.finish) == (tokens, finish)
        worker.seen[finish] += 1
    assert scheduler.kv_cache_manager.block_pool.get_num_free_blocks() == num_blocks - 1
    assert not any(
        [scheduler.requests, scheduler._least_samplers, scheduler._handovers]
    )
    assert not worker.rows
    return worker.seen


@pytest.mark.parametrize("method", [None, "ngram", "draft_model"])
def test_every_client_gets_its_own_tokens_however_turns_fall(config_for, method):
    seen = Counter()
    for seed in range(100):
        try:
            seen += run_at_random(config_for(method), seed)
        except Exception as error:
            error.add_note(f"with seed {seed}")
            raise
    wanted = ["bursts", "splits", "early parts", "parked steps", "steps with no token"]
    wanted += ["cache hits", "preemptions", "stop", "length", "abort", "error"]
    assert [event for event in wanted if seen[event] < 10] == []


def count_calls_in_a_turn(config, num_waiting):
    """Python calls while the batch is full, and has a request on vLLM's path."""
    core, clients = Core(config, 200, random.Random(0)), {}
    for index in range(config.scheduler_config.max_num_seqs + num_waiting):
        params = SamplingParams(max_tokens=40, logprobs=None if index else 25)
        clients[str(index)] = Client([5, 6], params, 0, None, None)
        core.add(str(index), [5, 6], params)
    for _ in range(4):
        step(core, clients)
    calls, num_splits = [], core.model_executor.seen["splits"]
    # A tuple is otherwise hashed in C, where a scan of the queue would not show.
    with patch.object(SamplerKind, "__hash__", lambda kind: tuple.__hash__(kind)):
        sys.setprofile(lambda *event: calls.append(None))
        try:
            step(core, clients)
            step(core, clients)
        finally:
            sys.setprofile(None)
    assert core.model_executor.seen["splits"] > num_splits
    return len(calls)


def test_a_turns_work_does_not_grow_with_the_queue(config_for):
    few, many = (count_calls_in_a_turn(config_for(None), n) for n in (5, 2000))
    assert many < 1.1 * few


def test_the_docs_trace_real_turns(config_for):
    core = Core(config_for(None), 60, random.Random(0))
    core.capabilities = replace(core.capabilities, max_tokens=64)
    scheduler, clients, rows = core.scheduler, {}, []
    schedule, settle = scheduler.schedule, scheduler.update_from_output

    def note(event):
        request = scheduler.requests.get("A")
        books = ["finished", "", ""]
        if request and not request.is_finished():
            (blocks,) = scheduler.kv_cache_manager.get_block_ids("A")
            books = request.num_output_tokens, request.num_computed_tokens, len(blocks)
        rows.append("| " + " | ".join(map(str, [event, *books])) + " |")

    def noting_schedule(*args):
        turn = schedule(*args)
        if words := [
            ("a burst of " if segment.is_burst else "a step of ")
            + " and ".join(
                f"{id_} x{n}" if segment.is_burst else id_
                for id_, n in zip(segment.req_ids, segment.num_steps)
            )
            for segment in turn.plan.segments
        ]:
            note("Plan " + ", then ".join(words))
        return turn

    def noting_settle(*args):
        outputs = settle(*args)
        sent = [each for batch in outputs.values() for each in batch.outputs]
        if words := [f"{len(o.new_token_ids)} of {o.request_id}" for o in sent]:
            note("Settle " + " and ".join(words))
        return outputs

    scheduler.schedule, scheduler.update_from_output = noting_schedule, noting_settle
    for now in range(12):
        for req_id, arrives, prompt_len, max_tokens in [
            ("A", 0, 6, 11),
            ("B", 2, 5, 3),
        ]:
            if now == arrives:
                params = SamplingParams(temperature=0, max_tokens=max_tokens)
                clients[req_id] = Client([1] * prompt_len, params, now, None, None)
                core.add(req_id, [1] * prompt_len, params)
        step(core, clients)

    table = "\n".join(rows)
    assert [len(client.tokens) for client in clients.values()] == [11, 3]
    assert table in (Path(__file__).parents[2] / "docs/turns.md").read_text(), table
