"""One batch in which each request has its own LoRA adapter, or none. It needs PEFT."""

import copy
import tempfile
from pathlib import Path

import peft
import torch
import transformers

import moefuse

ADAPTERS = {
    "legal": peft.LoraConfig(r=4, lora_alpha=16, target_modules=["q_proj", "v_proj"]),
    "medical": peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"),  # experts too
}


def tiny_model() -> transformers.PreTrainedModel:
    config = transformers.Qwen3MoeConfig(
        vocab_size=256,
        hidden_size=64,
        moe_intermediate_size=32,
        num_experts=8,
        num_experts_per_tok=2,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.1,
    )
    return transformers.Qwen3MoeForCausalLM(config).eval()


def pretend_to_train(model: torch.nn.Module, config: peft.LoraConfig) -> torch.nn.Module:
    tuned = peft.get_peft_model(copy.deepcopy(model), config)
    for name, factor in tuned.named_parameters():
        if "lora_B" in name:
            factor.normal_(0, 0.1)
    return tuned


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = tiny_model().to(device)
    references = {name: pretend_to_train(model, config) for name, config in ADAPTERS.items()}
    references[None] = copy.deepcopy(model)

    pool = moefuse.AdapterPool(model, slots=4, max_rank=8)
    with tempfile.TemporaryDirectory() as folder:
        for name in ADAPTERS:
            references[name].save_pretrained(Path(folder, name))
            pool.load(name, Path(folder, name))
    print(pool)

    names, prompt = ["legal", None, "medical"], torch.tensor([[7, 21, 99, 3]], device=device)
    with pool.use(names):
        outputs = model.generate(prompt.repeat(len(names), 1), max_new_tokens=4)
    for name, output in zip(names, outputs, strict=True):
        print(f"{name or 'no adapter':>10}: {output.tolist()}")
        assert torch.equal(output, references[name].generate(prompt, max_new_tokens=4)[0])
    print("\nEach request matches PEFT.")


if __name__ == "__main__":
    main()
