"""Measures the CPU time that a token costs the vLLM which this process imports.

It answers each line of input, `WORKLOAD BURST`, with a figure in microseconds.
"""

import asyncio
import contextlib
import functools
import multiprocessing
import os
import socket
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import aiohttp
import numpy as np
import transformers as hf
from vllm import LLM, SamplingParams
from vllm.entrypoints.launchers.launcher import serve_http
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.engine.core_client import EngineCoreClient
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.outputs import LogprobsLists
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from tests.patches.front_end import TASKS, FrontEnd, ScriptedCore
from tests.patches.workloads import (
    MARKERS,
    NUM_REQUESTS,
    NUM_TOKENS,
    PROMPT_IDS,
    TOKENIZER,
    WORKLOADS,
)


class BatchedCore(ScriptedCore):
    """Waits for a whole batch, and sends each request a token and then bursts.

    Messages are encoded and decoded as for a real engine. `own_time` is the CPU time
    that would have been the engine's.
    """

    def __init__(self):
        super().__init__()
        self.engine_ranks_managed = [0]
        self.burst, self.own_time, self._batch = 1, 0.0, []
        self._encoder = MsgpackEncoder()
        self._decoder = MsgpackDecoder(EngineCoreOutputs)

    def get_supported_tasks(self):
        return TASKS

    def add_request(self, request):
        self._encoder.encode(request)
        self._batch.append(request)
        if len(self._batch) == NUM_REQUESTS:
            began = time.thread_time()
            ends = [*range(1, len(self.token_ids), self.burst), len(self.token_ids)]
            for start, end in zip([0, *ends], ends):
                frames = self._encoder.encode(self._turn(start, end))
                self._outputs.put_nowait(list(frames))
            self._batch.clear()
            self.own_time += time.thread_time() - began

    def _turn(self, start, end):
        burst = self.token_ids[start:end]
        reason = FinishReason.LENGTH if end == len(self.token_ids) else None
        outputs = [
            EngineCoreOutput(request.request_id, burst, finish_reason=reason)
            for request in self._batch
        ]
        logprobs = None
        if top := self._batch[0].sampling_params.logprobs:
            ids = np.tile(burst, NUM_REQUESTS)[:, None] + [0, *range(top)]
            logprobs = LogprobsLists(
                ids,
                np.float32(-0.37) * (1 + ids - ids[:, :1]).astype(np.float32),
                np.ones(len(ids), np.int64),
                list(range(0, len(ids) + 1, len(burst))),
            )
        return EngineCoreOutputs(
            outputs=outputs, scheduler_stats=SchedulerStats(), packed_logprobs=logprobs
        )

    def get_output(self):
        return self._decoder.decode(self._outputs.get_nowait())

    def abort_requests(self, request_ids):
        assert not request_ids

    async def add_request_async(self, request):
        self.add_request(request)

    async def get_output_async(self):
        for _ in range(3):  # The server keeps up, and so merges no outputs.
            await asyncio.sleep(0)
        return self._decoder.decode(await self._outputs.get())

    def dp_engines_running(self):
        return False

    def reset_mm_cache(self):
        pass


def read_streams(url, body):
    """The client, which has a process of its own."""

    async def read(session):
        async with session.post(url, json=body) as reply:
            text = await reply.text()
            assert reply.ok, text
            assert '"error":{' not in text, text

    async def read_all():
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(connector=connector) as session:
            await asyncio.gather(*(read(session) for _ in range(NUM_REQUESTS)))

    asyncio.run(read_all())


@contextlib.contextmanager
def serving(front_end):
    """Yields the URL. Requests are answered only while `front_end.run` runs."""

    async def begin():
        return asyncio.create_task(serve_http(front_end.app, listener))

    with socket.create_server(("127.0.0.1", 0), backlog=NUM_REQUESTS) as listener:
        server = front_end.run(begin())
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        front_end.app.state.server.should_exit = True
        front_end.run(front_end.run(asyncio.wait_for(server, None)))


def microseconds_a_token(core, run):
    began = time.process_time() - core.own_time
    run()
    seconds = time.process_time() - core.own_time - began
    return 1e6 * seconds / NUM_REQUESTS / len(core.token_ids)


def main(results):
    client = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
    client.submit(int).result()  # It forks now, before there are threads.
    tokenizer = hf.AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.add_tokens(MARKERS)
    folder = tempfile.TemporaryDirectory()
    front_end = FrontEnd(folder.name, tokenizer, BatchedCore(), log_stats=True)
    front_end.restart()

    async def stream(url, body):
        body = dict(model="model", stream=True, temperature=0, **body)
        await asyncio.wrap_future(client.submit(read_streams, url, body))

    def start(workload):
        if workload.path:
            front_end.restart(**workload.parsers)
            path = url + workload.path
            return front_end.core, lambda: front_end.run(stream(path, workload.body))
        core = BatchedCore()
        with mock.patch.object(EngineCoreClient, "make_client", return_value=core):
            llm = LLM(folder.name)
        prompts = [{"prompt_token_ids": PROMPT_IDS}] * NUM_REQUESTS
        params = SamplingParams(**workload.body)
        return core, lambda: llm.generate(prompts, params, use_tqdm=False)

    @functools.lru_cache(1)
    def prepare(name):
        """The workload's core, and a function that runs it."""
        core, run = start(WORKLOADS[name])
        token_ids = tokenizer.encode(WORKLOADS[name].text)[:NUM_TOKENS]
        core.token_ids = token_ids[:2]
        run()  # The first requests fill caches.
        core.token_ids = token_ids
        return core, run

    with client, folder, serving(front_end) as url:
        for name, burst in map(str.split, sys.stdin):
            core, run = prepare(name)
            core.burst = int(burst)
            print(microseconds_a_token(core, run), file=results, flush=True)
    front_end.close()


if __name__ == "__main__":
    with open(os.devnull, "w") as log, contextlib.redirect_stdout(log):
        main(sys.__stdout__)
