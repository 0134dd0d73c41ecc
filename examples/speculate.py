"""GPT-2 completes a batch of prompts, with DistilGPT2 as its draft. It downloads both."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import moefuse

TARGET, DRAFT = "openai-community/gpt2", "distilbert/distilgpt2"
PROMPTS = ["The first railways were built to", "To bake a good loaf of bread, you need"]

if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, draft = (AutoModelForCausalLM.from_pretrained(n).to(device) for n in (TARGET, DRAFT))
    tokenizer = AutoTokenizer.from_pretrained(TARGET, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    output = model.generate(
        **tokenizer(PROMPTS, padding=True, return_tensors="pt").to(device),
        custom_generate=moefuse.speculate,
        draft_model=draft,
        do_sample=True,
        temperature=0.8,
        max_new_tokens=40,
        return_dict_in_generate=True,
    )
    texts = tokenizer.batch_decode(output.sequences, skip_special_tokens=True)
    for text, tokens, rounds in zip(texts, output.new_tokens, output.rounds, strict=True):
        print(f"{text}\n[{tokens} tokens in {rounds} steps of the target]\n")
