"""Faults planted in a hybrid's step are caught at start-up."""

import pytest

from tests.hybrid.engines import MTP, hybrid_engine
from vllm_overlay.errors import OverlayError

in_ci, extended = pytest.mark.release, pytest.mark.extended


def plant_parked_advance():
    """A parked row keeps its state blocks."""
    from vllm_overlay.worker.adapters.base import AttentionAdapter
    from vllm_overlay.worker.adapters.recurrent_layers import RecurrentLayers

    def careless(adapter, inputs):
        runner = adapter.runner
        computed = runner.req_states.num_computed_tokens.gpu
        runner.model_state.preprocess_state(inputs.batch, (), None, computed)
        AttentionAdapter.prepare(adapter, inputs)

    RecurrentLayers.prepare = careless


def plant_state_left_behind():
    """In the graph, a state does not follow its row into the next block."""
    import torch
    from vllm.v1.worker.mamba_utils import MambaSpecDecodeGPUContext

    copy = MambaSpecDecodeGPUContext.run_fused_precopy

    def eager_only(*args):
        if not torch.cuda.is_current_stream_capturing():
            copy(*args)

    MambaSpecDecodeGPUContext.run_fused_precopy = eager_only


def plant_forgotten_acceptance():
    """The graph takes every row to have had no draft accepted."""
    from vllm_overlay.worker.adapters.recurrent_layers import RecurrentLayers

    prepare = RecurrentLayers.prepare

    def forgetful(adapter, inputs):
        adapter.runner.model_state.num_accepted_tokens_gpu.fill_(1)
        prepare(adapter, inputs)

    RecurrentLayers.prepare = forgetful


PARKED, DIFFERS = "recurrent state .* wrote to a parked row's", "from vLLM's"


@pytest.mark.parametrize(
    ("name", "drafts", "plant", "message"),
    [
        pytest.param("qwen3.5", None, plant_parked_advance, PARKED, marks=in_ci),
        pytest.param("qwen3.5", MTP, plant_parked_advance, PARKED, marks=extended),
        pytest.param("nemotron-h", None, plant_parked_advance, PARKED, marks=extended),
        pytest.param("lfm2", None, plant_parked_advance, PARKED, marks=extended),
        pytest.param("falcon-h1", None, plant_state_left_behind, DIFFERS, marks=in_ci),
        pytest.param("qwen3.5", MTP, plant_forgotten_acceptance, DIFFERS, marks=in_ci),
    ],
    ids=lambda value: getattr(value, "__name__", "mtp" if value is MTP else None),
)
def test_a_fault_in_the_state_fails_the_trial_turn(
    hybrids, name, drafts, plant, message
):
    options = dict(before=plant, max_num_seqs=4, max_logprobs=0)
    with pytest.raises(OverlayError, match=f"a whole turn .*{message}"):
        hybrid_engine(hybrids, name, drafts, **options)
