"""Classes of a user's own."""

import os

if os.environ.get("VLLM_OVERLAY_DEVICE") == "host":
    from vllm_overlay.host.worker import HostWorker as PlatformWorker
else:
    from vllm.v1.worker.gpu_worker import Worker as PlatformWorker

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor


class Worker(PlatformWorker):
    def take_draft_token_ids(self):
        return super().take_draft_token_ids()


class Scheduler(AsyncScheduler):
    pass


class Unchanged(LogitsProcessor):
    def __init__(self, vllm_config, req_states):
        pass

    def add_request(self, req_idx, sampling_params):
        return True

    def apply(self, logits, ctx):
        return logits
