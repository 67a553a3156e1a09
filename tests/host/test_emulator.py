"""Each test plants a fault that would go unseen on a CPU, and sees it caught.

They run in a process of their own, because the emulator replaces parts of torch.
"""

import functools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

DEVICE = torch.device("cpu")


def _install():
    os.environ["VLLM_OVERLAY_DEVICE"] = "host"
    import vllm_overlay.host.worker  # noqa: F401


@pytest.fixture(scope="module")
def process():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _install) as pool:
        yield pool


def _run(name):
    with torch.inference_mode():
        globals()[name].body()


def emulated(body):
    def test(process):
        process.submit(_run, body.__name__).result()

    test.body = body
    return test


def capture(work, pool=None):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool):
        result = work()
    return graph, result


def on_device(*values):
    return torch.tensor(values, dtype=torch.float32, device=DEVICE)


@emulated
def test_capture_runs_nothing_and_replay_reads_fresh_memory():
    x, total = on_device(1, 2), on_device(0, 0)
    graph, _ = capture(lambda: total.add_(x * 2))
    assert total.tolist() == [0, 0]
    x.fill_(5)
    graph.replay()
    assert total.tolist() == [10, 10]


@emulated
def test_a_python_value_is_frozen_at_capture():
    x, scale = on_device(1), [2]
    graph, result = capture(lambda: x * scale[0])
    scale[0] = 3
    graph.replay()
    assert result.tolist() == [2]


@emulated
def test_a_stale_pointer_to_vllms_rotating_buffer_reads_old_values():
    from vllm.v1.worker.gpu.buffer_utils import UvaBackedTensor
    from vllm.v1.worker.gpu.sample.gumbel import apply_temperature

    temperature = UvaBackedTensor(1, torch.float32)
    temperature.np[0] = 2
    temperature.copy_to_uva()
    logits, slot = on_device(8)[None], torch.zeros(1, dtype=torch.int64)
    graph, _ = capture(lambda: apply_temperature(logits, slot, temperature.gpu))
    temperature.np[0] = 4
    temperature.copy_to_uva()
    graph.replay()
    assert logits.tolist() == [[4]]  # The eager kernel would have given 2.


@emulated
def test_a_host_read_under_capture_is_refused():
    from vllm_overlay.host.graphs import CaptureError

    x = on_device(1, 0)
    faults = [
        x[0].item,
        x.tolist,
        x.cpu,
        x.numpy,
        x.nonzero,
        lambda: bool(x.any()),
        lambda: x[x > 0],
        lambda: torch.tensor([1.0], device=DEVICE),
        lambda: x.copy_(torch.zeros(2, device="cpu")),
        lambda: torch.ones(2).to(DEVICE),
        torch.cuda.synchronize,
        torch.cuda.Event().synchronize,
    ]
    for fault in faults:
        with pytest.raises(CaptureError):
            capture(fault)


@emulated
def test_host_arithmetic_under_capture_is_allowed():
    _, largest = capture(lambda: torch.arange(4, device="cpu").max().item())
    assert largest == 3


@emulated
def test_a_graphs_temporaries_are_spoiled_by_the_next_in_its_pool():
    x, pool = on_device(1), torch.cuda.graph_pool_handle()
    first, kept = capture(lambda: x + 1, pool)
    second, _ = capture(lambda: x + 2, pool)
    elsewhere, _ = capture(lambda: x + 3)
    first.replay()
    elsewhere.replay()
    assert kept.tolist() == [2]
    second.replay()
    assert kept.isnan().all()


def _counter_graph():
    count = on_device(0)
    return capture(lambda: count.add_(1))[0], count


def _download(tensor, stream):
    with torch.cuda.stream(stream):
        return tensor.to("cpu", non_blocking=True, copy=True), stream.record_event()


@emulated
def test_a_copy_that_does_not_wait_for_its_source_is_refused():
    from vllm_overlay.host.streams import StreamOrderError

    graph, count = _counter_graph()
    graph.replay()
    with pytest.raises(StreamOrderError):
        _download(count, torch.cuda.Stream())


@emulated
def test_a_new_tensor_owes_no_wait_for_the_freed_one_at_its_address():
    from vllm_overlay.host.streams import kernel

    side, used, num_reused = torch.cuda.Stream(), set(), 0
    for _ in range(200):
        tensor = on_device(7)
        num_reused += tensor.data_ptr() in used
        _download(tensor, side)[1].synchronize()
        kernel(torch.Tensor.zero_)(tensor)
        used.add(tensor.data_ptr())
    assert num_reused


@emulated
def test_a_side_copy_sees_a_later_replay_unless_that_waits_for_it():
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    for is_ordered, expected in (False, 2), (True, 1):
        graph, count = _counter_graph()
        graph.replay()
        side.wait_stream(main)
        copy, copied = _download(count, side)
        if is_ordered:
            main.wait_event(copied)
        graph.replay()
        copied.synchronize()
        assert copy.tolist() == [expected]


@emulated
def test_a_download_is_garbage_until_the_host_waits():
    for stream in torch.cuda.current_stream(), torch.cuda.Stream():
        copy, copied = _download(on_device(7), stream)
        assert copy.isnan().all()
        copied.synchronize()
        assert copy.tolist() == [7]


@emulated
def test_max_seq_len_is_frozen_at_capture():
    from vllm_overlay.host.attention import attend

    query, cache = torch.ones(1, 1, 4), torch.ones(2, 1, 16, 8)
    starts, seq_lens, blocks = (
        torch.tensor([0, 1]),
        torch.tensor([3]),
        torch.tensor([[0, 1]]),
    )
    inputs = query, cache, torch.empty_like(query), starts, seq_lens, blocks
    graph, _ = capture(
        functools.partial(attend, *inputs, max_seq_len=3, window=-1, scale=1)
    )
    graph.replay()
    seq_lens += 1
    with pytest.raises(RuntimeError, match="exceeds max_seq_len=3"):
        graph.replay()


@emulated
def test_the_meter_counts_work_on_device_data_alone():
    from vllm_overlay.host.meter import METER, counting

    def count(tensor):
        launches, waits = METER.launches, METER.waits
        with counting():
            tensor[:1].max().item()
        return METER.launches - launches, METER.waits - waits

    assert count(on_device(1, 2)) == (2, 1)
    assert count(on_device(1, 2).cpu()) == (0, 0)


@emulated
def test_the_meter_counts_copies_that_pass_for_views():
    from vllm_overlay.host.meter import METER, counting

    matrix, before = on_device([1, 2], [3, 4]), METER.launches
    with counting():
        matrix.contiguous()  # Free.
        download = matrix.T.contiguous().to("cpu", non_blocking=True, copy=True)
        download.to(DEVICE, non_blocking=True)
    assert METER.launches - before == 3
