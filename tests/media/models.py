"""Tiny random models, one for each way of taking media."""

import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from tests.support.mixes import greedy
from tests.support.models import TEXT, VOCAB_SIZE, make_tokenizer

AUDIO_TOKENS = ["<|audio_bos|>", "<|AUDIO|>", "<|audio_eos|>"]
GEMMA_TOKENS = dict(
    boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<soft>"
)
VISION_IDS = dict(
    vision_start_token_id=1, vision_end_token_id=2, image_token_id=3, video_token_id=4
)
TOWER = dict(hidden_size=64, intermediate_size=64)


def _qwen3_vl():
    """It adds image features to later layers too, and can prune a video."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 10, 10]}
    vision = dict(depth=1, num_heads=1, out_hidden_size=TEXT["hidden_size"])
    vision |= dict(num_position_embeddings=16, deepstack_visual_indexes=[0])
    config = hf.Qwen3VLConfig(
        text_config=TEXT | {"rope_parameters": rope | {"mrope_interleaved": True}},
        vision_config=TOWER | vision | {"initializer_range": 0.2},
        **VISION_IDS,
    )
    images, videos = hf.Qwen2VLImageProcessor(patch_size=16), hf.Qwen3VLVideoProcessor()
    processor = hf.Qwen3VLProcessor(images, make_tokenizer(), videos)
    return hf.Qwen3VLForConditionalGeneration(config), processor


def _qwen2_5_vl():
    """It has ragged graphs, and gives a drafter its layers' hidden states."""
    text = {key: value for key, value in TEXT.items() if key != "head_dim"}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}
    vision = dict(depth=1, num_heads=1, out_hidden_size=TEXT["hidden_size"])
    config = hf.Qwen2_5_VLConfig(
        text_config=text | {"rope_parameters": rope},
        vision_config=TOWER | vision | {"fullatt_block_indexes": [0]},
        **VISION_IDS,
    )
    images, videos = hf.Qwen2VLImageProcessor(), hf.Qwen2VLVideoProcessor()
    processor = hf.Qwen2_5_VLProcessor(images, make_tokenizer(), videos)
    return hf.Qwen2_5_VLForConditionalGeneration(config), processor


def _qwen2_audio():
    tokenizer = make_tokenizer(VOCAB_SIZE - len(AUDIO_TOKENS), AUDIO_TOKENS)
    encoder = dict(d_model=64, encoder_ffn_dim=64, encoder_attention_heads=1)
    config = hf.Qwen2AudioConfig(
        text_config=TEXT | {"model_type": "qwen2"},
        audio_config=encoder | dict(encoder_layers=1, num_mel_bins=128),
        audio_token_index=tokenizer.convert_tokens_to_ids(AUDIO_TOKENS[1]),
    )
    processor = hf.Qwen2AudioProcessor(hf.WhisperFeatureExtractor(128), tokenizer)
    return hf.Qwen2AudioForConditionalGeneration(config), processor


def _gemma3():
    """It attends both ways within an image, whose token is past its vocabulary."""
    markers = [*("\n" * count for count in range(1, 5)), *GEMMA_TOKENS.values()]
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=make_tokenizer(VOCAB_SIZE - 6, markers).backend_tokenizer,
        eos_token="<|end|>",
        extra_special_tokens=GEMMA_TOKENS,
    )
    vision = dict(num_hidden_layers=1, num_attention_heads=1)
    config = hf.Gemma3Config(
        text_config=TEXT | {"layer_types": ["sliding_attention", "full_attention"]},
        vision_config=TOWER | vision | dict(image_size=56, patch_size=14),
        mm_tokens_per_image=16,
        boi_token_index=VOCAB_SIZE - 2,
        eoi_token_index=VOCAB_SIZE - 1,
        image_token_index=VOCAB_SIZE,
    )
    model = hf.Gemma3ForConditionalGeneration(config)
    model.model.multi_modal_projector.mm_input_projection_weight.data.normal_()
    images = hf.Gemma3ImageProcessor(size=dict(height=56, width=56))
    return model, hf.Gemma3Processor(images, tokenizer, image_seq_length=16)


FAMILIES = {
    "qwen2.5-vl": _qwen2_5_vl,
    "qwen3-vl": _qwen3_vl,
    "qwen2-audio": _qwen2_audio,
    "gemma3": _gemma3,
}


def save_family(name, folder):
    torch.manual_seed(0)
    model, processor = FAMILIES[name]()
    model.to(torch.bfloat16).save_pretrained(folder)
    processor.save_pretrained(folder)
    if name == "gemma3":  # vLLM wants the published checkpoints' names.
        weights = load_file(path := folder / "model.safetensors")
        old, new = "vision_tower.", "vision_tower.vision_model."
        save_file({key.replace(old, new): w for key, w in weights.items()}, path)
    return str(folder)


def check_transformers(engine, folder, prompt):
    """Its greedy output for a prompt with images or audio."""
    [(kind, data)] = prompt["multi_modal_data"].items()
    media = {"images": data} if kind == "image" else {"audio": data[0]}
    inputs = hf.AutoProcessor.from_pretrained(folder)(
        text=prompt["prompt"], return_tensors="pt", **media
    )
    [name] = hf.AutoConfig.from_pretrained(folder).architectures
    model = getattr(hf, name).from_pretrained(folder, dtype=torch.float32)
    expected = model.generate(**inputs, do_sample=False, max_new_tokens=12)[0, -12:]
    run = engine.run([greedy(prompt, 12)])
    assert run.completions[0, 0].token_ids == expected.tolist()
    assert run.counts["graph"] == 11
