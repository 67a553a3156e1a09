"""Backends that burst only their decodes, each on the card that defaults to it.

The hash of `forward.py` makes the tokens depend on the metadata that the kernels get.
"""

import pytest

from tests.backends.models import IMAGE_JOB, backends_in_use, saved
from tests.null_gpu.build import environment
from tests.null_gpu.oracle import run_on_vllms_path
from tests.support.drafters import drafting_engine
from tests.support.engine import Engine, assert_same, runner_of
from tests.support.mixes import greedy

release, extended = pytest.mark.release, pytest.mark.extended

# Rows cross blocks of 16 and 64, stop in mid-burst, and leave a padding row.
JOBS = [
    greedy(list(range(5, 63)), 14),
    greedy([9, 8], 7, arrives=1, logprobs=1),
    greedy([5, 6, 7] * 4, 18, arrives=1),
]
FLASHINFER = dict(attention_config={"backend": "FLASHINFER"})


def start(folder, card, drafter=None, **options):
    sizes = dict(
        prefill_cudagraph_capture_token_sizes=[48],
        decode_cudagraph_capture_request_sizes=[1, 4],
    )
    defaults = dict(max_num_seqs=4, compilation_config=sizes, attention_config={})
    options = defaults | options | dict(steps=4, env=environment(card), is_spawned=True)
    if drafter:
        return drafting_engine(lambda name: folder, drafter, **options)
    return Engine(folder, **options)


def assert_decodes_burst(engine, jobs, reasons=()):
    run = engine.run(jobs)
    assert_same(jobs, run, engine.call(run_on_vllms_path, jobs))
    assert run.stock_reasons <= {"no_ragged_graphs", *reasons}
    assert run.counts["graph"] > 2 * run.counts["stock:no_ragged_graphs"]
    assert len(set(run.completions[0, 0].token_ids)) > 7


def _sizes_past_vllms(llm):
    import copy

    from vllm_overlay.graph_sizes import apply_graph_defaults

    config = copy.copy(llm.llm_engine.vllm_config)
    config.compilation_config = compilation = type(config.compilation_config)()
    apply_graph_defaults(config)
    return compilation.extra_ragged_cudagraph_token_sizes


def _trial_turn_with_stale_metadata(llm):
    """The prepare graphs are captured again, without the backend's part."""
    from unittest.mock import patch

    import torch
    from vllm.distributed.parallel_state import graph_capture

    from vllm_overlay.worker.adapters.base import AttentionAdapter
    from vllm_overlay.worker.self_check.compare import MismatchError
    from vllm_overlay.worker.self_check.turn import check_turn

    runner = runner_of(llm)
    graphs = runner.turns.graphs
    with torch.inference_mode(), patch.object(AttentionAdapter, "prepare"):
        with graph_capture(runner.device, graphs.capture_stream):
            for shape in graphs.all_shapes():
                graphs.capture_prepare(shape)
        with pytest.raises(MismatchError, match="hidden states"):
            check_turn(runner.turns, runner.capabilities.kinds[0], 0.1)


@pytest.mark.parametrize(
    ("card", "backend", "options"),
    [
        pytest.param("h100", "FLASH_ATTN_MLA", {}, marks=release),
        pytest.param("h100", "FLASH_ATTN_MLA", {"drafter": "mtp"}, marks=extended),
        pytest.param("a100", "TRITON_MLA", {"drafter": "mtp"}, marks=extended),
    ],
    ids=["h100", "h100-drafts", "a100-drafts"],
)
def test_latent_attention(tmp_path_factory, card, backend, options):
    with start(saved("latent", tmp_path_factory), card, **options) as engine:
        assert engine.call(backends_in_use) == {backend}
        assert engine.call(_sizes_past_vllms) == []
        assert_decodes_burst(engine, JOBS)
        if card == "h100":  # Only FlashAttention has a schedule.
            engine.call(_trial_turn_with_stale_metadata)


@extended
@pytest.mark.parametrize(
    ("card", "backend", "options"),
    [
        ("h100", "TRITON_FLASH_ATTN", {}),
        ("b200", "TRITON_FLASHINFER", {"block_size": 64}),
    ],
    ids=["h100", "b200"],
)
def test_composite(tmp_path_factory, card, backend, options):
    with start(saved("gemma3", tmp_path_factory), card, **options) as engine:
        assert engine.call(backends_in_use) == {backend}
        assert_decodes_burst(engine, [*JOBS, IMAGE_JOB], ["multimodal"])


@extended
def test_gemma_4_with_flash_attention_4(tmp_path_factory):
    options = dict(
        load_format="dummy",
        limit_mm_per_prompt=dict(image=1, video=0, audio=0),
        skip_mm_profiling=True,
        max_model_len=512,  # An image must fit in one step.
        max_num_batched_tokens=512,
    )
    with start(saved("gemma4", tmp_path_factory), "h100", **options) as engine:
        assert engine.call(backends_in_use) == {"TRITON_FLASH_ATTN", "FLASH_ATTN"}
        assert_decodes_burst(engine, JOBS)


def _verdicts_beside_the_builders(llm):
    """For each setting, the adapter's verdict and the real builder's kernel."""
    import copy
    import dataclasses
    from unittest.mock import patch

    from vllm import envs
    from vllm.config import set_current_vllm_config
    from vllm.utils.flashinfer import supports_trtllm_attention

    from vllm_overlay.worker.adapters import can_burst

    runner, found = runner_of(llm), []
    group = runner.attn_groups[0][0]
    for use_trtllm, is_invariant in (None, False), (False, False), (None, True):
        config = copy.copy(runner.vllm_config)
        config.attention_config = copy.copy(config.attention_config)
        config.attention_config.use_trtllm_attention = use_trtllm
        bare = dataclasses.replace(group, metadata_builders=[])
        with patch.object(envs, "VLLM_BATCH_INVARIANT", is_invariant):
            supports_trtllm_attention.cache_clear()
            verdict = can_burst(bare, config)
            with set_current_vllm_config(config):
                bare.create_metadata_builders(config, runner.device)
        kernel = bare.get_metadata_builder(0).flashinfer_trtllm_api_decode_kernel
        found.append((verdict, kernel and kernel.name))
    return found


@pytest.mark.parametrize(
    ("card", "kernel", "options"),
    [
        pytest.param("h100", "XQA", FLASHINFER, marks=release),
        pytest.param("b200", "TRTLLM_GEN", {}, marks=extended),
        pytest.param("b200", "TRTLLM_GEN", {"drafter": "eagle3"}, marks=extended),
        pytest.param("h100", "XQA", FLASHINFER | {"drafter": "eagle3"}, marks=extended),
    ],
    ids=["h100", "b200", "b200-drafts", "h100-drafts"],
)
def test_flashinfer(models, card, kernel, options):
    with start(models("dense"), card, **options) as engine:
        assert engine.call(backends_in_use) == {"FLASHINFER"}
        assert_decodes_burst(engine, JOBS)
        verdicts = engine.call(_verdicts_beside_the_builders)
    assert verdicts == [(True, kernel), (False, None), (False, None)]
