"""Tiny engines with speculation."""

import itertools
from pathlib import Path

import torch
import transformers as hf
from safetensors.torch import save_file

from tests.support.engine import Engine
from tests.support.models import TEXT, VOCAB_SIZE


def target_of(method):
    return "mimo" if method == "mtp" else "dense"


def write_eagle_head(target):
    """Its folder, beside the target's. It has no weights."""
    folder = str(Path(target).with_name("head"))
    hf.LlamaConfig(
        **TEXT | {"num_hidden_layers": 1},
        architectures=["LlamaForCausalLM"],
        draft_vocab_size=VOCAB_SIZE,
        eagle_aux_hidden_state_layer_ids=[0, 1, 2],
    ).save_pretrained(folder)
    return folder


BLOCK_HEADS = {
    "dflash": dict(architectures=["DFlashDraftModel"]),
    "dflash_sliding": dict(
        architectures=["DFlashDraftModel"],
        layer_types=["sliding_attention", "full_attention"],
        use_sliding_window=True,
        sliding_window=20,
    ),
    "dflash2": dict(architectures=["DFlash2DraftModel"]),
    "dspark": dict(architectures=["Qwen3DSparkModel"], markov_rank=16),
}


def write_block_head(target, name):
    """A random DFlash or DSpark drafter's folder, beside the target's."""
    folder, width = Path(target).with_name(name), TEXT["hidden_size"]
    options = dict(mask_token_id=4, target_layer_ids=[0, 1])
    shapes = {"fc.weight": (width, 2 * width)}
    if name == "dspark":
        for index in 1, 2:
            shapes[f"markov_head.markov_w{index}.weight"] = VOCAB_SIZE, 16
    elif name == "dflash2":
        options |= dict(conv_kernel_size=2, conv_group_size=width)
        options |= dict(selector_rank=16, selector_top_k=64)
        shapes["candidate_selector.hidden_projection.weight"] = 16, width
        for side in "predecessor", "successor":
            shapes[f"candidate_selector.{side}_codebook"] = VOCAB_SIZE, 16
        for layer, part in itertools.product((0, 1), ("attention", "mlp")):
            shapes[f"layers.{layer}.{part}_conv.base_kernel"] = 2, 2, width
            shapes[f"layers.{layer}.{part}_conv.kernel_projection.weight"] = 4, width
    config = hf.Qwen3Config(**TEXT, **BLOCK_HEADS[name], dflash_config=options)
    config.save_pretrained(folder)
    torch.manual_seed(1)
    weights = hf.Qwen3Model(config).state_dict()
    del weights["embed_tokens.weight"]  # It shares the target's, and its LM head.
    weights["hidden_norm.weight"] = torch.ones(width)
    weights |= {key: 0.2 * torch.randn(shape) for key, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")
    return str(folder)


def drafting_engine(models, method, speculation=(), target=None, **options):
    """Three drafts by default, from a perturbed target or a random head."""
    target = models(target or target_of(method))
    config = {"method": method, "num_speculative_tokens": 3}
    has_head = method in ("eagle", "eagle3", "mtp")
    if method == "draft_model":
        config["model"] = models("perturbed")
    elif method == "ngram":
        config |= {"prompt_lookup_min": 1, "prompt_lookup_max": 3}
    elif has_head:
        config["draft_load_config"] = {"load_format": "dummy"}
    elif method in BLOCK_HEADS:
        config["model"] = write_block_head(target, method)
        config["method"] = "dspark" if method == "dspark" else "dflash"
    if method.startswith("eagle"):
        config["model"] = write_eagle_head(target)
    engine = Engine(target, speculative_config=config | dict(speculation), **options)
    if has_head:
        engine.call(_randomize_heads)
    return engine


def _randomize_heads(llm):
    llm.collective_rpc(_randomize_head)


def _randomize_head(worker):
    """Dummy weights are so small that a draft would not depend on its context."""
    runner = worker.model_runner
    shared = set(map(id, runner.model.parameters()))
    torch.manual_seed(0)
    for weight in runner.speculator.model.parameters():
        if id(weight) not in shared and weight.is_floating_point():
            weight.data.normal_(0, 0.2) if weight.dim() > 1 else weight.data.fill_(1)
