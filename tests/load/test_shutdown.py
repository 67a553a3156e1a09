"""Under load, the server ends with all its processes, and no client is left waiting."""

import psutil
import pytest

from tests.load.traffic import in_flight, mixed_cases, start


def terminate(server):
    server.process.terminate()


def kill_a_worker(server):
    family = server.process.children(recursive=True)
    [worker] = [p for p in family if "Worker_TP1" in " ".join(p.cmdline())]
    worker.kill()


@pytest.mark.parametrize(
    ("end", "flags"),
    [
        (terminate, []),
        pytest.param(kill_a_worker, ["-tp=2"], marks=pytest.mark.ranks(2)),
    ],
)
def test_the_server_ends(models, end, flags):
    with start(models("dense"), *flags) as server:
        family = [server.process, *server.process.children(recursive=True)]
        with in_flight(server, mixed_cases(0)) as replies:
            end(server)
            _, left = psutil.wait_procs(family, timeout=60)
            assert [p for p in left if p.status() != psutil.STATUS_ZOMBIE] == []
        assert "0/0" in replies.result()
