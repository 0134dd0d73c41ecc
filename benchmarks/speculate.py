"""Tokens per second of `moefuse.speculate`, beside transformers' own ways to generate.

    python -m benchmarks.speculate [--target ID] [--draft ID] [--batches ...] [--contenders ...]

Times are of whole calls, with their prefill. No sequence ends early. A first call includes whatever
it compiles, and the rows of one run share their graphs. Peak memory includes both models.
"""

import argparse
import itertools
import statistics
import time

import torch
import transformers

import moefuse

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CONTENDERS = ["speculate", "assisted", "plain", "static"]
MODES = {
    "greedy": dict(do_sample=False),
    "sampled": dict(do_sample=True, temperature=0.8, top_k=50, top_p=0.95),
}
OPENINGS = ["", "Last week we learned something new. ", "Chapter 3\n\n", "Here is my answer. "]
TOPICS = [
    "The first railways were built to carry coal from the mines to the rivers, but",
    "To bake a good loaf of bread, you need",
    "The committee met on Tuesday to discuss the new budget, and its chair said that",
    "She opened the door and",
    "A compiler turns source code into machine code. It begins by",
    "Scientists who study the deep ocean have found",
    "The home team scored twice in the last ten minutes, so",
    "If you visit the old town in spring,",
]
COLUMNS = ["batch", "mode", "contender", "tokens/s", "accepted", "first call, s", "peak, MiB"]


def print_row(cells):
    print("".join(f"{cell:>15}" for cell in cells), flush=True)


def seconds(call):
    start = time.perf_counter()
    call().cpu()
    return time.perf_counter() - start


def accepted_length(contender, target, generate, new_tokens):
    """Tokens of one sequence for each step of the target."""
    if contender == "speculate":  # its caches are freed, so that the next row does not count them
        output = generate(return_dict_in_generate=True, keep_caches=False)
        return (output.new_tokens.sum() / output.rounds.sum()).item()
    if contender != "assisted":
        return 1.0
    steps = []
    with target.register_forward_hook(lambda *_: steps.append(1)):
        generate()
    return new_tokens / len(steps)


def measure(contender, target, draft, inputs, arguments):
    own = {
        "speculate": dict(
            custom_generate=moefuse.speculate, draft_model=draft, num_draft_tokens=arguments.drafts
        ),
        "assisted": dict(assistant_model=draft),
        "plain": {},
        "static": dict(cache_implementation="static"),
    }[contender]

    def generate(**more):
        return target.generate(**inputs, **own, **more)

    torch.manual_seed(0)
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
    first = seconds(generate)
    median = statistics.median(seconds(generate) for _ in range(arguments.repeats))
    peak = f"{torch.cuda.max_memory_allocated() / 2**20:.0f}" if DEVICE == "cuda" else "-"
    accepted = accepted_length(contender, target, generate, arguments.new_tokens)
    rate = len(inputs["input_ids"]) * arguments.new_tokens / median
    return f"{rate:.0f}", f"{accepted:.2f}", f"{first:.1f}", peak


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target", default="openai-community/gpt2", help="a name or a folder")
    parser.add_argument("--draft", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--drafts", type=int, default=4, help="num_draft_tokens")
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=3)
    # GPT-2's logits are near -100, where bfloat16 has steps of a half.
    parser.add_argument("--dtype", default="float16" if DEVICE == "cuda" else "float32")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    target, draft = (
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype=arguments.dtype).to(DEVICE)
        for name in (arguments.target, arguments.draft)
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.target, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    for model in (target, draft):
        model.generation_config.update(eos_token_id=None, pad_token_id=tokenizer.pad_token_id)
    texts = [opening + topic for opening in OPENINGS for topic in TOPICS]
    machine = torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU"
    print(f"{machine}, {arguments.dtype}, {arguments.new_tokens} new tokens")
    print_row(COLUMNS)
    rows = itertools.product(arguments.contenders, arguments.batches, arguments.modes)
    for contender, batch, mode in rows:
        if contender == "assisted" and batch > 1:  # it takes one request only
            continue
        chosen = list(itertools.islice(itertools.cycle(texts), batch))
        inputs = dict(tokenizer(chosen, padding=True, return_tensors="pt").to(DEVICE))
        inputs |= MODES[mode] | {"max_new_tokens": arguments.new_tokens}
        print_row([batch, mode, contender, *measure(contender, target, draft, inputs, arguments)])


if __name__ == "__main__":
    main()
