"""The reasons for vLLM's own path that show only once the model is loaded."""

from vllm.v1.attention.backends.triton_attn import TritonAttentionMetadataBuilder
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode.dflash.speculator import DFlashSpeculator
from vllm.v1.worker.gpu.spec_decode.dflash2.speculator import DFlash2Speculator
from vllm.v1.worker.gpu.spec_decode.dspark.speculator import DSparkSpeculator
from vllm.v1.worker.gpu.spec_decode.eagle.speculator import EagleSpeculator
from vllm.v1.worker.gpu.spec_decode.mtp.speculator import MTPSpeculator
from vllm.v1.worker.gpu.spec_decode.ngram.speculator import NgramGPUSpeculator
from vllm.v1.worker.gpu.spec_decode.standalone_ar.speculator import (
    StandaloneARSpeculator,
)

from vllm_overlay.reasons import Reason, first_unmet
from vllm_overlay.worker.adapters import Adapters, find_adapters
from vllm_overlay.worker.graphs.forward import manager_of

# The same methods name subclasses of these for some models.
_SPECULATORS = (
    NgramGPUSpeculator,
    StandaloneARSpeculator,
    EagleSpeculator,
    MTPSpeculator,
    DFlashSpeculator,
    DFlash2Speculator,
    DSparkSpeculator,
)


def _adapters_for_graphs(runner: GPUModelRunner) -> Adapters | Reason:
    adapters, speculator = find_adapters(runner), runner.speculator
    is_known = speculator is None or type(speculator) in _SPECULATORS
    return adapters if is_known or adapters is Reason.MODEL_TYPE else Reason.SPECULATION


def allows_ragged_graphs(runner: GPUModelRunner) -> bool:
    adapters = _adapters_for_graphs(runner)
    return (
        isinstance(adapters, Adapters)
        and adapters.state.allows_ragged_graphs()
        and all(adapter.has_ragged_graphs for adapter in adapters.attention)
    )


def adapters_for_bursts(runner: GPUModelRunner) -> Adapters | Reason:
    sampler = runner.sampler
    if isinstance(adapters := _adapters_for_graphs(runner), Reason):
        return adapters
    reason = first_unmet(
        # vLLM's own processors are logit bias, penalties and bad words.
        custom_sampler=type(sampler) is Sampler and len(sampler.logits_processors) == 3,
        sharded_sampling=runner.batch_sharder is None,
    )
    return reason or _why_blocks_are_stock(runner) or adapters


def _why_blocks_are_stock(runner: GPUModelRunner) -> Reason | None:
    """DFlash's attention is not causal, and may have a backend of its own."""
    from vllm.v1.attention.backends.flash_attn import FlashAttentionMetadataBuilder

    if not isinstance(drafter := runner.speculator, DFlashSpeculator):
        return None
    builders = {
        type(group.get_metadata_builder(0))
        for groups in drafter.attn_groups
        for group in groups
    }
    return first_unmet(
        attention_backend=builders
        <= {FlashAttentionMetadataBuilder, TritonAttentionMetadataBuilder},
        # It drafts from the graphs for decoding, after a ragged step too.
        no_full_graphs=manager_of(runner).cudagraph_mode.separate_routine(),
    )
