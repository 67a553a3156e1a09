"""vLLM's whole API server, in this process, on an engine core that follows a script."""

import asyncio
import itertools
from unittest import mock

import httpx
import numpy as np
import transformers as hf
import uvloop
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.app import build_app
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core_client import EngineCoreClient
from vllm.v1.outputs import LogprobsLists, SamplingMaskLists

from tests.support.models import EOS, TEXT

TASKS = ("generate",)


def scripted_outputs(request, token_ids, bursts):
    token_ids = [*token_ids, EOS][: request.sampling_params.max_tokens]
    reason = FinishReason.STOP if token_ids[-1] == EOS else FinishReason.LENGTH
    sizes, start = itertools.cycle(bursts), 0
    while start < len(token_ids):
        end = start + next(sizes)
        burst = token_ids[start:end]
        positions = np.arange(start, start + len(burst))
        output = EngineCoreOutput(
            request.request_id,
            burst,
            finish_reason=reason if end >= len(token_ids) else None,
            new_sampling_mask=SamplingMaskLists(positions, np.arange(len(burst) + 1)),
        )
        logprobs = LogprobsLists(
            np.array(burst)[:, None],
            -1 - positions[:, None].astype(np.float32),
            np.ones_like(positions),
            [0],
        )
        if request.sampling_params.logprobs is None:
            logprobs = None
        yield EngineCoreOutputs(outputs=[output], packed_logprobs=logprobs)
        start = end


class ScriptedCore:
    """Answers every request with `token_ids` and then EOS.

    `bursts` gives the size of each output, in a cycle. The API server gets to run after
    every `lag` outputs, and merges those that it finds waiting.
    """

    def __init__(self):
        self.resources = mock.Mock(engine_dead=False)
        self.token_ids, self.bursts, self.lag = [], [1], 1
        self._outputs = asyncio.Queue()
        self._count = 0

    async def get_supported_tasks_async(self):
        return TASKS

    async def add_request_async(self, request):
        for outputs in scripted_outputs(request, self.token_ids, self.bursts):
            self._outputs.put_nowait(outputs)

    async def get_output_async(self):
        self._count += 1
        if self._count % self.lag == 0:
            for _ in range(4):  # An output passes through several tasks.
                await asyncio.sleep(0)
        return await self._outputs.get()

    async def abort_requests_async(self, request_ids):
        """The rest of the script still comes, as steps that were in flight do."""

    def shutdown(self, *args, **kwargs):
        pass


def arguments_for(folder, tokenizer):
    """`vllm serve`'s, for a model with no weights that is saved in `folder`."""
    tokenizer.save_pretrained(folder)
    config = TEXT | dict(vocab_size=len(tokenizer))
    hf.Qwen3Config(**config, architectures=["Qwen3ForCausalLM"]).save_pretrained(folder)
    flags = f"--model {folder} --served-model-name model --enable-scale-out"
    return make_arg_parser(FlexibleArgumentParser()).parse_args(flags.split())


class FrontEnd:
    def __init__(self, folder, tokenizer, core=None, log_stats=False):
        self._args = arguments_for(folder, tokenizer)
        config = AsyncEngineArgs.from_cli_args(self._args).create_engine_config()
        self.tokenizer = tokenizer
        self.core = core or ScriptedCore()
        with mock.patch.object(
            EngineCoreClient, "make_async_mp_client", return_value=self.core
        ):
            self.llm = AsyncLLM(config, None, log_stats=log_stats, log_requests=False)
        self.app = build_app(self._args, TASKS, config.model_config)
        self._client = httpx.AsyncClient(
            transport=httpx.ASGITransport(self.app), base_url="http://in-process"
        )
        self._runner = asyncio.Runner(loop_factory=uvloop.new_event_loop)
        self.run = self._runner.run

    def restart(self, tool_parser=None, reasoning_parser="", interval=1, **template):
        """As if the server had been started with these flags."""
        args = self._args
        args.tool_call_parser = tool_parser
        args.enable_auto_tool_choice = tool_parser is not None
        args.structured_outputs_config.reasoning_parser = reasoning_parser
        args.default_chat_template_kwargs = template
        self.llm.scheduler_config.stream_interval = interval
        self.llm.output_processor.stream_interval = interval
        self.run(init_app_state(self.llm, self.app.state, args, TASKS))

    def script(self, text, bursts=(1,), lag=1):
        self.core.token_ids = self.tokenizer.encode(text)
        self.core.bursts, self.core.lag = bursts, lag

    def post(self, path, body):
        response = self.run(self._client.post(path, json=body))
        assert response.is_success, response.text
        return response.text

    def close(self):
        self.llm.shutdown()
        self._runner.close()
