"""Random LoRAs for the tiny models, in PEFT's format."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from vllm.lora.request import LoRARequest

LINEAR = "q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"
EVERY = *LINEAR, "embed_tokens", "lm_head"


def write_lora(model, folder, lora_id, targets=LINEAR, rank=4):
    generator, tensors = torch.Generator().manual_seed(lora_id), {}
    for name, weight in load_file(Path(model) / "model.safetensors").items():
        module = name.removesuffix(".weight")
        if module.rpartition(".")[2] in targets:
            is_embedding = module.endswith("embed_tokens")
            outputs, inputs = (weight.T if is_embedding else weight).shape
            key = "lora_embedding_{}" if is_embedding else "lora_{}.weight"
            for part, shape in ("A", (rank, inputs)), ("B", (outputs, rank)):
                values = 0.2 * torch.randn(shape, generator=generator)
                tensors[f"base_model.model.{module}.{key.format(part)}"] = values
    path = folder / f"lora{lora_id}"
    path.mkdir(exist_ok=True)
    save_file(tensors, path / "adapter_model.safetensors")
    config = {"r": rank, "lora_alpha": rank, "target_modules": targets}
    (path / "adapter_config.json").write_text(json.dumps(config))
    return LoRARequest(path.name, lora_id, str(path))


def merge(model, lora):
    """Into a model of transformers."""
    tensors = load_file(Path(lora.lora_path) / "adapter_model.safetensors")
    for name, a in tensors.items():
        module, _, key = name.removeprefix("base_model.model.").partition(".lora_")
        if "A" in key:
            delta = tensors[name.replace("_A", "_B")] @ a
            weight = model.get_submodule(module).weight
            weight.data += delta.T if "embedding" in key else delta
    return model
