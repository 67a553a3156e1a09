"""As a worker extension, this plants faults in two kinds of sampling, on rank 1."""

from vllm.distributed.parallel_state import get_tp_group

from vllm_overlay.plan import Processing
from vllm_overlay.worker.graphs import sample

_sample = sample.sample


def _faulty(runner, slots, buffers, kind, *args):
    sampled = _sample(runner, slots, buffers, kind, *args)
    if get_tp_group().rank_in_group == 0:
        return sampled
    if kind == (Processing.TEMPERATURE, 0):
        buffers.num_rows.item()  # A capture refuses this.
    is_wrong = kind.processing == Processing.ALL
    return sampled._replace(token_ids=sampled.token_ids + is_wrong)


sample.sample = _faulty


class Extension:
    pass
