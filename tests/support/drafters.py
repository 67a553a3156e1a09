"""Tiny engines with speculation."""

from pathlib import Path

import torch
import transformers as hf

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
