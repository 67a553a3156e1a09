"""Seeded prompts with media."""

import numpy as np
import torch
from PIL import Image

from tests.support.models import TEXT

IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
VIDEO = "<|vision_start|><|video_pad|><|vision_end|>"
OPTIONS = dict(
    limit_mm_per_prompt={"image": 2, "video": 1},
    mm_processor_kwargs={"min_pixels": 64 * 64, "max_pixels": 128 * 128},
    skip_mm_profiling=True,
)


def _pixels(seed, *shape):
    return np.random.default_rng(seed).integers(256, size=(*shape, 3), dtype=np.uint8)


def image(seed, text="what is it", count=1):
    """Its tokens outnumber its positions, so its M-RoPE delta is negative."""
    sizes = [(112, 112), (84, 112), (56, 140)]
    images = [
        Image.fromarray(_pixels(seed + i, *sizes[(seed + i) % len(sizes)]))
        for i in range(count)
    ]
    return {"prompt": IMAGE * count + text, "multi_modal_data": {"image": images}}


def video(seed, text="what goes on", num_frames=4):
    metadata = dict(
        fps=2.0,
        total_num_frames=num_frames,
        frames_indices=list(range(num_frames)),
        do_sample_frames=False,
    )
    frames = _pixels(seed, num_frames, 64, 64)
    return {"prompt": VIDEO + text, "multi_modal_data": {"video": (frames, metadata)}}


def embeddings(seed, length=7):
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(length, TEXT["hidden_size"], generator=generator)
    return {"prompt_embeds": 0.2 * values}


def audio(seed, text="what is said"):
    samples = np.random.default_rng(seed).normal(size=8000).astype(np.float32)
    return {
        "prompt": "<|audio_bos|><|AUDIO|><|audio_eos|>" + text,
        "multi_modal_data": {"audio": (samples, 16000)},
    }
