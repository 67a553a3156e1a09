"""What stock vLLM looks up at every step, and the overlay's graphs freeze.

RL trainers replace some of it after start-up, to ban tokens for example. Python that
was put there may keep state, so capturing again would be no answer. Two fingerprints
are equal unless something was replaced.
"""

from operator import attrgetter
from typing import Any

import torch
from vllm.lora.layers import LogitsProcessorWithLoRA, VocabParallelEmbeddingWithLoRA
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

_HEADS = (
    *(LogitsProcessor, LogitsProcessorWithLoRA),
    *(VocabParallelEmbedding, VocabParallelEmbeddingWithLoRA),
)
_around_the_model = attrgetter(
    *("prepare_inputs", "prepare_attn", "sample", "postprocess_sampled"),
    *("model_state.prepare_inputs", "model_state.compute_sample_logits"),
    *("model.compute_logits", "rejection_sampler", "speculator"),
    *("sampler.__call__", "sampler.sample", "sampler.apply_sampling_params"),
)


def forward_fingerprint(runner: GPUModelRunner) -> tuple[Any, ...]:
    """Stock calls the model for a step with prompts, where we have a ragged graph."""
    return _module_fingerprint(runner.model)


class StepFingerprint:
    """Of the code that the prepare, sampling and draft graphs stand in for."""

    def __init__(self, runner: GPUModelRunner) -> None:
        self._runner = runner
        self._heads = [
            (parent, name)
            for parent in runner.model.modules()
            for name, child in parent._modules.items()
            if isinstance(child, _HEADS)
        ]
        self._captured = self._take()

    def has_changed(self) -> bool:
        return self._take() != self._captured

    def _take(self) -> tuple[Any, ...]:
        runner: Any = self._runner
        return (
            _around_the_model(runner),
            (GPUModelRunner.execute_model, GPUModelRunner.sample_tokens),
            getattr(runner.model, "embed_input_ids", None),
            runner.speculator and runner.speculator.propose,
            [processor.apply for processor in runner.sampler.logits_processors],
            _address(runner.masked_token_ids),
            [
                _module_fingerprint(parent._modules[name])
                for parent, name in self._heads
            ],
        )


def _module_fingerprint(module: Any) -> tuple[Any, ...]:
    fields = vars(module)
    return (
        module.forward,
        [*module._forward_pre_hooks, *module._forward_hooks],
        # By name, since vLLM's layerwise reload puts them back in another order.
        {name: _address(tensor) for name, tensor in module._parameters.items()},
        [fields.get(name) for name in ("scale", "soft_cap", "quant_method")],
    )


def _address(tensor: torch.Tensor | None) -> int | None:
    """A graph sees what is written to a tensor in place."""
    return None if tensor is None else tensor.data_ptr()
