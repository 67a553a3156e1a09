"""Made-up requests, on KV blocks that no real request holds yet."""

import contextlib
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from vllm.lora.request import LoRARequest
from vllm.sampling_params import SamplingParams
from vllm.utils.math_utils import cdiv
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.request import Request
from vllm.v1.worker.extensible_kv_cache import (
    ensure_kv_cache_blocks,
    num_committable_kv_blocks,
)
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_overlay.worker.self_check.compare import MismatchError
from vllm_overlay.worker.self_check.lora import lora_for

_LAYERS_READ = 4  # of each KV cache group, and its last
_STATE_VALUES_READ = 4096  # from a block, at least
_FP8_TYPES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


class Outline(NamedTuple):
    prompt_len: int
    num_cached: int  # These count as computed, and their KV is zero.
    max_len: int  # with every token whose KV may be written
    params: SamplingParams


@dataclass(frozen=True)
class MadeUpRequest:
    req_id: str
    prompt: list[int]
    outline: Outline
    blocks: tuple[range, ...]  # by KV cache group
    lora: LoRARequest | None

    def arrive_in(self, output: SchedulerOutput) -> None:
        """Add it to a step, with all that is left of its prompt."""
        request = Request(self.req_id, self.prompt, self.outline.params, None)
        request.lora_request = self.lora
        request.num_computed_tokens = self.outline.num_cached
        block_ids = tuple(map(list, self.blocks))
        output.scheduled_new_reqs.append(
            NewRequestData.from_request(request, block_ids, self.prompt)
        )
        num_tokens = len(self.prompt) - self.outline.num_cached
        output.num_scheduled_tokens[self.req_id] = num_tokens


def make_requests(
    runner: GPUModelRunner, outlines: Sequence[Outline]
) -> list[MadeUpRequest]:
    """As many of them as the KV cache has room for."""
    rng, requests, next_block = random.Random(0), [], 1
    ordinary_ids = range(min(16, runner.vocab_size - 1), min(runner.vocab_size, 4096))
    for index, outline in enumerate(outlines):
        blocks, end = [], next_block
        for group in runner.kv_cache_config.kv_cache_groups:
            size = cdiv(outline.max_len, group.block_size)
            if group.manager_cls is MambaManager:  # Each draft has a state of its own.
                size += runner.decode_query_len - 1
            blocks.append(range(end, end := end + size))
        if end > num_committable_kv_blocks(runner):
            break
        prompt, next_block = rng.choices(ordinary_ids, k=outline.prompt_len), end
        req_id, lora = f"_overlay_check_{index}", lora_for(runner, index)
        requests.append(MadeUpRequest(req_id, prompt, outline, tuple(blocks), lora))
    if not requests:
        raise MismatchError(f"it needs {end} KV cache blocks")
    ensure_kv_cache_blocks(runner, next_block)
    return requests


@contextlib.contextmanager
def on_clean_blocks(
    runner: GPUModelRunner, requests: Sequence[MadeUpRequest]
) -> Iterator[None]:
    """Afterwards the requests are finished, and their blocks zero again."""

    def clean() -> None:
        for group, names in _layer_names(runner).items():
            first, last = (requests[i].blocks[group] for i in (0, -1))
            for name in names:
                _pages(runner, group, name, range(first.start, last.stop)).zero_()

    clean()
    try:
        yield
    finally:
        finish(runner, [request.req_id for request in requests])
        clean()


def finish(runner: GPUModelRunner, req_ids: Sequence[str]) -> None:
    output = SchedulerOutput.make_empty()
    output.finished_req_ids = set(req_ids)
    runner.execute_model_state = None
    runner.execute_model(output)


def read_kv(runner: GPUModelRunner, request: MadeUpRequest) -> dict[str, torch.Tensor]:
    """A few layers' KV, the drafter's last among them, as [num_slots, width]."""
    found = {}
    for group, names in _layer_names(runner, is_recurrent=False).items():
        for name in [*names[:: cdiv(len(names), _LAYERS_READ)], names[-1]]:
            pages = _pages(runner, group, name, request.blocks[group])
            found[name] = pages.transpose(1, 2).flatten(0, 1).flatten(1).cpu()
    return found


def read_states(
    runner: GPUModelRunner, request: MadeUpRequest
) -> dict[str, torch.Tensor]:
    """A sample of each recurrent group's states, as [num_blocks, width].

    A group's layers share their blocks' numbers, and its first has the least rounding.
    """
    found, layers = {}, runner.compilation_config.static_forward_context
    for group, (name, *_) in _layer_names(runner, is_recurrent=True).items():
        blocks = request.blocks[group]
        for index, state in enumerate(layers[name].kv_cache):
            values = state[blocks.start : blocks.stop].flatten(1)
            stride = values.shape[1] // _STATE_VALUES_READ | 1
            found[f"state {index} of {name}"] = values[:, ::stride].cpu()
    return found


def largest_block(runner: GPUModelRunner) -> int:
    """Among the groups whose block depends on a token's position."""
    kind = None if runner.cache_config.enable_prefix_caching else False
    sizes = runner.block_tables.block_sizes
    return max(sizes[group] for group in _layer_names(runner, is_recurrent=kind))


def number_type(runner: GPUModelRunner, kv: torch.Tensor) -> torch.dtype | None:
    """None for a format that packs scales among its values."""
    if kv.element_size() == 1:
        return _FP8_TYPES.get(runner.cache_config.cache_dtype)
    return kv.dtype if kv.is_floating_point() else None


def _layer_names(
    runner: GPUModelRunner, is_recurrent: bool | None = None
) -> dict[int, list[str]]:
    """By KV cache group: all of them, or those of one kind."""
    return {
        index: group.layer_names
        for index, group in enumerate(runner.kv_cache_config.kv_cache_groups)
        if is_recurrent in (None, group.manager_cls is MambaManager)
    }


def _pages(
    runner: GPUModelRunner, group: int, name: str, blocks: range
) -> torch.Tensor:  # [num_pages, num_heads, page_size, width]
    cache = runner.kv_caches_by_layer[name]
    # A kernel may see each block as several smaller pages.
    pages_per_block = runner.block_tables.block_sizes[group] // cache.shape[2]
    if group in _layer_names(runner, is_recurrent=True):
        pages_per_block = 1
    return cache[blocks.start * pages_per_block : blocks.stop * pages_per_block]
