"""Time greedy `generate` on a pretrained model, in fp32 on the CPU, with and without moefuse.

python -m benchmarks.generate [--model ID] [--rounds N]
"""

import argparse
import copy
import statistics
import sys
import time

import torch
import transformers

import moefuse
from moefuse.report import table_text

PROMPT = "Explain in a few sentences why the sky is blue by day, and why it turns red at sunset."


def contenders(model):
    def twin(implementation):
        shared = {id(tensor): tensor for tensor in model.parameters()}
        copied = copy.deepcopy(model, shared)
        copied.set_experts_implementation(implementation)
        return copied

    return {
        "moefuse.compile": moefuse.compile(twin("grouped_mm")),
        "transformers, grouped_mm": twin("grouped_mm"),
        "transformers, eager": twin("eager"),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--new-tokens", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    prompt = transformers.AutoTokenizer.from_pretrained(arguments.model)(
        PROMPT, return_tensors="pt"
    )
    length = dict(min_new_tokens=arguments.new_tokens, max_new_tokens=arguments.new_tokens)
    models = contenders(model)
    times, texts = {name: [] for name in models}, set()
    # Contenders alternate, so that a busy machine slows each alike. The first round warms up.
    for _ in range(1 + arguments.rounds):
        for name, each in models.items():
            cpu, wall = time.process_time(), time.perf_counter()
            tokens = each.generate(**prompt, do_sample=False, **length)
            times[name].append((time.process_time() - cpu, time.perf_counter() - wall))
            texts.add(tuple(tokens[0].tolist()))
    rows = []
    for name, measured in times.items():
        cpu, wall = zip(*measured[1:], strict=True)
        figures = (statistics.median(cpu), min(cpu), max(cpu), statistics.median(wall))
        rows.append([name, *(f"{figure:.2f}" for figure in figures)])
    print(
        f"{prompt.input_ids.shape[1]} prompt tokens, {arguments.new_tokens} new, "
        f"{torch.get_num_threads()} threads"
    )
    print(table_text(["", "median CPU seconds", "least", "most", "median wall seconds"], rows))
    if len(texts) != 1:
        sys.exit("The contenders gave different texts.")
    print("All gave the same text.")


if __name__ == "__main__":
    main()
