"""Gated DeltaNet, Mamba2 and short convolutions."""

from vllm.utils.math_utils import cdiv
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID
from vllm.v1.kv_cache_interface import MambaSpec
from vllm.v1.worker.utils import AttentionGroup

from vllm_overlay.worker.adapters.base import AttentionAdapter, StepInputs

# By name, since importing them slows every model's start. Other layers share these
# builders, and have kernels of their own.
_BUILDERS = {
    "QwenGatedDeltaNetAttention": "GDNAttentionMetadataBuilder",
    "MambaMixer2": "Mamba2AttentionMetadataBuilder",
    "ShortConv": "ShortConvAttentionMetadataBuilder",
}


def is_recurrent(group: AttentionGroup) -> bool:
    return isinstance(group.kv_cache_spec, MambaSpec)


class RecurrentLayers(AttentionAdapter):
    """A decode finds its state blocks on the device, from its length and block table.

    A parked row is at position 0, whose block may be its own, cached for others, or
    given away. So it gets the null block, which these layers' kernels skip. They leave
    its output unwritten, as they do padding's.
    """

    @classmethod
    def serves(cls, group: AttentionGroup) -> bool:
        if not is_recurrent(group):
            return False
        builder = group.get_metadata_builder(0)
        layers = builder.vllm_config.compilation_config.static_forward_context
        return all(
            _BUILDERS.get(type(layers[name]).__name__) == type(builder).__name__
            for name in group.layer_names
        )

    def prepare(self, inputs: StepInputs) -> None:
        runner, batch, tables = self.runner, inputs.batch, self.runner.block_tables
        is_parked = (batch.idx_mapping < 0)[:, None]  # [num_rows, 1]
        batch.is_padding.view(len(is_parked), -1).logical_or_(is_parked)
        length = runner.decode_query_len
        for groups, table, block_size in zip(
            runner.attn_groups, tables.input_block_tables, tables.block_sizes
        ):
            if any(map(is_recurrent, groups)):
                # The block of its last token, and one more for each draft. A row stays
                # parked until the next segment, which gathers the tables anew.
                width = cdiv(length, block_size) + length - 1
                table[: len(is_parked), :width].masked_fill_(is_parked, NULL_BLOCK_ID)
        # This moves a state that enters a block, and resets its count of accepted
        # drafts. The metadata holds that count, so it comes second.
        runner.model_state.preprocess_state(
            batch,
            tuple(tables.input_block_tables),
            runner.kv_cache_config,
            runner.req_states.num_computed_tokens.gpu,
        )
        super().prepare(inputs)
