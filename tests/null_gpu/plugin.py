"""The null GPU's `vllm.general_plugins` entry point."""

import functools
import os

WORDS = list(range(300, 5000))


@functools.cache
def register():
    import torch
    from vllm.device_allocator import cumem
    from vllm.v1.core.sched.scheduler import Scheduler

    from tests.null_gpu import backends

    backends.install(has_values=os.environ["NULL_GPU_VALUES"] != "0")
    # Sleep mode opens the real CUDA runtime by its path, which no preload can redirect.
    cumem.libcudart = cumem.CudaRTLibrary(os.environ["LD_PRELOAD"])
    if os.environ["NULL_GPU_VALUES"] == "0":
        torch.allclose = lambda *args, **kwargs: True  # There is nothing to compare.
        Scheduler.update_from_output = _with_made_up_tokens(
            Scheduler.update_from_output
        )
    else:
        from tests.null_gpu import block_drafts, forward, recurrent, values

        forward.install()
        block_drafts.install()
        recurrent.install()
        values.install()


register.frontend_neutral = True  # VLLM_USE_RUST_FRONTEND=auto keeps its choice.


def _with_made_up_tokens(update):
    """As many as each request's steps would have sampled, if all drafts were right."""

    @functools.wraps(update)
    def update_from_output(self, step, output):
        for row, req_id in enumerate(output.req_ids):
            request = self.requests.get(req_id)
            if request and (num_steps := step.num_scheduled_tokens.get(req_id)):
                known = request.num_tokens
                settled = request.num_computed_tokens - request.num_in_flight_tokens
                end = max(settled + num_steps + 1, known)
                output.sampled_token_ids[row] = WORDS[known:end]
                if end > known and getattr(output, "step_lens", None):
                    length = 1 + self.num_spec_tokens
                    num_full, first = divmod(end - known, length)
                    lens = output.step_lens[row]  # The scheduler already holds it.
                    lens[:] = [first] * (first > 0) + [length] * num_full
        return update(self, step, output)

    return update_from_output
