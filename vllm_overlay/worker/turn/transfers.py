"""Takes a KV connector's results to the scheduler, exactly once a turn."""

import dataclasses
import functools
from collections.abc import Callable

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import AsyncModelRunnerOutput, KVConnectorOutput, ModelRunnerOutput
from vllm.v1.worker.gpu.kv_connector import KVConnector


@dataclasses.dataclass(frozen=True)
class Transfers:
    """What the connector reported once a turn's first step was launched."""

    results: KVConnectorOutput
    add_later_results: Callable[[ModelRunnerOutput], None] | None


def end_first_step(connector: KVConnector, step: SchedulerOutput) -> Transfers | None:
    """Transfers that start here wait for that step, and not for the burst after it."""
    connector.finish_forward()
    add_later_results = connector.transfer_results_taker()
    results = connector.post_forward(step.finished_req_ids)
    return None if results is None else Transfers(results, add_later_results)


class FirstOutput(AsyncModelRunnerOutput):
    """The first segment's output, which is read twice if a part of it leaves early.

    Only the first reading takes the connector's results: a second would lose them.
    """

    def __init__(
        self, output: AsyncModelRunnerOutput, transfers: Transfers | None = None
    ) -> None:
        """A step on vLLM's own path has no `transfers`, since its output holds them."""
        self._output, self._transfers = output, transfers

    def get_kv_connector_output(self) -> KVConnectorOutput | None:
        if self._transfers is None:
            return self._output.get_kv_connector_output()
        return self._transfers.results

    def get_output(self) -> ModelRunnerOutput:
        return self._read

    @functools.cached_property
    def _read(self) -> ModelRunnerOutput:
        output = self._output.get_output()
        if transfers := self._transfers:
            output.kv_connector_output = transfers.results
            if transfers.add_later_results:
                transfers.add_later_results(output)
        return output
