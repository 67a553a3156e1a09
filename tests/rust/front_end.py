"""vLLM's Rust front end, on an engine that follows a script."""

import contextlib
import copy
import dataclasses
import socket
import threading

import httpx
import msgspec
import zmq
from vllm.utils.network_utils import get_open_zmq_ipc_path, make_zmq_listener
from vllm.v1.engine import (
    EngineCoreReadyResponse,
    EngineCoreRequest,
    EngineCoreRequestType,
)
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder
from vllm.v1.utils import RustFrontendProcessManager

from tests.patches.front_end import arguments_for, scripted_outputs
from tests.support.rust import BINARY

_READY = dict(
    max_model_len=1024,
    dtype="float32",
    vllm_version="scripted",
    instance_id="scripted",
    dp_stats_address=None,
    data_parallel_rank=0,
    supports_lora=False,
    max_loras=0,
)


class RustFrontEnd:
    def __init__(self, folder, tokenizer):
        self._tokenizer, self._args = tokenizer, arguments_for(folder, tokenizer)
        self._script = [], [1]
        self._client = None

    def script(self, text, bursts=(1,)):
        self._script = self._tokenizer.encode(text), bursts

    def post(self, path, body):
        response = self._client.post(path, json=body)
        assert response.is_success, response.text
        return response.text

    @contextlib.contextmanager
    def running(self, tool_parser=None, reasoning_parser="", **template):
        args = copy.copy(self._args)
        args.tool_call_parser, args.reasoning_parser = tool_parser, reasoning_parser
        args.enable_auto_tool_choice = tool_parser is not None
        args.default_chat_template_kwargs = template or None
        http = socket.create_server(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{http.getsockname()[1]}"
        inputs = make_zmq_listener(get_open_zmq_ipc_path(), zmq.ROUTER)
        outputs = make_zmq_listener(get_open_zmq_ipc_path(), zmq.PULL)
        process = RustFrontendProcessManager(
            str(BINARY), http, args, inputs, outputs, 0, 1, 1
        )
        context = zmq.Context()
        addresses = context, inputs.address, outputs.address
        engine = threading.Thread(target=self._serve, args=addresses)
        engine.start()
        try:
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
                self._client = client
                yield
        finally:
            process.shutdown(timeout=0)
            context.term()
            engine.join()

    def _serve(self, context, input_address, output_address):
        decoder, encoder = MsgpackDecoder(EngineCoreRequest), MsgpackEncoder()
        ones = {
            field.name: 1
            for field in dataclasses.fields(EngineCoreReadyResponse)
            if field.default is field.default_factory is dataclasses.MISSING
        }
        with (
            contextlib.suppress(zmq.ContextTerminated),
            context.socket(zmq.DEALER) as inputs,
            context.socket(zmq.PUSH) as outputs,
        ):
            inputs.identity, inputs.linger, outputs.linger = bytes(2), 0, 0
            inputs.connect(input_address)
            outputs.connect(output_address)
            inputs.send(
                msgspec.msgpack.encode(EngineCoreReadyResponse(**ones | _READY))
            )
            while True:
                kind, *frames = inputs.recv_multipart()
                if kind == EngineCoreRequestType.ADD.value:
                    for batch in scripted_outputs(
                        decoder.decode(frames), *self._script
                    ):
                        outputs.send_multipart(encoder.encode(batch))
