"""Tiny targets and drafts, and the two ways to generate with them."""

import copy

import torch
import transformers

import moefuse
from tests.support import DEVICE

VOCABULARY = 64
SIZES = dict(
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=1,
    num_attention_heads=2,
    num_key_value_heads=1,
    head_dim=16,
    vocab_size=VOCABULARY,
    initializer_range=0.3,  # so that every token of the context matters
    bos_token_id=None,
    eos_token_id=None,
    pad_token_id=0,
)


def language_model(family="llama", attention=None, **changes):
    config = transformers.AutoConfig.for_model(family, **SIZES | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    return model.eval().to(DEVICE)


def blurred(model, noise=0.1):
    """A draft that agrees with the model on some tokens."""
    draft = copy.deepcopy(model)
    for parameter in draft.parameters():  # drawn on the CPU, to be the same on every device
        parameter.add_(torch.randn(parameter.shape).to(DEVICE) * noise * parameter.std())
    return draft


def prompts(*lengths, vocabulary=VOCABULARY):
    """Padded on the left, with 0."""
    mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
    ids = torch.randint(1, vocabulary, mask.shape) * mask
    return {"input_ids": ids.to(DEVICE), "attention_mask": mask.long().to(DEVICE)}


def plain(model, inputs, **keywords):
    return model.generate(**inputs, **{"max_new_tokens": 14, "disable_compile": True} | keywords)


def speculated(model, draft, inputs, **keywords):
    """Eager, unless a test asks otherwise."""
    keywords = {"draft_model": draft, "return_dict_in_generate": True} | keywords
    return plain(model, inputs, custom_generate=moefuse.speculate, **keywords)


def assert_same(model, draft, inputs, num_draft_tokens=4, disable_compile=True, **keywords):
    ours = dict(num_draft_tokens=num_draft_tokens, disable_compile=disable_compile)
    output = speculated(model, draft, inputs, **ours, **keywords)
    assert output.sequences.tolist() == plain(model, inputs, **keywords).tolist()
    return output
