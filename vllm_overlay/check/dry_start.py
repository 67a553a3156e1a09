"""Starts vLLM's engine with no weights, as far as the point where it sizes its cache.

By then it has built the model and chosen its attention backends, so the runner can be
asked what the server would ask it.
"""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from vllm import EngineArgs
from vllm.config import (
    ModelConfig,
    OffloadConfig,
    ParallelConfig,
    PrefetchOffloadConfig,
    UVAOffloadConfig,
    VllmConfig,
    set_current_vllm_config,
)
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.usage.usage_lib import UsageContext
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.core.kv_cache_config_builder import get_kv_cache_config_builder
from vllm.v1.core.kv_cache_planning import get_kv_cache_groups_from_builder
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.uniproc_executor import UniProcExecutor
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_overlay.errors import OverlayError

_LOAD_FORMAT = "overlay-meta"
_NUM_BLOCKS = 2
# These would need other GPUs or machines, or real weights. `support.py` judges them
# from the config alone, so the dry start goes without.
_LEFT_OUT = {
    *(
        field.name
        for config in (
            ParallelConfig,
            OffloadConfig,
            UVAOffloadConfig,
            PrefetchOffloadConfig,
        )
        for field in dataclasses.fields(config)
    ),
    *("data_parallel_start_rank", "data_parallel_address"),
    *("kv_transfer_config", "ec_transfer_config", "kv_offloading_size"),
    *("weight_transfer_config", "model_share_config", "model_loader_extra_config"),
    *("enable_sleep_mode", "sleep_mode_offload_cudagraph"),
    *("enable_lora", "enable_tower_connector_lora", "default_mm_loras"),
}


@register_model_loader(_LOAD_FORMAT)
class _MetaLoader(DummyModelLoader):
    """Its weights have shapes, and no memory."""

    def load_model(
        self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = ""
    ) -> torch.nn.Module:
        assert isinstance(model_config.dtype, torch.dtype)
        with set_default_torch_dtype(model_config.dtype), torch.device("meta"):
            return self.create_model(vllm_config, model_config, prefix).eval()


class _FarEnough(Exception):
    """Ends the start, and carries its answer out."""


def make_config(args: EngineArgs, usage: UsageContext) -> VllmConfig:
    return copy.deepcopy(args).create_engine_config(usage)  # It changes its arguments.


def ask_dry_runner[Answer](
    args: EngineArgs, usage: UsageContext, ask: Callable[[GPUModelRunner], Answer]
) -> Answer:
    """It runs on one GPU, of which it takes a few buffers' worth."""

    class DryExecutor(UniProcExecutor):
        def determine_available_memory(self) -> NoReturn:
            runner = self.driver_worker.model_runner
            with set_current_vllm_config(self.vllm_config):
                _initialize_least_cache(runner)
                raise _FarEnough(ask(runner))

    config = make_config(_for_one_gpu(args), usage)
    try:
        EngineCore(config, DryExecutor, collect_stats=False)
    except _FarEnough as stop:
        return stop.args[0]
    raise OverlayError("The model has no KV cache, so it has nothing to decode from.")


def _initialize_least_cache(runner: GPUModelRunner) -> None:
    config, layers = runner.vllm_config, runner.get_kv_cache_layer_configs()
    builder = get_kv_cache_config_builder(config)
    groups = get_kv_cache_groups_from_builder(builder, config, layers)
    cache = builder.get_kv_cache_config_from_groups(config, groups, _NUM_BLOCKS)
    runner.initialize_kv_cache(cache, is_profiling=True)


def _for_one_gpu(args: EngineArgs) -> EngineArgs:
    kept: dict[str, Any] = {
        field.name: getattr(args, field.name)
        for field in dataclasses.fields(args)
        if field.init and field.name not in _LEFT_OUT
    }
    kept["load_format"] = _LOAD_FORMAT
    kept["gpu_memory_utilization"] = 0.001  # A server may be running on this GPU.
    return EngineArgs(**kept)
