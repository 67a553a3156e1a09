"""Runs parts one after another, within one time limit, and sums them up."""

import time
from collections.abc import Sequence
from pathlib import Path

from vllm_overlay.bench.waiting import progress
from vllm_overlay.errors import OverlayError
from vllm_overlay.gpu_check.part import PartRun
from vllm_overlay.gpu_check.results import Results, sum_up
from vllm_overlay.series.target import why_unpatched
from vllm_overlay.settings import read_settings

_CLOSING_SECONDS = 35  # for stopping servers that hang, and printing
_REHEARSAL_SLOWNESS = 10


def run_check(names: Sequence[str], out: Path, minutes: float, rehearse: bool) -> bool:
    is_rehearsal = rehearse or read_settings().on_host
    minute = 60 * (_REHEARSAL_SLOWNESS if is_rehearsal else 1)
    end = time.monotonic() + minutes * minute - _CLOSING_SECONDS
    if why := why_unpatched():
        raise OverlayError(f"Cannot check the overlay: {why}")
    results, keys = Results(out), []
    for name in names:
        if (start := time.monotonic()) >= end:
            break
        progress(f"== {name}")
        run = PartRun(name, results, end, minute, is_rehearsal)
        run.run(out)
        keys.append(run.key)
        progress(f"== {name} took {time.monotonic() - start:.0f} s")
    passed = sum_up(results.suite, keys, out)
    if left_out := names[len(keys) :]:
        print(f"There was no time for {', '.join(left_out)}.")
    if is_rehearsal:
        print("This was a rehearsal, so its figures say nothing of a GPU.")
    print(f"Results and logs are in {out}.")
    return passed and not left_out
