"""Tiny random hybrids, one of each family."""

import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from tests.support.models import MODELS, TEXT, make_tokenizer

_LINEAR, _FULL = "linear_attention", "full_attention"
_EMBEDDING_SCALE = 100


def _qwen3_5(config_class, model_class, **text):
    """With a vision tower and M-RoPE, as every published checkpoint has."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
    rope["mrope_section"] = [11, 11, 10] if text.get("head_dim") == 256 else [3, 3, 2]
    defaults = dict(
        num_hidden_layers=3,
        layer_types=[_LINEAR, _LINEAR, _FULL],
        linear_num_key_heads=1,
        linear_num_value_heads=2,
        linear_key_head_dim=32,
        linear_value_head_dim=32,
        rope_parameters=rope | {"mrope_interleaved": True},
        mtp_num_hidden_layers=1,
    )
    vision = dict(depth=1, hidden_size=64, intermediate_size=64, num_heads=1)
    return model_class(
        config_class(
            text_config=TEXT | defaults | text,
            vision_config=vision
            | dict(out_hidden_size=128, num_position_embeddings=16),
            vision_start_token_id=1,
            vision_end_token_id=2,
            image_token_id=3,
            video_token_id=4,
        )
    )


def _without(*names):
    return {key: value for key, value in TEXT.items() if key not in names}


HYBRIDS = {
    "qwen3.5": lambda: _qwen3_5(hf.Qwen3_5Config, hf.Qwen3_5ForConditionalGeneration),
    "qwen3.5-moe": lambda: _qwen3_5(
        hf.Qwen3_5MoeConfig,
        hf.Qwen3_5MoeForConditionalGeneration,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=64,
        shared_expert_intermediate_size=64,
    ),
    # Heads of the published sizes, which choose the kernels that real models get.
    "qwen3.5-wide": lambda: _qwen3_5(
        hf.Qwen3_5Config,
        hf.Qwen3_5ForConditionalGeneration,
        head_dim=256,
        linear_num_value_heads=1,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
    ),
    "nemotron-h": lambda: hf.NemotronHForCausalLM(
        hf.NemotronHConfig(
            **_without("num_hidden_layers"),
            hybrid_override_pattern="M*M-",
            num_nextn_predict_layers=1,
            mtp_hybrid_override_pattern="*",
            mamba_num_heads=2,
            mamba_head_dim=32,
            ssm_state_size=16,
            n_groups=1,
            chunk_size=16,
        )
    ),
    "falcon-h1": MODELS["mamba"],
    "olmo": lambda: hf.OlmoHybridForCausalLM(
        hf.OlmoHybridConfig(
            **_without("head_dim"),
            layer_types=[_LINEAR, _FULL],
            linear_key_head_dim=16,
            linear_value_head_dim=16,
        )
    ),
    "lfm2": lambda: hf.Lfm2ForCausalLM(
        hf.Lfm2Config(
            **_without("head_dim", "num_hidden_layers"),
            num_hidden_layers=3,
            layer_types=["conv", "conv", _FULL],
            block_auto_adjust_ff_dim=False,
            conv_dim=128,
            block_dim=128,
            block_ff_dim=128,
        )
    ),
}


def save_hybrid(name, folder):
    torch.manual_seed(0)
    model = HYBRIDS[name]()
    for key, weight in model.named_parameters():
        if key.endswith("A_log"):  # So that a state remembers many tokens.
            weight.data.fill_(-3)
    if not model.config.tie_word_embeddings:
        # The last token often decides the next, so that some drafts are right.
        model.get_input_embeddings().weight.data *= _EMBEDDING_SCALE
    # Nemotron's MTP head takes the checkpoint's type, and the host has only float32.
    dtype = torch.float32 if name == "nemotron-h" else torch.bfloat16
    model.to(dtype).save_pretrained(folder)
    tokenizer = make_tokenizer()
    tokenizer.save_pretrained(folder)
    if name.startswith("qwen3.5"):
        images = hf.Qwen2VLImageProcessor(patch_size=16)
        processors = images, tokenizer, hf.Qwen3VLVideoProcessor()
        hf.Qwen3VLProcessor(*processors).save_pretrained(folder)
        _add_mtp_head(folder / "model.safetensors")
    return folder


def _add_mtp_head(path):
    """The model's own last layer, on the embedding and a little of the hidden state."""
    weights, size = load_file(path), TEXT["hidden_size"]
    head = {
        "layers.0." + key.split("layers.2.")[1]: weight.clone()
        for key, weight in weights.items()
        if "layers.2." in key
    }
    scale = _EMBEDDING_SCALE * TEXT["initializer_range"]
    head["fc.weight"] = torch.cat([scale * torch.eye(size), torch.eye(size)], dim=1)
    for norm in "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden":
        head[f"{norm}.weight"] = torch.zeros(size)  # Qwen3.5 adds one to these.
    weights |= {f"mtp.{key}": weight.bfloat16() for key, weight in head.items()}
    save_file(weights, path, {"format": "pt"})
