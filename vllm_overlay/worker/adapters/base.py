"""What an adapter tells the graphs of a step."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.utils import AttentionGroup


class StepInputs(NamedTuple):
    """What the prepare graph has written by the time that it reaches the adapters."""

    batch: InputBatch  # Its device tensors are this step's. Its host arrays are frozen.
    slot_mappings: torch.Tensor  # [num_groups, num_tokens], -1 for a parked row
    row_slots: torch.Tensor  # [max_num_reqs] row -> request slot
    token_rows: torch.Tensor  # [num_tokens] token -> row
    position_deltas: torch.Tensor  # [max_num_reqs], by request slot


class Adapter(ABC):
    """Keeps one part of the model's inputs right while the host is out of the loop.

    Its docstring says how a parked row is made harmless. Such a row still runs, at
    position 0 and with no KV slot.
    """

    def __init__(self, runner: GPUModelRunner) -> None:
        self.runner = runner

    def stage(self, slots: np.ndarray) -> None:  # noqa: B027  Most need nothing.
        """The host's work before a segment, whose rows are these request slots."""

    @abstractmethod
    def prepare(self, inputs: StepInputs) -> None:
        """The device's work before each forward pass. It is captured."""


def builder_name(group: AttentionGroup) -> str:
    """For a builder whose module is slow to import, or needs a GPU."""
    builder = group.backend.get_builder_cls()
    return f"{builder.__module__}.{builder.__name__}"


class AttentionAdapter(Adapter):
    """For the layers of one backend."""

    has_ragged_graphs: ClassVar[bool] = False

    @classmethod
    @abstractmethod
    def serves(cls, group: AttentionGroup) -> bool: ...

    @classmethod
    def serves_config(cls, group: AttentionGroup, config: VllmConfig) -> bool:
        """Of a group that it serves. Neither of the two needs a live builder."""
        return True

    def before_ragged_graphs(self) -> None:
        """Called before vLLM captures them, with or without bursts."""

    def pays_for_spare_rows(self) -> bool:
        """Whether ragged graphs should also come with fewer rows than the most."""
        return False

    def prepare(self, inputs: StepInputs) -> None:
        """Builds vLLM's metadata, for whatever that refreshes on the device."""
        runner, num_rows = self.runner, inputs.batch.num_reqs_after_padding
        runner.model_state.prepare_attn(
            inputs.batch,
            CUDAGraphMode.FULL,
            tuple(table[:num_rows] for table in runner.block_tables.input_block_tables),
            inputs.slot_mappings,
            [list(filter(self.serves, groups)) for groups in runner.attn_groups],
            runner.kv_cache_config,
        )


class StateAdapter(Adapter):
    """For one of vLLM's `ModelState` classes."""

    @classmethod
    @abstractmethod
    def serves(cls, runner: GPUModelRunner) -> bool: ...

    @abstractmethod
    def serves_kv_cache(self) -> bool:
        """Whether the scheduler can reserve a burst's slots ahead, in every group."""

    @abstractmethod
    def allows_ragged_graphs(self) -> bool: ...

    def position_deltas(self) -> np.ndarray | None:
        """A host array by request slot, copied to `StepInputs` at admission."""
        return None

    def before_sampling(self, live_slots: torch.Tensor) -> None:
        """The device's work after each forward pass. It is captured.

        `live_slots` is [num_rows], with -1 for padding and parked rows.
        """
