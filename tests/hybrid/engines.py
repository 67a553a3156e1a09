"""Engines for the tiny hybrids, and transformers' opinion of what they wrote."""

import torch
import transformers as hf

from tests.support.engine import Engine

MTP = {"method": "mtp", "num_speculative_tokens": 2}
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
NGRAM["prompt_lookup_max"] = 3


def hybrid_engine(hybrids, name, drafts=None, **options):
    """vLLM refuses batch invariance for most of them."""
    options["env"] = {"VLLM_BATCH_INVARIANT": "0"} | options.get("env", {})
    if name.startswith("qwen3.5"):
        options["limit_mm_per_prompt"] = {"image": 1, "video": 0}
        options["mm_processor_kwargs"] = {"max_pixels": 64 * 64}
    if drafts:
        options["speculative_config"] = dict(drafts)
        options["per_request_spec_decode_metrics"] = "detailed"
    return Engine(hybrids(name), **options)


def regrets_in_transformers(folder, jobs, run):
    """How far each token's logit is below the best at its position."""
    config = hf.AutoConfig.from_pretrained(folder)
    model = getattr(hf, config.architectures[0]).from_pretrained(
        folder, dtype=torch.float32
    )
    regrets = []
    for index, job in enumerate(jobs):
        tokens = run.completions[index, 0].token_ids
        with torch.no_grad():
            logits = model(torch.tensor([job.prompt + tokens[:-1]])).logits[0]
        logits = logits[len(job.prompt) - 1 :]
        regrets.append(logits.amax(dim=1) - logits[range(len(tokens)), tokens])
    return torch.cat(regrets)
