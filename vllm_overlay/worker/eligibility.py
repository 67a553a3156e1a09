"""The reasons for vLLM's own path that show only once the model is loaded."""

from vllm.config import VllmConfig
from vllm.v1.attention.backends.triton_attn import TritonAttentionMetadataBuilder
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.sample.batch_shard import batch_sharded_sampling_enabled
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode.dflash.speculator import DFlashSpeculator
from vllm.v1.worker.gpu.spec_decode.dflash2.speculator import DFlash2Speculator
from vllm.v1.worker.gpu.spec_decode.dspark.speculator import DSparkSpeculator
from vllm.v1.worker.gpu.spec_decode.eagle.speculator import EagleSpeculator
from vllm.v1.worker.gpu.spec_decode.mtp.speculator import MTPSpeculator
from vllm.v1.worker.gpu.spec_decode.ngram.speculator import NgramGPUSpeculator

from vllm_overlay.reasons import Reason, unmet
from vllm_overlay.worker.adapters import find_adapters, reasons_against_adapters
from vllm_overlay.worker.graphs.forward import manager_of

# The same methods name subclasses of these for some models.
_SPECULATORS = (
    NgramGPUSpeculator,
    EagleSpeculator,
    MTPSpeculator,
    DFlashSpeculator,
    DFlash2Speculator,
    DSparkSpeculator,
)


def _can_capture(speculator: object) -> bool:
    if speculator is None or type(speculator) in _SPECULATORS:
        return True
    # This loads vLLM's compiler passes, which a warm start otherwise goes without.
    from vllm.v1.worker.gpu.spec_decode.standalone_ar.speculator import (
        StandaloneARSpeculator,
    )

    return type(speculator) is StandaloneARSpeculator


def _reasons_against_graphs(runner: GPUModelRunner) -> list[Reason]:
    return reasons_against_adapters(runner) + unmet(
        speculation=_can_capture(runner.speculator)
    )


def allows_ragged_graphs(runner: GPUModelRunner) -> bool:
    if _reasons_against_graphs(runner):
        return False
    adapters = find_adapters(runner)
    return adapters.state.allows_ragged_graphs() and all(
        adapter.has_ragged_graphs for adapter in adapters.attention
    )


def models_reasons_against_bursts(
    runner: GPUModelRunner, config: VllmConfig
) -> list[Reason]:
    """`config` is the server's. A dry start's runner has one for a single GPU."""
    sampler = runner.sampler
    sampling = unmet(
        # vLLM's own processors are logit bias, penalties and bad words.
        custom_sampler=type(sampler) is Sampler and len(sampler.logits_processors) == 3,
        sharded_sampling=not batch_sharded_sampling_enabled(config, runner.model),
    )
    return _reasons_against_graphs(runner) + sampling + _reasons_against_blocks(runner)


def _reasons_against_blocks(runner: GPUModelRunner) -> list[Reason]:
    """DFlash's attention is not causal, and may have a backend of its own."""
    from vllm.v1.attention.backends.flash_attn import FlashAttentionMetadataBuilder

    if not isinstance(drafter := runner.speculator, DFlashSpeculator):
        return []
    builders = {
        type(group.get_metadata_builder(0))
        for groups in drafter.attn_groups
        for group in groups
    }
    return unmet(
        attention_backend=builders
        <= {FlashAttentionMetadataBuilder, TritonAttentionMetadataBuilder},
        # It drafts from the graphs for decoding, after a ragged step too.
        no_full_graphs=manager_of(runner).cudagraph_mode.separate_routine(),
    )
