"""Writes weightless models with the shapes of public ones, so nothing is downloaded."""

import random
import string
import sys
from pathlib import Path
from typing import Any

import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from vllm_overlay.settings import read_settings

_FIELDS = (
    *("num_hidden_layers", "hidden_size", "intermediate_size"),
    *("num_attention_heads", "vocab_size", "tie_word_embeddings"),
)
_EXPERTS = {
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "num_key_value_heads": 4,
}
_SHAPES: dict[str, tuple[str, tuple[int, ...], dict[str, int]]] = {
    "qwen3-0.6b": ("Qwen3", (28, 1024, 3072, 16, 151936, True), {}),
    "qwen3-1.7b": ("Qwen3", (28, 2048, 6144, 16, 151936, True), {}),
    "qwen3-30b-a3b": ("Qwen3Moe", (48, 2048, 6144, 32, 151936, False), _EXPERTS),
    "llama3-8b": ("Llama", (32, 4096, 14336, 32, 128256, False), {}),
}
_COMMON = {
    "head_dim": 128,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "bos_token_id": None,
    "eos_token_id": 0,
    "dtype": "bfloat16",
}
_CUT_DOWN = {
    **dict(zip(_FIELDS, (2, 128, 128, 2, 512))),
    "num_key_value_heads": 2,
    "head_dim": 64,
    "eagle_aux_hidden_state_layer_ids": [0, 1, 2],
}


def write_model(name: str, folder: Path, cut_down: bool = False) -> tuple[Path, Path]:
    """The folders of the model, and of an EAGLE-3 head for it."""
    family, sizes, more = _SHAPES[name]
    shape: dict[str, Any] = _COMMON | dict(zip(_FIELDS, sizes)) | more
    if cut_down or read_settings().on_host:
        shape |= _CUT_DOWN
    model, head = folder / name, folder / f"{name}-eagle3"
    _write_config(family, shape, model)
    _make_tokenizer(shape["vocab_size"]).save_pretrained(model)
    shape |= {"num_hidden_layers": 1, "tie_word_embeddings": False}
    shape["draft_vocab_size"] = min(32000, shape["vocab_size"])
    _write_config("Llama", shape, head)
    return model, head


def _write_config(family: str, shape: dict[str, Any], folder: Path) -> None:
    config = getattr(hf, f"{family}Config")
    config(architectures=[f"{family}ForCausalLM"], **shape).save_pretrained(folder)


def _make_tokenizer(size: int) -> hf.PreTrainedTokenizerFast:
    """Every byte, then made-up words. Their number sets a grammar's cost."""
    rng, space = random.Random(0), "Ġ"
    words = dict.fromkeys(["<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())])
    words |= dict.fromkeys(space + letter for letter in string.ascii_lowercase)
    alphabets = [string.ascii_lowercase] * 24 + [string.punctuation]
    while len(words) < size:
        letters = rng.choices(rng.choice(alphabets), k=rng.randint(2, 8))
        words[rng.choice(["", space]) + "".join(letters)] = None
    vocabulary = {word: index for index, word in enumerate(words)}
    backend = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<|end|>",
        chat_template="{{ messages | map(attribute='content') | join(' ') }}",
    )


if __name__ == "__main__":
    write_model(sys.argv[1], Path(sys.argv[2]))
