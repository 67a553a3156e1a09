"""vLLM's GPU worker, with its model runner built on the CPU."""

import contextlib
from typing import Any

import torch

from vllm_overlay.host import shims

shims.install()  # Before the imports below bind torch's stream and event classes.

from vllm.platforms import PlatformEnum
from vllm.utils import torch_utils
from vllm.v1.kv_offload.cpu.platforms.factory import DeviceRuntimeFactory
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.gpu import buffer_utils, ubatch_utils

from vllm_overlay.host import context_kv, layers, meter
from vllm_overlay.host.memory import MappedBuffer, spoil
from vllm_overlay.host.turn_meter import TurnMeter

DEFAULT_KV_CACHE_BYTES = 1 << 30


class _CurrentStream:
    @property
    def value(self) -> torch.cuda.Stream:
        return torch.cuda.current_stream()

    @value.setter
    def value(self, stream: torch.cuda.Stream) -> None:
        """The emulator keeps track."""


layers.install()
context_kv.install()
DeviceRuntimeFactory.register(
    PlatformEnum.OOT, "vllm_overlay.host.offloading", "HostRuntime"
)
shims.replace(buffer_utils, NonUvaBuffer=MappedBuffer)
# vLLM caches the current stream by wrapping the function that the shims replace.
shims.replace(torch_utils, _current_stream_tls=_CurrentStream())
# There are no SMs to set aside for communication.
shims.replace(ubatch_utils, create_sm_control_context=contextlib.nullcontext)


class HostWorker(gpu_worker.Worker):
    _turn_meter: TurnMeter | None = None
    _times_logits = False

    def init_device(self) -> None:
        self.device = torch.device("cpu")
        gpu_worker.init_worker_distributed_environment(
            self.vllm_config,
            self.rank,
            self.distributed_init_method,
            self.local_rank,
            "gloo",
        )
        torch_utils.set_random_seed(self.model_config.seed)
        self._init_workspace_and_model_runner()
        # It only warms up the allocator, and takes minutes in the interpreter.
        shims.replace(self.model_runner, _dummy_sampler_run=shims.nothing)

    def load_model(self, **options: Any) -> None:
        super().load_model(**options)
        # The one large piece of device work that stock runs eagerly. It is wrapped
        # before the capture, since the overlay leaves a model that changes after it.
        state = self.model_runner.model_state
        compute = state.compute_sample_logits
        timed = meter.device_work()(compute)
        shims.replace(
            state,
            compute_sample_logits=lambda x: (timed if self._times_logits else compute)(
                x
            ),
        )

    def determine_available_memory(self) -> int:
        return self.cache_config.kv_cache_memory_bytes or DEFAULT_KV_CACHE_BYTES

    def _maybe_get_memory_pool_context(self, tag: str) -> Any:
        return contextlib.nullcontext()

    @torch.inference_mode()
    def sleep(self, level: int = 1) -> None:
        """Nothing is freed, but what a GPU would lose is lost."""
        torch.accelerator.synchronize()
        runner = self.model_runner
        for cache in runner.kv_caches:
            cache.zero_()
        lost = self._discardable_parameters(runner.model) if level == 2 else set()
        for parameter in self._get_sleep_parameters(runner.model).values():
            if parameter.untyped_storage().data_ptr() in lost:
                spoil(parameter)

    def wake_up(self, tags: list[str] | None = None) -> None:
        pass

    def execute_model(self, scheduler_output: Any) -> Any:
        if self._turn_meter is None:
            return super().execute_model(scheduler_output)
        self._turn_meter.begin_turn(scheduler_output)
        with self._turn_meter.launching():
            return super().execute_model(scheduler_output)

    def sample_tokens(self, grammar_output: Any) -> Any:
        with (
            self._turn_meter.launching()
            if self._turn_meter
            else contextlib.nullcontext()
        ):
            return super().sample_tokens(grammar_output)

    def start_meter(self, mode: str) -> None:
        """`mode` is "count" or "time"."""
        self._turn_meter = TurnMeter(
            mode == "count", self.parallel_config.world_size == 1
        )
        if queue := getattr(self.model_runner, "launches", None):
            # Steps with a grammar are launched while their output is awaited.
            submit, follow = queue.submit, self._turn_meter.follow
            shims.replace(queue, submit=lambda job: submit(follow(job)))
        self._times_logits = mode == "time"

    def stop_meter(self) -> dict[str, float]:
        assert self._turn_meter is not None
        self._times_logits = False
        if queue := getattr(self.model_runner, "launches", None):
            del queue.submit
        totals, self._turn_meter = self._turn_meter.totals(), None
        return totals
