"""Starts stock and the overlay for each of the two passes, and gives the verdict."""

import contextlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

from vllm_overlay.bench.device import device_name
from vllm_overlay.bench.flags import SHARED_GPU, check_flags
from vllm_overlay.bench.logs import ServerError
from vllm_overlay.bench.server import Launcher, Server, Setup, wait_until_ready
from vllm_overlay.settings import read_settings
from vllm_overlay.verify import exact, scored
from vllm_overlay.verify.verdict import Subject, say_what_stock_refuses

# Too small for all the requests at once, with the longest context that still fits.
_SMALL_CACHE = ["--num-gpu-blocks-override=24", "--max-model-len=-1"]
_PASSES = {None: ["exact", "scored"], 1: ["exact"], 2: ["scored"]}
_NO_BURSTS = "vllm-overlay cannot burst"  # Under `strict`, that stops the server.


def run_verify(
    launcher: Launcher, flags: Sequence[str], only_pass: int | None, side_by_side: bool
) -> bool:
    check_flags(flags)
    device, flags = device_name(), [*SHARED_GPU * side_by_side, *flags]
    results: dict[str, bool | None] = {}  # None: skipped
    for name in _PASSES[only_pass]:
        try:
            results[name] = (
                _exact_pass(launcher, flags, side_by_side, not only_pass)
                if name == "exact"
                else _scored_pass(launcher, flags, side_by_side)
            )
        except ServerError as error:
            if _NO_BURSTS not in str(error):
                raise
            print(f"  No step would take the fast path, so {error}")
            results[name] = False
        if results[name] is False:
            break
    passed = False not in results.values()
    ran = [name for name, result in results.items() if result is not None]
    print(
        "PASSED" if passed else "FAILED",
        "on the host platform, with no GPU" if device == "host" else f"on {device}",
        f"({' and '.join(ran)}). The servers' logs are in {launcher.logs}.",
    )
    return passed


def _exact_pass(
    launcher: Launcher, flags: list[str], side_by_side: bool, may_skip: bool
) -> bool | None:
    print(
        "Pass 1: exact, under VLLM_BATCH_INVARIANT=1, with a small KV cache.",
        flush=True,
    )
    steps = str(read_settings().steps or 4)
    env = {"VLLM_BATCH_INVARIANT": "1", "VLLM_OVERLAY_STEPS": steps}
    stock, overlay = _setups("exact", flags + _SMALL_CACHE, env)
    with _turns(launcher, side_by_side, stock, overlay) as (stocks_turn, overlays_turn):
        with contextlib.ExitStack() as turn:
            try:
                server = turn.enter_context(stocks_turn)
            except ServerError as error:
                if not may_skip:
                    raise
                print(f"  Skipped, since stock fails in this mode: {error}")
                return None
            plan = exact.make_plan(server)
            stocks = exact.run_plan(server, plan)
            say_what_stock_refuses(stocks.replies, server.log)
        with overlays_turn as server:
            ours = exact.run_plan(server, plan)
            subject = Subject(launcher.model, overlay, server.log)
            return exact.judge(plan, ours, stocks, subject)


def _scored_pass(launcher: Launcher, flags: list[str], side_by_side: bool) -> bool:
    print("Pass 2: your settings, scored by stock's prompt logprobs.", flush=True)
    stock, overlay = _setups("scored", flags, {})
    with _turns(launcher, side_by_side, overlay, stock) as (overlays_turn, stocks_turn):
        with overlays_turn as server:
            ours = scored.collect(server)
            subject = Subject(launcher.model, overlay, server.log)
        with stocks_turn as server:
            return scored.judge(ours, server, subject)


def _setups(name: str, flags: list[str], env: dict[str, str]) -> tuple[Setup, Setup]:
    return (
        Setup(f"{name}-stock", flags, env | {"VLLM_OVERLAY": "0"}),
        Setup(f"{name}-overlay", flags, env | {"VLLM_OVERLAY": "strict"}),
    )


@contextlib.contextmanager
def _turns(
    launcher: Launcher, side_by_side: bool, *setups: Setup
) -> Iterator[list[AbstractContextManager[Server]]]:
    """For each setup, a context in which its server is ready."""
    if side_by_side:
        with launcher.launch(*setups) as servers:
            yield list(map(_once_ready, servers))
    else:
        yield list(map(launcher.serve, setups))


@contextlib.contextmanager
def _once_ready(server: Server) -> Iterator[Server]:
    wait_until_ready(server)
    yield server
