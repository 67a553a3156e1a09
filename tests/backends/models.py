"""Tiny random models whose attention needs a backend of its own."""

import safetensors.torch
import torch
import transformers as hf
from PIL import Image

from tests.support.engine import runner_of
from tests.support.mixes import greedy
from tests.support.models import TEXT, VOCAB_SIZE, make_tokenizer

IMAGE_TOKENS = dict(boi_token="<boi>", eoi_token="<eoi>", image_token="<image>")
IMAGE_LENGTH = 4
WINDOWED = dict(
    head_dim=256,  # The composite backends take none smaller.
    tie_word_embeddings=False,  # Or a random model repeats its last token.
    sliding_window=20,
    layer_types=["sliding_attention", "full_attention"],
)
IMAGE_JOB = greedy(
    {
        "prompt": "the tide <boi> is in",
        "multi_modal_data": {"image": Image.radial_gradient("L").convert("RGB")},
    },
    24,
    arrives=2,
)


def _save_latent(folder):
    """DeepSeek's widths, since the real kernels take no others."""
    sizes = {name: size for name, size in TEXT.items() if name != "head_dim"}
    config = hf.DeepseekV3Config(
        **sizes | {"initializer_range": 0.1},
        q_lora_rank=None,
        first_k_dense_replace=TEXT["num_hidden_layers"] + 1,
        num_nextn_predict_layers=1,  # It has no weights.
    )
    hf.DeepseekV3ForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)


def _save_gemma_3(folder):
    newlines = ["\n" * count for count in range(1, 5)]  # vLLM looks these up.
    tokenizer = make_tokenizer(VOCAB_SIZE - len(IMAGE_TOKENS) - len(newlines), newlines)
    tokenizer.add_tokens(list(IMAGE_TOKENS.values()), special_tokens=True)
    tokenizer._set_model_specific_special_tokens(IMAGE_TOKENS)
    boi, eoi, image = tokenizer.convert_tokens_to_ids(list(IMAGE_TOKENS.values()))
    vision = dict(hidden_size=64, intermediate_size=64, image_size=32, patch_size=8)
    config = hf.Gemma3Config(
        text_config=TEXT | WINDOWED,
        vision_config=vision | dict(num_hidden_layers=1, num_attention_heads=1),
        mm_tokens_per_image=IMAGE_LENGTH,
        boi_token_index=boi,
        eoi_token_index=eoi,
        image_token_index=image,
        tie_word_embeddings=False,
    )
    model = hf.Gemma3ForConditionalGeneration(config)
    model.model.multi_modal_projector.mm_input_projection_weight.data.normal_()
    config.architectures, config.dtype = [type(model).__name__], torch.bfloat16
    config.save_pretrained(folder)
    weights = {  # vLLM knows the released checkpoints' names, and transformers' differ.
        name.replace("vision_tower.", "vision_tower.vision_model."): weight.bfloat16()
        for name, weight in model.state_dict().items()
    }
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    images = hf.Gemma3ImageProcessor(size=dict(height=32, width=32))
    hf.Gemma3Processor(
        images, tokenizer, image_seq_length=IMAGE_LENGTH
    ).save_pretrained(folder)


def _save_gemma_4(folder):
    """With no weights. Its full layers' heads are twice as wide as the others'."""
    names = IMAGE_TOKENS | dict(
        audio_token="<au>", boa_token="<boa>", eoa_token="<eoa>"
    )
    tokenizer = make_tokenizer(VOCAB_SIZE - len(names) - 1)
    tokenizer.add_tokens(list(names.values()), special_tokens=True)
    tokenizer._set_model_specific_special_tokens(names)
    processor = hf.Gemma4Processor(
        hf.Gemma4AudioFeatureExtractor(),
        hf.Gemma4ImageProcessor(),
        tokenizer,
        hf.Gemma4VideoProcessor(),
    )
    processor.save_pretrained(folder)
    text = TEXT | WINDOWED | dict(hidden_size_per_layer_input=0)
    hf.Gemma4Config(
        architectures=["Gemma4ForConditionalGeneration"],
        dtype="bfloat16",
        text_config=text | dict(use_bidirectional_attention="vision"),
        vision_config=dict(
            num_hidden_layers=1, position_embedding_size=64, default_output_length=280
        ),
        video_token_id=processor.video_token_id,
        **{
            f"{name}_id": tokenizer.convert_tokens_to_ids(names[name])
            for name in names.keys() - {"eoa_token"}
        },
    ).save_pretrained(folder)


_SAVERS = {"latent": _save_latent, "gemma3": _save_gemma_3, "gemma4": _save_gemma_4}


def saved(name, tmp_path_factory):
    """The model's folder, which is the same for a whole run."""
    folder = tmp_path_factory.getbasetemp() / name
    if not folder.exists():
        torch.manual_seed(0)
        _SAVERS[name](folder)
    return str(folder)


def backends_in_use(llm):
    groups = runner_of(llm).attn_groups
    return {group.backend.get_name() for each in groups for group in each}
