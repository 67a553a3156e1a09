"""Remembers the NumPy calls that Triton's interpreter makes for a kernel.

The interpreter spends most of its time on types and shapes, which are the same for
every program that takes the same branches. So only the first such program is
interpreted, and the others repeat its calls. One that takes a new branch starts again
in the interpreter, where the loads and stores that it has made are not made twice.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle, interpreter_builder

from vllm_overlay.host.array_ops import array_function

Registers = dict[
    int, Any
]  # arrays, numbered in the order in which a program makes them

# Loops with branches in them have too many paths to keep.
_MAX_PATHS = 48
# These depend on more than their operands, or change something.
_EFFECTS = ("load", "store", "atomic", "program")


@dataclass
class Trace:
    """The calls between two branches."""

    constants: Registers = field(default_factory=dict)
    calls: list[tuple[int, Callable, Callable]] = field(default_factory=list)
    effects: dict[int, Any] = field(default_factory=dict)  # the dtype that each gave
    condition: tuple[Callable, int] | None = None
    branches: dict[int, "Trace"] = field(default_factory=dict)


class Paths:
    """The paths that programs have taken through one variant of a kernel."""

    def __init__(self) -> None:
        self._root = Trace()
        self._count = 0

    def run(self, inputs: Registers, interpret: Callable[[Callable], None]) -> None:
        """`interpret` runs the program, after passing its argument each input."""
        global _recording
        registers, taken, outcome = dict(inputs), [self._root], 0
        while (trace := taken[-1].branches.get(outcome)) is not None:
            registers.update(trace.constants)
            for result, function, operands in trace.calls:
                registers[result] = function(*operands(registers))
            if trace.condition is None:
                return
            decide, register = trace.condition
            outcome = decide(registers[register])
            taken.append(trace)
        _recording = recording = _Recording(registers, taken)
        try:
            interpret(recording.name)
        finally:
            _recording = None
        if self._count < _MAX_PATHS:
            self._count += 1
            taken[-1].branches[outcome] = recording.traces[len(taken) - 1]


class _Recording:
    def __init__(self, registers: Registers, taken: list[Trace]) -> None:
        self._registers = registers
        self._done = {key: t.effects[key] for t in taken for key in t.effects}
        self._numbers = itertools.count()
        self._names: dict[int, tuple[int, TensorHandle]] = {}  # by id, so kept alive
        self.traces = [Trace()]

    def name(self, handle: TensorHandle, register: int | None = None) -> None:
        register = next(self._numbers) if register is None else register
        self._names[id(handle)] = register, handle

    def varies(self, handles: Sequence[TensorHandle]) -> bool:
        return any(id(handle) in self._names for handle in handles)

    def call(
        self,
        run: Callable[[], Any],
        on_arrays: Callable[[Any], Callable],  # given what `run` returned
        operands: Sequence[TensorHandle],
        has_effect: bool,
    ) -> Any:
        global _recording
        sources, register = list(map(self._source, operands)), next(self._numbers)
        if register in self._done:
            dtype = self._done[register]
            result = dtype and TensorHandle(self._registers[register], dtype)
        else:
            _recording = None  # The interpreter's methods call each other.
            result, _recording = run(), self
        self._add(register, on_arrays(result), sources)
        if has_effect:
            self.traces[-1].effects[register] = getattr(result, "dtype", None)
        if isinstance(result, TensorHandle):
            self.name(result, register)
        elif result is not None:
            for index, part in enumerate(result):
                self.name(handle := getattr(part, "handle", part))
                self._add(self._source(handle), operator.itemgetter(index), [register])
        return result

    def branch(self, decide: Callable, handle: TensorHandle) -> None:
        trace, following = self.traces[-1], Trace()
        trace.condition = decide, self._source(handle)
        trace.branches[decide(handle.data)] = following
        self.traces.append(following)

    def _source(self, handle: TensorHandle) -> int:
        if known := self._names.get(id(handle)):
            return known[0]
        self.traces[-1].constants[register := next(self._numbers)] = handle.data
        return register

    def _add(self, register: int, function: Callable, sources: list[int]) -> None:
        self.traces[-1].calls.append((register, function, _getter(*sources)))


_recording: _Recording | None = None


@functools.cache
def _getter(*keys: int) -> Callable[[Registers], Sequence[Any]]:
    if len(keys) > 1:
        return operator.itemgetter(*keys)
    return lambda registers: [registers[key] for key in keys]


def deciding(decide: Callable[[np.ndarray], Any]) -> Callable[[tl.tensor], Any]:
    """A method by which a kernel's Python reads a value, and so may branch on it."""

    def read(tensor: tl.tensor) -> Any:
        if _recording and _recording.varies([tensor.handle]):
            _recording.branch(decide, tensor.handle)
        return decide(tensor.handle.data)

    return read


def steps(
    start: Any, stop: Any = None, step: Any = None, **hints: Any
) -> Iterator[Any]:
    """`range`, as a branch at each round, so that loops of any length share a path."""
    if stop is None:
        start, stop = 0, start
    start, stop, step = map(tl.core._unwrap_if_constexpr, (start, stop, step))
    step = 1 if step is None else step
    is_before = operator.lt if step > 0 else operator.gt
    while is_before(start, stop):
        yield start
        start += step


@functools.cache
def install() -> None:
    for name in vars(interpreter.InterpreterBuilder):
        if name.startswith("create_"):
            method = getattr(interpreter_builder, name)
            setattr(interpreter_builder, name, _recorded(name, method))
    reduce = interpreter.ReduceScanOpInterface.apply

    def recorded_reduce(self: Any, tensors: Any) -> Any:
        if not (_recording and isinstance(tensors, tuple)):
            return reduce(self, tensors)
        types = [(tensor.handle.dtype, tensor.type) for tensor in tensors]

        def on_arrays(*arrays: np.ndarray) -> list[np.ndarray]:
            inputs = (
                tl.tensor(TensorHandle(a, d), t) for a, (d, t) in zip(arrays, types)
            )
            return [result.handle.data for result in reduce(self, tuple(inputs))]

        handles = [tensor.handle for tensor in tensors]
        return _recording.call(
            lambda: reduce(self, tensors), lambda _: on_arrays, handles, False
        )

    interpreter.ReduceScanOpInterface.apply = recorded_reduce


def _recorded(name: str, method: Callable) -> Callable:
    has_effect = any(word in name for word in _EFFECTS)

    def call(*args: Any) -> Any:
        if _recording is None:
            return method(*args)
        if "descriptor" in name:
            raise NotImplementedError("Tensor descriptors cannot be traced.")
        handles = [arg for arg in args if isinstance(arg, TensorHandle)]
        if not (has_effect or _recording.varies(handles)):
            return method(*args)
        on_arrays = functools.partial(array_function, name, args)
        return _recording.call(lambda: method(*args), on_arrays, handles, has_effect)

    return call
