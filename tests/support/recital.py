"""A model that recites a text, because its head maps each token to the next."""

import itertools

import torch
import transformers as hf

from tests.support.models import EOS, TEXT, VOCAB_SIZE, make_tokenizer


def save_reciter(folder, pieces):
    """Each of `pieces` becomes a token, so no two may be equal. A newline starts it."""
    tokenizer = make_tokenizer(VOCAB_SIZE - len(pieces), pieces)
    chain = [*tokenizer.encode("\n"), *tokenizer.convert_tokens_to_ids(pieces), EOS]
    assert len(set(chain)) == len(chain)

    torch.manual_seed(0)
    config = hf.Qwen3Config(**TEXT | dict(num_hidden_layers=1))
    model = hf.Qwen3ForCausalLM(config).requires_grad_(False)
    (layer,) = model.model.layers
    layer.self_attn.o_proj.weight.zero_()
    layer.mlp.down_proj.weight.zero_()
    head = model.lm_head.weight.zero_()
    for token, following in itertools.pairwise(chain):
        head[following] = model.model.embed_tokens.weight[token]
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
