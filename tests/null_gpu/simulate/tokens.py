"""The tokens and drafts that the simulated device samples."""

import functools

import numpy as np
import xgrammar as xgr
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.structured_output.backend_xgrammar import XgrammarBackend
from vllm.v1.structured_output.request import get_structured_output_key

from tests.null_gpu.plugin import WORDS
from vllm_overlay.bench.workloads import SHAPES

_SPARE = 16  # for the drafts past a reply's end
_LENGTH = max(shape.output_tokens[1] for shape in SHAPES.values()) + _SPARE
_NUM_WALKS = 8  # for each grammar, so that a batch's rows need different masks
_CLOSING_CHANCE = 0.25


class Replies:
    """Each request's whole reply, chosen on admission, and how far it has come."""

    def __init__(self, runner):
        self._config, self._rng = runner.vllm_config, np.random.default_rng(0)
        self._columns = np.arange(runner.decode_query_len)
        self._words, self._walks = np.array(WORDS[:_LENGTH]), {}
        # All are by request slot.
        self._token_ids = np.zeros((runner.max_num_reqs, _LENGTH), np.int32)
        self._prompt_left, self._num_sampled, self._limit = np.zeros(
            (3, runner.max_num_reqs), np.intp
        )

    def admit(self, slot, new):
        params, known = new.sampling_params, len(new.prefill_token_ids)
        self._prompt_left[slot] = known - new.num_computed_tokens
        self._num_sampled[slot] = known - new.prompt_len
        self._limit[slot] = params.max_tokens
        self._token_ids[slot] = self._words
        if params.structured_outputs:
            key = get_structured_output_key(params.structured_outputs)
            if key not in self._walks:
                self._walks[key] = [self._walk(key) for _ in range(_NUM_WALKS)]
            self._token_ids[slot] = self._walks[key][slot % _NUM_WALKS]

    def sample(self, slots, query_lens, num_drafts, is_live=True):
        """One step's [num_rows, decode_len] tokens, with -1 for none.

        Any number of a row's drafts is as likely to be accepted as any other. With
        three, that gives the benchmark's 2.5 tokens a step.
        """
        self._prompt_left[slots] -= query_lens
        counts, done = (
            is_live & (self._prompt_left[slots] <= 0),
            self._num_sampled[slots],
        )
        if len(self._columns) > 1:
            accepted = self._rng.integers(len(self._columns), size=len(slots))
            counts = counts * (1 + np.minimum(accepted, num_drafts))
        counts = np.minimum(counts, self._limit[slots] - done)
        token_ids = self._next(slots)
        self._num_sampled[slots] = done + counts
        return np.where(self._columns < counts[:, None], token_ids, -1)

    def drafts(self, slots):
        """They are all valid in the grammar, which is the most work for its masks."""
        return self._next(slots)[:, :-1]

    def _next(self, slots):
        positions = self._num_sampled[slots, None] + self._columns
        return self._token_ids[slots[:, None], positions]

    @functools.cached_property
    def _backend(self):
        model = self._config.model_config
        tokenizer = cached_tokenizer_from_config(model)
        return XgrammarBackend(self._config, tokenizer, model.get_vocab_size())

    def _walk(self, key):
        """Random tokens that the grammar allows. Strings and numbers soon end."""
        backend, token_ids = self._backend, []
        matcher = backend.compile_grammar(*key).matcher
        closers = backend.tokenizer.convert_tokens_to_ids([*'",:{}'])
        mask = xgr.allocate_token_bitmask(1, backend.vocab_size)
        while len(token_ids) < _LENGTH and not matcher.is_terminated():
            matcher.fill_next_token_bitmask(mask)
            is_allowed = np.unpackbits(mask.numpy().view(np.uint8), bitorder="little")
            choices = np.flatnonzero(is_allowed[: backend.vocab_size])
            if self._rng.random() < _CLOSING_CHANCE:
                choices = [id_ for id_ in closers if is_allowed[id_]][:1] or choices
            token_ids.append(int(self._rng.choice(choices)))
            assert matcher.accept_token(token_ids[-1])
        return np.pad(token_ids, (0, _LENGTH - len(token_ids)), "edge")
