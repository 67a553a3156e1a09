"""Runs Triton kernels in Triton's interpreter, each as one launch."""

import dataclasses
import functools
import inspect
from types import SimpleNamespace
from typing import Any

import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from vllm_overlay.host.streams import kernel


def install() -> None:
    launch = kernel(InterpretedFunction.run)

    def run(self: Any, *args: Any, grid: Any, **kwargs: Any) -> None:
        if callable(grid):  # A grid is a host value, so a capture freezes it.
            parameters = inspect.signature(self.fn).parameters
            defaults = {name: value.default for name, value in parameters.items()}
            grid = grid(defaults | dict(zip(parameters, args)) | kwargs)
        launch(self, *args, grid=tuple(grid), **kwargs)

    InterpretedFunction.run = run

    # Triton's own library is built for the compiler if something imported it before
    # vLLM chose this platform.
    interpreted = functools.cache(InterpretedFunction)
    JITFunction.__call__ = lambda self, *a, **kw: interpreted(self.fn)(*a, **kw)
    JITFunction.run = lambda self, *a, **kw: interpreted(self.fn).run(*a, **kw)
    Autotuner._bench = lambda *args, **kwargs: [0.0]  # So the first config wins.
    libdevice.log1p = lambda x: tl.log(1.0 + x)

    # The interpreter rewrites all of `tl` on every call of a device function, which is
    # most of its time. Nothing is compiled in this process, so once is enough.
    rewrite_language = interpreter._patch_lang

    @functools.cache
    def rewrite_once() -> Any:
        rewrite_language(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
        return interpreter._LangPatchScope()

    interpreter._patch_lang = lambda fn: rewrite_once()
    # It also builds a table of all dtypes for every operation.
    numpy_dtype = functools.cache(interpreter._get_np_dtype)
    interpreter._get_np_dtype = lambda dtype: numpy_dtype(
        tl.uint64 if dtype.scalar.is_ptr() else dtype.scalar
    )
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
