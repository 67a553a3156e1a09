"""What vLLM asks about the device, and the settings that the host platform supports."""

from typing import TYPE_CHECKING, Any

import torch
from vllm.platforms.interface import Platform, PlatformEnum

if TYPE_CHECKING:
    from vllm.config import VllmConfig

WORKER_CLASS = "vllm_overlay.host.worker.HostWorker"
_MAX_GRAPH_WORK = 1 << 34  # multiply-adds


class HostPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = "cpu"  # vLLM passes both of these to torch.device.
    device_type = "cpu"
    dist_backend = "gloo"
    simple_compile_backend = "eager"
    ray_device_key = "GPU"  # A cluster must be told that it has some.
    ray_noset_device_env_vars = ["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"]  # noqa: RUF012

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        return [torch.float32]  # Triton's interpreter has no bfloat16 arithmetic.

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode, CUDAGraphMode
        from vllm.config.utils import is_runtime_default

        compilation = vllm_config.compilation_config
        compilation.mode = CompilationMode.NONE
        if is_runtime_default(compilation.cudagraph_mode):
            compilation.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY
        vllm_config.kernel_config.enable_jit_warmup = False  # Nothing is compiled.

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = WORKER_CLASS

    def get_cudagraph_capture_defaults(self, vllm_config: "VllmConfig") -> Any:
        from vllm.config.compilation import CUDAGraphCaptureDefaults

        from vllm_overlay.graph_sizes import work_per_token

        # Emulated graphs share no memory, and are slow to capture.
        num_layers = vllm_config.model_config.get_total_num_hidden_layers()
        num_tokens = _MAX_GRAPH_WORK // (work_per_token(vllm_config) * num_layers)
        return CUDAGraphCaptureDefaults(
            max_prefill_tokens=min(1 << (num_tokens | 32).bit_length() - 1, 2048),
            max_decode_requests=32,
        )

    @classmethod
    def get_prefill_cudagraph_capture_grid(
        cls, max_tokens: int, dense_head: bool = False
    ) -> list[int]:
        return cls.get_decode_cudagraph_capture_grid(max_tokens)

    @classmethod
    def get_decode_cudagraph_capture_grid(cls, max_requests: int) -> list[int]:
        # Capturing is slow here, so the grid is coarse.
        powers = (1 << n for n in range(max_requests.bit_length()))
        return sorted({*powers, max_requests} - {0})

    @classmethod
    def verify_quantization(cls, quant: str) -> None:
        if quant != "fp8_per_channel":
            raise ValueError(
                f"The host platform has no kernels for {quant}. Use fp8_per_channel."
            )
        from vllm.model_executor.layers.quantization import get_quantization_config

        config: Any = get_quantization_config(quant)
        config.get_supported_act_dtypes = lambda *args: [torch.float32]

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: Any = None
    ) -> str:
        if attn_selector_config.use_mla:
            return "vllm_overlay.host.latent_attention.HostMLABackend"
        return "vllm_overlay.host.attention.HostAttentionBackend"

    @classmethod
    def get_mla_prefill_backend_cls(cls, mla_selector_config: Any) -> Any:
        from vllm_overlay.host.latent_attention import HostMLAPrefill

        return HostMLAPrefill

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "vllm_overlay.host.communicator.HostCommunicator"

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return "vllm_overlay.host.lora.make_punica_wrapper"

    def is_sleep_mode_available(self) -> bool:
        return True

    @classmethod
    def support_static_graph_mode(cls) -> bool:
        return True

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def is_current_stream_capturing(cls) -> bool:
        return torch.cuda.is_current_stream_capturing()

    @classmethod
    def current_stream(cls) -> torch.cuda.Stream:
        return torch.cuda.current_stream()

    @classmethod
    def graph_pool_handle(cls) -> tuple[int, int]:
        return torch.cuda.graph_pool_handle()

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "host"

    @classmethod
    def get_current_memory_usage(cls, device: Any = None) -> float:
        return 0

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return 1

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        """There is one device."""

    @classmethod
    def import_kernels(cls) -> None:
        """The wheel's compiled kernels need a CUDA driver."""

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        """`torch.manual_seed` has already seeded the CPU."""
