"""Runs Triton kernels on the CPU, each as one launch."""

from typing import Any

from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from vllm_overlay.host.meter import device_work
from vllm_overlay.host.programs import Launch, interpret_language
from vllm_overlay.host.streams import kernel


@kernel
def _run(launch: Launch, *tensors: Any) -> None:
    """The emulator follows a launch by its tensors, and keeps them alive."""
    launch.run()


def _launch(self: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
    if not warmup:
        with device_work():
            launch = Launch(self.fn, args, kwargs, grid)
        _run(launch, *args, *kwargs.values())


def install() -> None:
    interpret_language()  # For good, since nothing is compiled in this process.
    # Triton's own library is built for the compiler if something imported it before
    # vLLM chose this platform.
    InterpretedFunction.run = JITFunction.run = _launch
    Autotuner._bench = lambda *args, **kwargs: [0.0]  # So the first config wins.
