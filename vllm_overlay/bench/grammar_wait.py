"""Times the grammar work between one step's tokens and the next step's masks.

The interpreter is too slow to sample from a real vocabulary, so no model runs. Both
sides get the same tokens, each drawn at random from those that its mask allows.
"""

import time
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from vllm_overlay.bench.waiting import poll
from vllm_overlay.bench.workloads import Body
from vllm_overlay.errors import OverlayError

_NUM_STEPS = 80


def measure_grammar_wait(
    model: str, bodies: list[Body], timeout: float
) -> dict[str, list[float]]:
    """Seconds for each step, in stock and in the overlay. For the host platform."""
    import vllm_overlay.host.worker  # noqa: F401  It installs the emulated device.

    # isort: split
    from vllm import EngineArgs
    from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
    from vllm.v1.structured_output import StructuredOutputManager
    from vllm.v1.worker.gpu.structured_outputs import StructuredOutputsWorker

    from vllm_overlay.plan import Plan, Turn
    from vllm_overlay.scheduler.handovers import hand_over
    from vllm_overlay.worker.grammar.grammars import Grammars
    from vllm_overlay.worker.grammar.masks import MaskTable

    config = EngineArgs(model, max_num_seqs=len(bodies)).create_engine_config()
    vocab_size, device = config.model_config.get_vocab_size(), torch.device("cpu")
    manager = StructuredOutputManager(config)
    requests = _requests(bodies, manager, timeout)
    req_ids = list(requests)
    rows = {req_id: row for row, req_id in enumerate(req_ids)}

    worker = StructuredOutputsWorker(vocab_size, mask_stride=1)
    batch: Any = SimpleNamespace(req_ids=req_ids, cu_num_logits=torch.zeros(1))
    no_logits = torch.empty(
        len(rows), 0
    )  # So the kernel, which is device work, is empty.

    states: Any = SimpleNamespace(req_id_to_index=rows, draft_tokens=no_logits)
    grammars, table = Grammars(config, states), MaskTable(config, device)
    admission = SchedulerOutput.make_empty()
    twins = _requests(bodies, manager, timeout).values()  # with matchers of their own
    handovers = [hand_over(request, in_process=True) for request in twins]
    admission.scheduled_new_reqs = [
        NewRequestData.from_request(request, (), list(request.all_token_ids))
        for request in requests.values()
    ]
    grammars.update_requests(Turn.of(admission, Plan(), handovers))
    grammar_rows = grammars.select(req_ids)
    assert grammar_rows is not None

    rng, seconds = np.random.default_rng(0), []
    sampled: list[list[int]] = []
    for _ in range(1 + _NUM_STEPS):
        start = time.perf_counter()
        for request, token_ids in zip(requests.values(), sampled):
            manager.accept_tokens(request, token_ids)
        bitmask = manager.grammar_output(requests, req_ids, {}).grammar_bitmask
        worker.apply_grammar_bitmask(no_logits, batch, req_ids, bitmask)
        middle = time.perf_counter()
        table.set(grammars.make_masks(grammar_rows), rows)
        seconds.append((middle - start, time.perf_counter() - middle))

        allowed = np.unpackbits(bitmask.view(np.uint8), axis=1, bitorder="little")
        sampled = [[int(rng.choice(np.flatnonzero(row)))] for row in allowed]
        grammars.read_back(grammar_rows, torch.tensor(sampled))
    grammars.shutdown()
    manager.clear_backend()
    stock, overlay = zip(*seconds[1:])  # The first includes admitting them.
    return {"stock": list(stock), "overlay": list(overlay)}


def _requests(bodies: list[Body], manager: Any, timeout: float) -> dict[str, Any]:
    """Those that vLLM gives to xgrammar, compiled."""
    from vllm.exceptions import VLLMValidationError
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams
    from vllm.v1.request import Request
    from vllm.v1.structured_output.backend_xgrammar import validate_xgrammar_grammar

    requests = {}
    for index, body in enumerate(bodies):
        structured = StructuredOutputsParams(**body["structured_outputs"])
        params = SamplingParams(structured_outputs=structured)
        try:
            validate_xgrammar_grammar(params)
        except VLLMValidationError:
            continue
        structured._backend = "xgrammar"
        request = requests[str(index)] = Request(
            str(index), body["prompt"], params, None
        )
        manager.grammar_init(request)
    if not requests:
        raise OverlayError("xgrammar supports none of these schemas.")
    compiling: list[Any] = [r.structured_output_request for r in requests.values()]
    for _ in poll(timeout, lambda: "the schemas are still compiling"):
        if all(each.grammar is not None for each in compiling):
            return requests
    raise OverlayError(f"The schemas did not compile in {timeout:.0f} s.")
