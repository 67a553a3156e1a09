"""The self-check's tolerance, on real weights at precisions that the host lacks."""

import copy

import pytest
import torch
import transformers as hf

from vllm_overlay.worker.self_check.compare import (
    MAX_TOLERANCE,
    MismatchError,
    distances,
    require_near,
    tolerance_for,
)

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH, NUM_DECODES = 16, 4


def with_fp8_activations(model):
    """One scale for the whole tensor, so each row's rounding depends on the others."""

    def quantize(module, args):
        scale = args[0].abs().max() / 448
        return (args[0] / scale).to(torch.float8_e4m3fn).to(args[0].dtype) * scale

    model = copy.deepcopy(model)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(quantize)
    return model


@torch.inference_mode()
def hidden_states(model, token_ids, mask=None):
    return model(token_ids, attention_mask=mask).last_hidden_state[:3].flatten(0, 1)


@pytest.mark.parametrize("case", ["bf16", "fp8", "moe", "moe-fp8"])
def test_rounding_passes_and_attention_that_misses_tokens_does_not(models, case):
    """Another attention kernel and a larger batch round otherwise, as graphs do."""
    name = models("moe") if "moe" in case else SMOLLM
    model = hf.AutoModel.from_pretrained(name, dtype=torch.bfloat16)
    if "fp8" in case:
        model = with_fp8_activations(model)

    def both_ways(seed, mask=None):
        generator = torch.Generator().manual_seed(seed)
        token_ids = torch.randint(16, 512, (4, LENGTH), generator=generator)
        model.set_attn_implementation("sdpa")
        expected = hidden_states(model, token_ids[:3])
        model.set_attn_implementation("eager")
        gaps = distances(hidden_states(model, token_ids, mask), expected)
        return gaps.view(3, LENGTH)

    noise = float(both_ways(0).median())
    assert 0 < noise < MAX_TOLERANCE / 2
    tolerance = tolerance_for(False, noise)
    for seed in range(1, 4):
        decodes = both_ways(seed)[:, -NUM_DECODES:]
        for group in *decodes, *decodes.T:
            require_near("hidden states", group, tolerance)

    mask = torch.full((LENGTH, LENGTH), -torch.inf, dtype=torch.bfloat16).triu(1)
    # That much rounding hides a few tokens, but not a whole block.
    mask[:, (1 if case == "fp8" else -NUM_DECODES) :] = -torch.inf
    frozen = both_ways(1, mask.expand(4, 1, -1, -1))[:, -NUM_DECODES:]
    print(f"rounding {noise:.2g}, missed tokens {frozen.median():.2g}")
    with pytest.raises(MismatchError):
        require_near("hidden states", frozen.flatten(), tolerance)
