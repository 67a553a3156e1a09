"""CUDA streams and events, with the timing that is worst for a missing wait.

The default stream runs its work at once, but its copies reach the host only when the
host waits for them. Any other stream holds its work back until something waits for it.
"""

import contextlib
import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils._python_dispatch import _disable_current_modes

from vllm_overlay.host import meter
from vllm_overlay.host.memory import storages_in
from vllm_overlay.host.meter import aten
from vllm_overlay.host.recorder import HostFactories, Node, Recorder, Sink


class StreamOrderError(RuntimeError):
    """A copy that a GPU could run before the work that it copies."""


@contextlib.contextmanager
def running_on_device() -> Iterator[None]:
    with (
        meter.device_work(),
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch.inference_mode(),
    ):
        held, _thread.sink = _thread.sink, None
        try:
            yield
        finally:
            _thread.sink = held


class Stream:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._pending: deque[Node] = deque()
        self._num_added = 0
        self._lock = threading.RLock()  # vLLM waits for outputs in another thread.
        self._seen_launch = 0  # the last default-stream launch that this one waits for

    def add(self, node: Node) -> None:
        if self is not DEFAULT and node.function in (
            aten.copy_.default,
            aten._to_copy.default,
        ):
            source = node.args[1 if node.function is aten.copy_.default else 0]
            last_use = _default_launches.last_use.get(source.untyped_storage(), 0)
            if last_use > self._seen_launch:
                raise StreamOrderError(
                    "a side stream copies a tensor that the default stream uses, "
                    "without waiting for that stream"
                )
        with self._lock:
            self._pending.append(node)
            self._num_added += 1

    def allocated(self, tensor: torch.Tensor) -> None:
        pass

    def block(self, what: str) -> None:
        meter.count_wait()
        self.run_pending()

    def run_pending(self, up_to: int | None = None) -> None:
        with self._lock, running_on_device():
            num_left = 0 if up_to is None else self._num_added - up_to
            while len(self._pending) > num_left:
                self._pending.popleft().run()

    def synchronize(self) -> None:
        _refuse_in_capture("Stream.synchronize")
        self.block("synchronize")

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: "Event") -> None:
        event.wait(self)

    def wait_stream(self, stream: "Stream") -> None:
        self.wait_event(stream.record_event())

    def __enter__(self) -> "Stream":
        _thread.outer_streams.append(current_stream())
        set_stream(self)
        return self

    def __exit__(self, *exception: object) -> None:
        set_stream(_thread.outer_streams.pop())


class Event:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._stream: Stream | None = None
        self._position = self._seen_launch = 0
        self._time = 0.0

    def record(self, stream: Stream | None = None) -> None:
        self._stream = stream = stream or current_stream()
        self._position, self._time = stream._num_added, time.perf_counter()
        is_default = stream is DEFAULT
        self._seen_launch = (
            _default_launches.count if is_default else stream._seen_launch
        )

    def wait(self, stream: Stream | None = None) -> None:
        stream = stream or current_stream()
        stream._seen_launch = max(stream._seen_launch, self._seen_launch)
        if self._stream is not DEFAULT and _thread.capture is None:
            self._complete()

    def synchronize(self) -> None:
        _refuse_in_capture("Event.synchronize")
        meter.count_wait()
        self._complete()

    def query(self) -> bool:
        self._complete()
        return True

    def elapsed_time(self, end: "Event") -> float:
        return (end._time - self._time) * 1000

    def _complete(self) -> None:
        if self._stream is not None:
            self._stream.run_pending(self._position)


class _Launches:
    """Which kernel or graph on the default stream was the last to use each storage."""

    def __init__(self) -> None:
        self.count = 0
        # Not by address, which passes to a new tensor once the old one is freed.
        self.last_use = WeakKeyDictionary[torch.UntypedStorage, int]()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.stream = DEFAULT
        self.outer_streams: list[Stream] = []
        self.capture: Sink | None = None
        self.sink: Sink | None = None
        self.modes = contextlib.ExitStack()


DEFAULT = Stream()
_default_launches = _Launches()
_thread = _Thread()
_side_streams: set[Stream] = set()


def current_stream(device: Any = None) -> Stream:
    return _thread.stream


def set_stream(stream: Stream) -> None:
    _thread.stream = stream
    if stream is not DEFAULT:
        _side_streams.add(stream)
    _update_sink()


def set_capture(capture: Sink | None) -> None:
    _thread.capture = capture
    _update_sink()


def is_capturing() -> bool:
    return _thread.capture is not None


def is_deferring() -> bool:
    return _thread.sink is not None


def block(what: str) -> None:
    """The host reads device data, so waits for the current stream."""
    if not meter.is_device_work():
        (_thread.capture or _thread.stream).block(what)


def synchronize(device: Any = None) -> None:
    block("synchronize")
    for stream in DEFAULT, *_side_streams:
        stream.run_pending()


def launch(node: Node, storages: Iterable[torch.UntypedStorage]) -> None:
    meter.count_launch()
    if _thread.sink is not None:
        _thread.sink.add(node)
        return
    with running_on_device():
        _default_launches.count += 1
        _default_launches.last_use.update(
            dict.fromkeys(storages, _default_launches.count)
        )
        node.run()


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Make a function one launch. It must write its results into its arguments."""

    @functools.wraps(function)
    def launch_kernel(*args: Any, **kwargs: Any) -> None:
        if is_deferring():
            node = Node.freeze(function, args, kwargs)
        else:
            node = Node(function, args, kwargs, [])
        launch(node, storages_in(node[1:]))  # Lazy, so it counts as device work.

    return launch_kernel


def _refuse_in_capture(what: str) -> None:
    if _thread.capture is not None:
        _thread.capture.block(what)


def _get_sink() -> Sink:
    assert _thread.sink is not None
    return _thread.sink


def _update_sink() -> None:
    was_deferring = is_deferring()
    side_stream = None if _thread.stream is DEFAULT else _thread.stream
    _thread.sink = _thread.capture or side_stream
    if not is_deferring():
        _thread.modes.close()
    elif not was_deferring:
        _thread.modes.enter_context(HostFactories(_get_sink))
        _thread.modes.enter_context(Recorder(_get_sink))
