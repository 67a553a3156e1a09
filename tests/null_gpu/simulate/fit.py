"""What a step costs the simulated device, fitted to stock vLLM on an H100."""

from typing import NamedTuple

import numpy as np


class Measured(NamedTuple):
    """Stock vLLM 0.36.0 on an H100 with a 16-core Xeon, in ms for an average step."""

    busy: float  # the union of its kernels and copies
    wall: tuple[float, float]  # on the fastest host and the slowest, with no HTTP


MEASURED = {
    "qwen3-0.6b": {
        "greedy:1": Measured(1.4, (1.8, 2.5)),
        "greedy:64": Measured(2.1, (3.9, 5.7)),
        "greedy:256": Measured(3.9, (8.0, 10.4)),
        "chat:32": Measured(2.2, (5.0, 7.4)),
        "agent:32": Measured(2.2, (7.0, 8.0)),
        "json:64": Measured(2.3, (8.0, 11.5)),
        "json:256": Measured(4.4, (24, 27)),
    },
    "qwen3-1.7b-eagle3": {
        "greedy:8": Measured(2.9, (3.6, 6.1)),
        "greedy:256": Measured(9.5, (29, 38)),
        "agent:32": Measured(4.4, (11, 16)),
        "json:64": Measured(4.7, (13, 15)),
    },
    "llama3-8b": {"json:256": Measured(11.7, (24, 27))},
}


class StepCost(NamedTuple):
    """A step's seconds on the device, in the order in which it spends them."""

    forward: float
    sample: float  # with the LM head
    draft: float


class Fit(NamedTuple):
    decode_ms: dict[int, float]  # by rows, and linear between them
    row_us: dict[str, float]  # more for each row of a workload: context and sampling
    # Only their sum over a workload was measured, so these two are assumed.
    prompt_token_us: float  # the model's arithmetic, at 400 to 600 TFLOP/s
    draft_share: float = 0

    def cost(self, workload: str, num_rows: int, num_prompt_tokens: int) -> StepCost:
        ms = np.interp(num_rows, [*self.decode_ms], [*self.decode_ms.values()])
        decode = float(ms) / 1e3 + num_rows * self.row_us.get(workload, 0) / 1e6
        sample, draft = decode * _SAMPLE_SHARE, decode * self.draft_share
        prompts = num_prompt_tokens * self.prompt_token_us / 1e6
        return StepCost(decode - sample - draft + prompts, sample, draft)


_SAMPLE_SHARE = 0.1  # assumed
FITS = {
    "qwen3-0.6b": Fit(
        {1: 1.4, 64: 2.1, 256: 3.9}, {"chat": 17, "agent": 22, "json": 2}, 2.2
    ),
    "qwen3-1.7b-eagle3": Fit({8: 2.9, 256: 10.5}, {"agent": 13, "json": 4}, 6, 0.25),
    "llama3-8b": Fit({1: 6.3, 64: 7.5, 256: 10.1}, {"json": 2}, 23),
}
