"""CUDA graphs for CPU tensors.

Capture runs nothing: it records each operation with its memory and its Python values.
Replay runs that record, and none of the Python that made it.
"""

import contextlib
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from vllm_overlay.host import streams
from vllm_overlay.host.memory import spoil, storages_in
from vllm_overlay.host.recorder import Node

Pool = tuple[int, int]

_pool_ids = itertools.count(1)
_last_replayed: "weakref.WeakValueDictionary[Pool, CUDAGraph]" = (
    weakref.WeakValueDictionary()
)


class CaptureError(RuntimeError):
    """Something that CUDA refuses while a stream is capturing."""


def graph_pool_handle() -> Pool:
    return 0, next(_pool_ids)


class CUDAGraph:
    def __init__(self, keep_graph: bool = False) -> None:
        self.reset()

    def reset(self) -> None:
        self._nodes: list[Node] = []
        self._temporaries: list[torch.Tensor] = []
        # Set once the capture has ended.
        self._storages: set[torch.UntypedStorage] | None = None

    def add(self, node: Node) -> None:
        self._nodes.append(node)

    def allocated(self, tensor: torch.Tensor) -> None:
        self._temporaries.append(tensor.detach())

    def block(self, what: str) -> None:
        raise CaptureError(f"{what}: operation not permitted when stream is capturing")

    def capture_begin(self, pool: Pool | None = None, **options: Any) -> None:
        if streams.is_capturing():
            self.block("a second capture")
        if streams.current_stream() is streams.DEFAULT:
            raise CaptureError("CUDA graphs must be captured on a non-default stream")
        self._pool = pool or graph_pool_handle()
        streams.set_capture(self)

    def capture_end(self) -> None:
        streams.set_capture(None)
        self._storages = set(storages_in([node[1:] for node in self._nodes]))

    def replay(self) -> None:
        if streams.is_capturing():
            self.block("a replay")
        if self._storages is None:
            raise RuntimeError("this graph has not been captured")
        streams.launch(Node(self._run, (), {}, []), self._storages)

    def _run(self) -> None:
        for node in self._nodes:
            node.run()
        # Graphs in one pool may share memory, so the last one's is gone by now.
        previous = _last_replayed.get(self._pool, self)
        if previous is not self:
            for tensor in previous._temporaries:
                spoil(tensor)
        _last_replayed[self._pool] = self


@contextlib.contextmanager
def graph(
    cuda_graph: CUDAGraph,
    pool: Pool | None = None,
    stream: streams.Stream | None = None,
    **options: Any,
) -> Iterator[None]:
    streams.synchronize()
    with stream or streams.Stream():
        cuda_graph.capture_begin(pool)
        try:
            yield
        finally:
            cuda_graph.capture_end()
