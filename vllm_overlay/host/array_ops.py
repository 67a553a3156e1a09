"""An operation of Triton's interpreter, as a function of its operands' arrays."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
from triton.runtime.interpreter import interpreter_builder as builder

_FIRST_ADDRESS, _LAST_ADDRESS = 1 << 12, 1 << 56
_UFUNCS = SimpleNamespace(
    binary_op=lambda *args: args[-1],
    unary_op=lambda *args: args[-1],
    ternary_op=lambda *args: args[-1],
)


def array_function(name: str, args: Sequence[Any], result: Any) -> Callable:
    """The commonest go straight to NumPy, now that their result's type is known."""
    method = getattr(InterpreterBuilder, name)
    arrays = [arg.data for arg in args if isinstance(arg, TensorHandle)]
    if name in ("create_load", "create_masked_load"):
        return functools.partial(_load, _memory(result.data.dtype))
    if name in ("create_store", "create_masked_store"):
        return functools.partial(_store, _memory(arrays[1].dtype))
    if name == "create_addptr":
        size = np.uint64(max(args[0].get_element_ty().primitive_bitwidth // 8, 1))
        return lambda pointers, offsets: pointers + offsets.astype(np.uint64) * size
    if isinstance(result, TensorHandle):
        shape, dtype = result.data.shape, result.data.dtype
        if name in ("create_splat", "create_broadcast"):
            return functools.partial(_spread, shape, dtype)
        if name in ("create_expand_dims", "create_reshape"):
            return lambda array: array.reshape(shape)
        if name == "create_bitcast":
            return lambda array: array.view(dtype)
        if name.endswith(("_to_si", "_to_ui", "i_to_fp", "_ext", "_trunc", "_cast")):
            if tl.bfloat16 not in (args[0].dtype.scalar, result.dtype):
                return lambda array: array.astype(dtype)
        elif (ufunc := _ufunc(method, args)) and ufunc(*arrays).dtype == dtype:
            return ufunc
    return _through_builder(method, args)


def _ufunc(method: Callable, args: Sequence[Any]) -> Callable | None:
    """The NumPy function that the method hands its operands to, if that is all."""
    helpers = set(method.__code__.co_names) & {"binary_op", "unary_op", "ternary_op"}
    return method(_UFUNCS, *args) if helpers and method.__name__ == "<lambda>" else None


def _through_builder(method: Callable, args: Sequence[Any]) -> Callable:
    dtypes = {i: a.dtype for i, a in enumerate(args) if isinstance(a, TensorHandle)}
    others = [None if i in dtypes else arg for i, arg in enumerate(args)]

    def call(*arrays: np.ndarray) -> Any:
        filled = list(others)
        for (index, dtype), array in zip(dtypes.items(), arrays):
            filled[index] = TensorHandle(array, dtype)
        result = method(builder, *filled)
        if isinstance(result, tuple):
            return [part.data for part in result]
        return None if result is None else result.data

    return call


def _spread(shape: tuple[int, ...], dtype: np.dtype, array: Any) -> np.ndarray:
    spread = np.empty(shape, dtype)
    spread[...] = array
    return spread


@functools.cache
def _memory(dtype: np.dtype) -> np.ndarray:
    """This process's address space, as one array."""
    whole: Any = (ctypes.c_char * (_LAST_ADDRESS - _FIRST_ADDRESS)).from_address(
        _FIRST_ADDRESS
    )
    return np.frombuffer(whole, dtype)


def _indices(memory: np.ndarray, pointers: np.ndarray) -> np.ndarray:
    return (pointers.view(np.int64) - _FIRST_ADDRESS) // memory.itemsize


def _load(
    memory: np.ndarray,
    pointers: np.ndarray,
    mask: np.ndarray | None = None,
    other: np.ndarray | None = None,
) -> np.ndarray:
    if mask is None:
        return memory[_indices(memory, pointers)]
    values = _spread(pointers.shape, memory.dtype, 0 if other is None else other)
    mask = mask.astype(bool, copy=False)  # The interpreter may hold it as integers.
    values[mask] = memory[_indices(memory, pointers[mask])]
    return values


def _store(
    memory: np.ndarray,
    pointers: np.ndarray,
    values: np.ndarray,
    mask: np.ndarray | None = None,
) -> None:
    if mask is not None:
        mask = mask.astype(bool, copy=False)
        pointers, values = pointers[mask], values[mask]
    memory[_indices(memory, pointers)] = values
