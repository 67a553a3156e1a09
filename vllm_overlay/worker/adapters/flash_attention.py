"""FlashAttention 2, 3 and 4."""

import itertools
from typing import Any

from vllm.v1.worker.utils import AttentionGroup

from vllm_overlay.worker.adapters.base import AttentionAdapter


class FlashAttention(AttentionAdapter):
    """Reads lengths from the device, where version 3 also makes its schedule.

    A parked row has no KV slot, so it only reads its own first tokens.
    """

    has_ragged_graphs = True

    @classmethod
    def serves(cls, group: AttentionGroup) -> bool:
        from vllm.v1.attention.backends.flash_attn import FlashAttentionMetadataBuilder

        # A subclass may plan on the host.
        return group.backend.get_builder_cls() is FlashAttentionMetadataBuilder

    def before_ragged_graphs(self) -> None:
        """Version 2 needs its batches in tiles."""
        from vllm_overlay.worker.adapters.query_tiles import TilingBuilder

        tables = self.runner.block_tables.input_block_tables
        for group in self._groups_on_version_2():
            table = group.kernel_block_table
            table = tables[group.kv_cache_group_id] if table is None else table
            base: Any = group.metadata_builders[0]  # Any others run eagerly.
            group.metadata_builders[0] = TilingBuilder(base, table.shape[-1])

    def pays_for_spare_rows(self) -> bool:
        """Version 2 launches a thread block for each head of each."""
        return bool(self._groups_on_version_2())

    def _groups_on_version_2(self) -> list[AttentionGroup]:
        """A drafter has groups of its own, beside its layers in the runner's."""
        runner = self.runner
        layers = runner.compilation_config.static_forward_context
        drafters = getattr(runner.speculator, "attn_groups", [])
        return [
            group
            for group in itertools.chain(*runner.attn_groups, *drafters)
            if self.serves(group)
            and group.metadata_builders
            and layers[group.layer_names[0]].impl.vllm_flash_attn_version == 2
        ]
