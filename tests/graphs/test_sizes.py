"""How large the graphs are: by default, at the user's word, and short of memory."""

from itertools import pairwise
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


def save(model, folder):
    model.architectures = [type(model).__name__.replace("Config", "ForCausalLM")]
    model.save_pretrained(folder)


def _config_on_hopper(folder, options, extension=None, capability=(9, 0)):
    from vllm import EngineArgs, plugins
    from vllm.config.compilation import CUDAGraphCaptureDefaults
    from vllm.platforms import current_platform
    from vllm.platforms.interface import DeviceCapability

    options = (
        dict(max_num_seqs=256, max_num_batched_tokens=8192, max_model_len=2048)
        | options
    )
    hopper = CUDAGraphCaptureDefaults()
    with (
        patch.object(
            type(current_platform),
            "get_cudagraph_capture_defaults",
            return_value=hopper,
        ),
        patch.object(
            type(current_platform),
            "get_device_capability",
            return_value=DeviceCapability(*capability),
        ),
        patch.object(
            plugins, "_engine_extension", extension or plugins.get_engine_extension()
        ),
    ):
        config = EngineArgs(
            folder, skip_tokenizer_init=True, **options
        ).create_engine_config()
        config.__post_init__()  # The engine core resolves it again.
    return config


def _resolve_on_hopper(llm, folder, options):
    config = _config_on_hopper(folder, options).compilation_config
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
    save(model, tmp_path)
    assert overlay.call(_resolve_on_hopper, str(tmp_path), options) == expected


def _max_tokens_by_card(llm, folder):
    return [
        _config_on_hopper(
            folder, {}, capability=capability
        ).compilation_config.max_prefill_cudagraph_capture_tokens
        for capability in [(8, 0), (8, 9), (12, 0)]
    ]


@pytest.mark.parametrize(
    ("model", "expected"),
    [(SMALL, [7424, 3840, 3840]), (MEDIUM, [512] * 3)],
    ids=["small", "medium"],
)
def test_a_slower_card_gets_fewer_graphs(overlay, tmp_path, model, expected):
    save(model, tmp_path)
    assert overlay.call(_max_tokens_by_card, str(tmp_path)) == expected


def _graph_sizes(llm, folder, options):
    """Stock's tokens and requests, then ours with ragged graphs and without."""
    from vllm.config import CUDAGraphMode
    from vllm.plugins import EngineExtension
    from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

    found = []
    for extension, mode in [
        (EngineExtension(), CUDAGraphMode.FULL_AND_PIECEWISE),
        (None, CUDAGraphMode.FULL_AND_RAGGED),
        (None, CUDAGraphMode.FULL_AND_PIECEWISE),
    ]:
        config = _config_on_hopper(folder, options, extension)
        lens = config.get_decode_cudagraph_query_lens(config.uniform_decode_query_len)
        manager = CudaGraphManager(config, torch.device("cpu"), mode, lens)
        shapes = [shape for each in manager._capture_descs.values() for shape in each]
        found.append(
            [
                sorted(
                    s.num_tokens for s in shapes if bool(s.uniform_token_count) == flag
                )
                for flag in (False, True)
            ]
        )
    return found


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (MEDIUM, {"max_num_seqs": 1024}),
        (SMALL, {"max_num_seqs": 1000, "performance_mode": "interactivity"}),
        (SMALL, {"max_num_seqs": 20}),
        (
            SMALL,
            {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
        ),
    ],
    ids=lambda value: getattr(value, "hidden_size", None) or str(value),
)
def test_no_batch_is_padded_more_than_in_stock_or_by_6_percent(
    overlay, tmp_path, model, options
):
    save(model, tmp_path)
    stock, ragged, piecewise = overlay.call(_graph_sizes, str(tmp_path), options)
    assert piecewise[0] == stock[0]
    assert max(ragged[0]) > 1024
    for ours, theirs in zip(ragged, stock):
        assert ours[: len(theirs)] == theirs
        assert all(b <= 1.06 * (a + 1) for a, b in pairwise(ours) if a >= 512)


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
    from vllm_overlay.worker.graphs import forward

    forward.bytes_per_token = lambda config: (
        torch.accelerator.get_memory_info()[0] // 20
    )


def _resolve_again(llm):
    """A server's engine core does, once its worker has started."""
    llm.llm_engine.vllm_config.__post_init__()


def test_graphs_that_do_not_fit_are_left_out(models, stock):
    with Engine(models("dense"), steps=4, before=leave_memory_for_20_tokens) as engine:
        run = engine.run(JOBS)
        engine.call(_resolve_again)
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
