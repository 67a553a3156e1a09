"""Writes weightless models with the shapes of public ones, so nothing is downloaded."""

import random
import string
import sys
from collections.abc import Sequence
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
# Three Gated DeltaNet layers to each attention layer, an MTP head and a vision tower.
_HYBRID = {
    "head_dim": 256,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
    "vision": {
        "depth": 12,
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_heads": 12,
    },
    "max_pixels": 4096**2,
}
_SHAPES: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "qwen3-0.6b": ("Qwen3", (28, 1024, 3072, 16, 151936, True), {}),
    "qwen3-1.7b": ("Qwen3", (28, 2048, 6144, 16, 151936, True), {}),
    "qwen3-30b-a3b": ("Qwen3Moe", (48, 2048, 6144, 32, 151936, False), _EXPERTS),
    "llama3-8b": ("Llama", (32, 4096, 14336, 32, 128256, False), {}),
    "qwen3.5-0.8b": ("Qwen3_5", (24, 1024, 3584, 8, 248320, True), _HYBRID),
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
_HYBRID_CUT_DOWN = {
    "head_dim": 256,  # as the rotary sections need
    "full_attention_interval": 2,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "vision": {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 1},
    "max_pixels": 128**2,
}
_END = "<|endoftext|>"
_MEDIA_TOKENS = {
    "vision_start": "<|vision_start|>",
    "vision_end": "<|vision_end|>",
    "image": "<|image_pad|>",
    "video": "<|video_pad|>",
}


def write_model(name: str, folder: Path, cut_down: bool = False) -> tuple[Path, Path]:
    """The folders of the model and of its drafter: an EAGLE-3 head, or its own MTP."""
    family, sizes, more = _SHAPES[name]
    shape: dict[str, Any] = _COMMON | dict(zip(_FIELDS, sizes)) | more
    if cut_down or read_settings().on_host:
        shape |= _CUT_DOWN | (_HYBRID_CUT_DOWN if more is _HYBRID else {})
    model, head = folder / name, folder / f"{name}-eagle3"
    if more is _HYBRID:
        _write_hybrid(shape, model)
        return model, model
    _write_config(family, shape, model)
    _make_tokenizer(shape["vocab_size"]).save_pretrained(model)
    shape |= {"num_hidden_layers": 1, "tie_word_embeddings": False}
    shape["draft_vocab_size"] = min(32000, shape["vocab_size"])
    _write_config("Llama", shape, head)
    return model, head


def _write_config(family: str, shape: dict[str, Any], folder: Path) -> None:
    config = getattr(hf, f"{family}Config")
    config(architectures=[f"{family}ForCausalLM"], **shape).save_pretrained(folder)


def _write_hybrid(shape: dict[str, Any], folder: Path) -> None:
    vision, max_pixels = shape.pop("vision"), shape.pop("max_pixels")
    tokenizer = _make_tokenizer(shape["vocab_size"], [*_MEDIA_TOKENS.values()])
    token_ids: dict[str, Any] = {
        f"{name}_token_id": tokenizer.convert_tokens_to_ids(token)
        for name, token in _MEDIA_TOKENS.items()
    }
    hf.Qwen3_5Config(
        architectures=["Qwen3_5ForConditionalGeneration"],
        text_config=shape,
        vision_config=vision
        | {"out_hidden_size": shape["hidden_size"], "deepstack_visual_indexes": []},
        tie_word_embeddings=shape["tie_word_embeddings"],
        **token_ids,
    ).save_pretrained(folder)
    size = {"shortest_edge": 64**2, "longest_edge": max_pixels}
    images = hf.Qwen2VLImageProcessor(patch_size=16, size=size)
    videos = hf.Qwen3VLVideoProcessor(size=size)
    template = tokenizer.chat_template
    hf.Qwen3VLProcessor(images, tokenizer, videos, template).save_pretrained(folder)


def _make_tokenizer(
    size: int, special: Sequence[str] = ()
) -> hf.PreTrainedTokenizerFast:
    """Every byte, then made-up words. Their number sets a grammar's cost."""
    rng, space = random.Random(0), "Ġ"
    words = dict.fromkeys([_END, *special])
    words |= dict.fromkeys(sorted(pre_tokenizers.ByteLevel.alphabet()))
    merges = [(space, letter) for letter in string.ascii_lowercase]
    words |= dict.fromkeys(map("".join, merges))
    alphabets = [string.ascii_lowercase] * 24 + [string.punctuation]
    while len(words) < size:
        letters = rng.choices(rng.choice(alphabets), k=rng.randint(2, 8))
        words[rng.choice(["", space]) + "".join(letters)] = None
    vocabulary = {word: index for index, word in enumerate(words)}
    backend = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=True))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([*special])
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token=_END,
        chat_template="{{ messages | map(attribute='content') | join(' ') }}",
    )


if __name__ == "__main__":
    write_model(sys.argv[1], Path(sys.argv[2]))
