"""`--load-format peaked`: random weights with a trained model's peaked logits.

vLLM's dummy weights tie nearly all logits, which is the worst case of its top-p kernel.
"""

import re

import torch
from vllm.config import ModelConfig
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

_LOGIT_SPREAD = 5


@register_model_loader("peaked")
class PeakedLoader(DummyModelLoader):
    def load_weights(self, model: torch.nn.Module, model_config: ModelConfig) -> None:
        super().load_weights(model, model_config)
        torch.manual_seed(0)
        for name, parameter in model.named_parameters():
            weight = parameter.data
            if name.endswith("norm.weight"):
                weight.fill_(1)
            elif weight.dim() > 1:  # Each layer keeps the size of its input.
                gain = _LOGIT_SPREAD if re.search("lm_head|embed_tokens", name) else 1
                weight.normal_(std=gain * weight.shape[-1] ** -0.5)
        if hasattr(model, "draft_id_to_target_id"):
            # Loading a checkpoint would tell an EAGLE-3 head to keep its small one.
            model.has_own_lm_head = True  # type: ignore[assignment]
