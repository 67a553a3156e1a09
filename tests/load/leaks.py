"""A worker extension that looks for what finished requests left behind."""

import gc

from psutil import Process

from vllm_overlay.scheduler.burst import BurstScheduler
from vllm_overlay.worker.grammar.matcher import RequestMatcher


class Extension:
    def leftovers(self):
        """With one rank, the scheduler shares this process."""
        gc.unfreeze()
        gc.collect()
        objects, runner = gc.get_objects(), self.model_runner
        [scheduler] = [x for x in objects if type(x) is BurstScheduler]
        pool, drafts = (
            scheduler.kv_cache_manager.block_pool,
            runner.draft_tokens_handler,
        )
        return {
            "blocks": pool.num_gpu_blocks - 1 - pool.get_num_free_blocks(),
            "requests": len(scheduler.requests) + len(scheduler._least_samplers),
            "handovers": len(scheduler._handovers),
            "turns": len(runner.launches._launches),
            "slots": runner.req_states.num_reqs,
            "matchers": sum(type(x) is RequestMatcher for x in objects),
            "snapshots": len(drafts._snapshots) + len(drafts._draft_tokens_by_req),
        }

    def heap(self):
        return {"objects": len(gc.get_objects()), "bytes": Process().memory_info().rss}
