"""Tiny random models with peaked logits, and a tokenizer for them."""

import itertools

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCAB_SIZE = 512
EOS = 0
VISION_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]

TEXT = dict(
    vocab_size=VOCAB_SIZE,
    hidden_size=128,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=2,
    head_dim=64,
    max_position_embeddings=2048,
    initializer_range=0.2,
    bos_token_id=None,
    pad_token_id=None,
    eos_token_id=EOS,
)


def make_tokenizer(size=VOCAB_SIZE, markers=()):
    """Single bytes, so some characters span tokens, and then pairs of letters."""
    specials = ["<|end|>", *VISION_TOKENS]
    singles = sorted(pre_tokenizers.ByteLevel.alphabet())
    pairs = itertools.product("Ġetaoinshrdlucmfwyp", repeat=2)
    merges = list(pairs)[: size - len(specials) - len(singles)]
    words = [*specials, *singles, *map("".join, merges)]
    backend = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token=specials[EOS],
        additional_special_tokens=VISION_TOKENS,
        chat_template="{% for m in messages %}{{ m.content }}\n{% endfor %}",
    )
    tokenizer.add_tokens(list(markers))
    return tokenizer


def _vision_model():
    text = {key: value for key, value in TEXT.items() if key != "head_dim"}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}
    config = hf.Qwen2VLConfig(
        text_config=text | {"rope_parameters": rope},
        vision_config=dict(depth=1, embed_dim=64, hidden_size=128, num_heads=1),
        vision_start_token_id=1,
        vision_end_token_id=2,
        image_token_id=3,
        video_token_id=4,
    )
    return hf.Qwen2VLForConditionalGeneration(config)


def _dense_model(noise=0.0):
    model = hf.Qwen3ForCausalLM(hf.Qwen3Config(**TEXT))
    for weight in model.parameters():
        weight.data += noise * torch.randn_like(weight)
    return model


MODELS = {
    "dense": _dense_model,
    "perturbed": lambda: _dense_model(noise=0.01),  # often agrees with it
    "mimo": lambda: hf.Qwen2ForCausalLM(
        hf.Qwen2Config(**TEXT, num_nextn_predict_layers=1)
    ),
    "sliding": lambda: hf.Gemma3ForCausalLM(
        hf.Gemma3TextConfig(
            **TEXT,
            sliding_window=20,
            layer_types=["sliding_attention", "full_attention"],
            tie_word_embeddings=False,
        )
    ),
    "moe": lambda: hf.Qwen3MoeForCausalLM(
        hf.Qwen3MoeConfig(
            **TEXT, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64
        )
    ),
    "vision": _vision_model,
    "mamba": lambda: hf.FalconH1ForCausalLM(
        hf.FalconH1Config(
            **TEXT,
            mamba_d_ssm=64,
            mamba_n_heads=2,
            mamba_d_head=32,
            mamba_d_state=16,
            mamba_chunk_size=16,
        )
    ),
}


THINK, END_THINK = VOCAB_SIZE - 2, VOCAB_SIZE - 1  # in the tokenizer "thinking"


def save_model(name, folder):
    if name == "thinking":
        make_tokenizer(THINK, ["<think>", "</think>"]).save_pretrained(folder)
        return folder
    torch.manual_seed(0)
    MODELS[name]().to(torch.bfloat16).save_pretrained(folder)
    if name == "mimo":  # Qwen2, with an MTP layer that gets its weights later
        hf.Qwen2Config.from_pretrained(
            folder, architectures=["MiMoForCausalLM"]
        ).save_pretrained(folder)
    tokenizer = make_tokenizer()
    tokenizer.save_pretrained(folder)
    if name == "vision":
        processors = hf.Qwen2VLImageProcessor(), tokenizer, hf.Qwen2VLVideoProcessor()
        hf.Qwen2VLProcessor(*processors).save_pretrained(folder)
    return folder
