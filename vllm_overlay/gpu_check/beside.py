"""Checks that time nothing, and so can run while the timed servers start."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from vllm_overlay.bench.flags import PROBE
from vllm_overlay.bench.logs import excerpt, last_line
from vllm_overlay.bench.server import has_ended, run_module, stop_with_children
from vllm_overlay.bench.waiting import Deadline, poll, progress
from vllm_overlay.errors import OverlayError
from vllm_overlay.gpu_check.parts import Check
from vllm_overlay.series.target import find_target

_NUM_TEST_WORKERS = 5
# One part has no time for all the tests marked `cuda`, so these folders' run apart.
_MODEL_TESTS = "hybrid", "media", "draft"


class Command(NamedTuple):
    """A check in a process of its own."""

    process: psutil.Popen
    log: Path
    deadline: Deadline

    def finish(self) -> None:
        """Waits for it, and prints what it printed."""
        name = self.log.stem
        for _ in poll(self.deadline.left(), lambda: f"{name}: {last_line(self.log)}"):
            if has_ended(self.process):
                break
        else:
            self.stop()
            logs = [self.log, *sorted(self.log.with_suffix("").glob("*.log"))]
            message = f"{name} did not end in time."
            raise OverlayError("\n".join([message, *map(excerpt, logs)]))
        print(self.log.read_text(errors="replace"), end="")
        if status := self.process.wait():
            raise OverlayError(f"{name} ended with exit code {status}.")

    def stop(self) -> None:
        stop_with_children(self.process)


@contextlib.contextmanager
def start(
    check: Check, models: Path, logs: Path, deadline: Deadline, is_rehearsal: bool
) -> Iterator[Command]:
    log = logs / f"{check}.log"
    if check in ("cuda-tests", "model-tests"):
        module, args = "pytest", _pytest_args(check, is_rehearsal)
    else:
        module, args = "vllm_overlay", _verify_args(check, models, is_rehearsal)
        args += [f"--logs={log.with_suffix('')}", f"--timeout={deadline.left():.0f}"]
    progress(f"{check}: starting, with its log in {log}")
    command = Command(run_module(module, args, {}, log), log, deadline)
    try:
        yield command
    finally:
        command.stop()


def _verify_args(check: Check, models: Path, is_rehearsal: bool) -> list[str]:
    from vllm_overlay.bench.models import write_model

    model = str(write_model("qwen3-0.6b", models, is_rehearsal)[0])
    args = ["verify", model, "--only-pass=1", "--side-by-side"]
    args += ["--load-format=peaked", PROBE]
    # The small cache holds no more, and fewer graphs start sooner.
    rows, tokens = (8, 256) if is_rehearsal else (32, 2048)
    args += [f"--max-num-seqs={rows}", f"--max-num-batched-tokens={tokens}"]
    if check == "speculation":
        # The model as its own drafter has nearly every draft accepted, even a sampled
        # one, so any fault in drafting lowers the share.
        speculation = {
            "method": "draft_model",
            "model": model,
            "num_speculative_tokens": 3,
            "draft_sample_method": "probabilistic",
        }
        args.append(f"--speculative-config={json.dumps(speculation)}")
    return args


def _pytest_args(check: Check, is_rehearsal: bool) -> list[str]:
    # Other test files import packages that an offline machine may lack. The
    # benchmark's own test would only repeat the first part.
    files = [
        str(path)
        for path in sorted(Path("tests").rglob("test_*.py"))
        if "mark.cuda" in path.read_text()
        and path.parent.name != "bench"
        and (path.parent.name in _MODEL_TESTS) == (check == "model-tests")
    ]
    if not files:
        raise OverlayError(
            "There are no tests here. Run this in the repository's root."
        )
    args = [*files, "-m", "cuda", "-ra", "--tb=short", "--verbose"]
    args.append(f"--numprocesses={1 if is_rehearsal else _NUM_TEST_WORKERS}")
    if not any(find_target(None, "").root.glob("vllm/vllm_flash_attn/_vllm_fa2_C*")):
        print("This vLLM has no FlashAttention 2, so the test of it is left out.")
        args += ["-k", "not (flash_attn_version and 2) and not flash_attention_2"]
    return args
