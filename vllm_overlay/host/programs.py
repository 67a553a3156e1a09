"""Runs a Triton kernel's programs on the CPU, at the addresses that it is given."""

import ast
import dataclasses
import functools
import inspect
import itertools
from collections import defaultdict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import interpreter_builder as builder
from triton.runtime.jit import JITFunction, mangle_type

from vllm_overlay.host import traces

_paths: dict[Any, traces.Paths] = defaultdict(traces.Paths)
_pointer_types: dict[Any, str] = {}


class Launch:
    """It keeps addresses and values, as a graph does, and no tensor."""

    def __init__(
        self, kernel: Callable, args: Any, kwargs: dict[str, Any], grid: Any
    ) -> None:
        names, defaults, constexprs = _parameters(kernel)
        given = defaults | dict(zip(names, args)) | kwargs
        self.grid = (*(grid(given) if callable(grid) else grid), 1, 1)[:3]
        self._kernel, self._inputs = kernel, traces.Registers()
        self._args = tuple(
            _Constant(type(given[name]), given[name])
            if name in constexprs
            else self._take(given[name])
            for name in names
        )

    def _take(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return _Tuple(type(value), tuple(map(self._take, value)))
        if isinstance(value, int):
            dtype = _integer_type(value)
        elif hasattr(value, "data_ptr"):
            dtype, value = _pointer_type(value), value.data_ptr()
        else:
            return _Constant(type(value), value)
        register = len(self._inputs)
        self._inputs[register] = np.array([value], _numpy_type(dtype))
        return _Input(register, dtype)

    def run(self) -> None:
        """Triton's language must be in the state that `interpret_language` leaves."""
        paths = _paths[self._kernel, self._args]
        builder.set_grid_dim(*self.grid)
        with np.errstate(all="ignore"):
            for builder.grid_idx in itertools.product(*map(range, self.grid)):
                paths.run(self._inputs, self._interpret)

    def _interpret(self, name: Callable) -> None:
        def value_of(arg: Any) -> Any:
            if isinstance(arg, _Tuple):
                items = map(value_of, arg.items)
                return getattr(arg.kind, "_make", tuple)(items)
            if isinstance(arg, _Constant):
                return arg.value
            dtype = tl.str_to_ty(arg.dtype, None)
            name(handle := interpreter.TensorHandle(self._inputs[arg.register], dtype))
            return tl.tensor(handle, dtype)

        interpreted(self._kernel)(*map(value_of, self._args))


class _Constant(NamedTuple):
    kind: type  # Python takes 1, 1.0 and True for one key.
    value: Any


class _Input(NamedTuple):
    register: int
    dtype: str  # as Triton names it


class _Tuple(NamedTuple):
    kind: type
    items: tuple[Any, ...]


@functools.cache
def _parameters(kernel: Callable) -> tuple[list[str], dict[str, Any], set[str]]:
    parameters = inspect.signature(kernel).parameters
    return (
        list(parameters),
        {name: p.default for name, p in parameters.items()},
        {name for name, p in parameters.items() if "constexpr" in str(p.annotation)},
    )


def _integer_type(value: int) -> str:
    if isinstance(value, bool):
        return "i1"
    return "i32" if -(2**31) <= value < 2**31 else "i64" if value < 2**63 else "u64"


def _pointer_type(tensor: Any) -> str:
    if tensor.dtype not in _pointer_types:
        _pointer_types[tensor.dtype] = mangle_type(tensor)
    return _pointer_types[tensor.dtype]


@functools.cache
def _numpy_type(name: str) -> np.dtype:
    return interpreter._get_np_dtype(tl.str_to_ty(name, None))


class _Loops(interpreter.ASTTransformer):
    def visit_Name(self, node: ast.Name) -> ast.Name:
        return ast.Name("_steps", node.ctx) if node.id == "range" else node


@functools.cache
def interpreted(function: Callable) -> Callable:
    """A kernel or a device function, as Python that the interpreter can run."""
    rewriter = interpreter.FunctionRewriter(function)
    rewriter.ast_transformer = _Loops()
    function.__globals__["_steps"] = traces.steps
    return rewriter.rewrite_ast()


def interpret_language() -> Any:
    """Turn `tl` over to the interpreter. The result's `restore` undoes that."""
    traces.install()
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    scope = interpreter._patch_lang(
        SimpleNamespace(__globals__={"tl": tl, "core": tl.core})
    )

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return interpreted(self.fn)(*args, **kwargs)

    for owner, name, value in [
        (JITFunction, "__call__", call),
        (interpreter.InterpretedFunction, "__call__", call),
        (tl, "range", traces.steps),
        (tl.tensor, "__bool__", traces.deciding(lambda a: a.size > 1 or bool(a))),
        (tl.tensor, "__index__", traces.deciding(lambda a: int(a.item()))),
        (tl.tensor, "T", property(lambda tensor: tl.trans(tensor))),
        (libdevice, "log1p", lambda x: tl.log(1.0 + x)),
    ]:
        scope.set_attr(owner, name, value)
    return scope
