"""How large the graphs are: by default, at the user's word, and short of memory."""

from unittest.mock import patch

import pytest
import torch
import transformers as hf

from tests.support.engine import Engine, assert_same
from tests.support.mixes import greedy

SMALL = hf.Qwen3Config(
    hidden_size=1024,
    intermediate_size=3072,
    num_attention_heads=16,
    num_key_value_heads=8,
)
MEDIUM = hf.Qwen3Config(hidden_size=4096, intermediate_size=14336)
LARGE = hf.Qwen3Config(hidden_size=8192, intermediate_size=28672)
MOE = hf.Qwen3MoeConfig(
    hidden_size=2048, moe_intermediate_size=768, num_experts_per_tok=8
)
JOBS = [greedy([5] * 40, 6), greedy([6] * 5, 6, arrives=2)]


@pytest.fixture(scope="module")
def overlay(models):
    with Engine(models("dense")) as engine:
        yield engine


def _resolve_on_hopper(llm, folder, options):
    from vllm import EngineArgs
    from vllm.config.compilation import CUDAGraphCaptureDefaults
    from vllm.platforms import current_platform

    options = (
        dict(max_num_seqs=256, max_num_batched_tokens=8192, max_model_len=2048)
        | options
    )
    hopper = CUDAGraphCaptureDefaults()
    with patch.object(
        type(current_platform), "get_cudagraph_capture_defaults", return_value=hopper
    ):
        arguments = EngineArgs(folder, skip_tokenizer_init=True, **options)
        config = arguments.create_engine_config().compilation_config
    if not config.max_cudagraph_capture_size:
        return config.prefer_ragged_cudagraphs, 0, 0
    return (
        config.prefer_ragged_cudagraphs,
        config.max_prefill_cudagraph_capture_tokens,
        config.max_decode_cudagraph_capture_requests,
    )


@pytest.mark.parametrize(
    ("model", "options", "expected"),
    [
        (SMALL, {}, (True, 8192, 256)),
        (MOE, {}, (True, 5632, 256)),
        (MEDIUM, {}, (True, 1280, 256)),
        (LARGE, {}, (True, 512, 256)),
        (LARGE, {"max_num_seqs": 1024}, (True, 512, 512)),
        (SMALL, {"max_num_seqs": 1024}, (True, 8192, 1024)),
        (
            SMALL,
            {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}},
            (True, 8192, 256),
        ),
        (
            LARGE,
            {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}},
            (True, 512, 256),
        ),
        (SMALL, {"compilation_config": {"cudagraph_mode": "FULL"}}, (False, 8192, 256)),
        (
            SMALL,
            {"compilation_config": {"cudagraph_capture_sizes": [1, 8]}},
            (True, 8, 8),
        ),
        (
            SMALL,
            {"compilation_config": {"max_prefill_cudagraph_capture_tokens": 64}},
            (True, 64, 256),
        ),
    ],
    ids=lambda value: getattr(value, "hidden_size", None) or str(value),
)
def test_defaults(overlay, tmp_path, model, options, expected):
    model.architectures = [type(model).__name__.replace("Config", "ForCausalLM")]
    model.save_pretrained(tmp_path)
    assert overlay.call(_resolve_on_hopper, str(tmp_path), options) == expected


def test_eager_mode_holds(overlay, models):
    options = {"enforce_eager": True}
    assert overlay.call(_resolve_on_hopper, models("dense"), options)[1] == 0


@pytest.mark.parametrize(
    ("reason", "compilation"),
    [
        ("no_ragged_graphs", {"cudagraph_mode": "FULL_DECODE_ONLY"}),
        ("num_tokens", {"max_prefill_cudagraph_capture_tokens": 16}),
    ],
)
def test_the_users_settings_hold(models, stock, reason, compilation):
    with Engine(models("dense"), steps=4, compilation_config=compilation) as engine:
        run = engine.run(JOBS)
    assert_same(JOBS, run, stock.run(JOBS))
    assert run.stock_reasons == {reason}


def leave_memory_for_20_tokens():
    from vllm_overlay.graphs import runner

    runner.bytes_per_token = lambda config: torch.accelerator.get_memory_info()[0] // 20


def test_graphs_that_do_not_fit_are_left_out(models, stock):
    with Engine(models("dense"), steps=4, before=leave_memory_for_20_tokens) as engine:
        run = engine.run(JOBS)
    assert_same(JOBS, run, stock.run(JOBS))
    assert (run.stock_reasons, run.counts["stock:num_tokens"]) == ({"num_tokens"}, 1)


def profile_graph_memory_first():
    """A GPU's worker does, on a throwaway KV cache. The host's has no need to."""
    from vllm.platforms import current_platform

    if not current_platform.is_cuda():
        from vllm_overlay.host.worker import HostWorker

        def determine_available_memory(worker):
            worker.model_runner.profile_cudagraph_memory()
            return 8 << 20

        HostWorker.determine_available_memory = determine_available_memory


def test_graphs_are_captured_anew_after_profiling(models, stock):
    options = dict(kv_cache_memory_bytes=None, before=profile_graph_memory_first)
    with Engine(models("dense"), steps=4, **options) as engine:
        run = engine.run(JOBS)
    assert_same(JOBS, run, stock.run(JOBS))
    assert run.stock_reasons == set()
